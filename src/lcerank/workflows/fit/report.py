"""The results of `fit`: the schema of report.json, and the sentences that all reports share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lcerank.config.recipe import Recipe
from lcerank.data.readers.summary import ReadSummary
from lcerank.evaluation import Comparison, Difference
from lcerank.evaluation.statistics import CONFIDENCE
from lcerank.reranking.calibration import Reliability, ThresholdMetrics
from lcerank.reranking.finetuning.dev import DEV_MEASURE
from lcerank.reranking.policy import Policy
from lcerank.version import __version__
from lcerank.workflows.check import DataDiagnostic
from lcerank.workflows.fit.context import FORMAT_VERSION
from lcerank.workflows.fit.selection_rule import BASE, DISPLAY_NAMES, FINAL, FIRST_STAGE, MODEL_ALONE, TUNED

if TYPE_CHECKING:  # These import torch.
    from lcerank.reranking.finetuning.shortcuts import Shortcuts
    from lcerank.training.history import Training
    from lcerank.workflows.fit.evaluation import EvaluationResults
    from lcerank.workflows.fit.model_selection import ModelSelection

SIGNIFICANCE_DEFINITION = (
    "A difference is statistically significant if its p-value, from a paired t-test over the test queries, is below "
    "0.05. The blend is the first stage's weight in the score."
)
_RUN_DEFINITIONS = {
    FIRST_STAGE: "the baseline, without reranking",
    BASE: "reranked by the starting model alone",
    TUNED: "reranked by the tuned model alone",
    FINAL: "the model, depth and blend selected on dev",
}


@dataclass(frozen=True)
class CallingMode:
    """A way to call the saved model, with its test nDCG@10 and its `difference` from the first stage."""

    title: str
    callers: list[str]
    depth: int
    blend: float
    ndcg: float
    difference: Difference
    advice: str

    def __str__(self) -> str:
        callers = ", ".join(self.callers)
        return f"{self.title} ({callers}): {DEV_MEASURE} {self.ndcg:.3f} on the top {self.depth}. {self.advice}"

    def to_json(self) -> dict[str, Any]:
        difference = self.difference
        return {
            "callers": self.callers,
            "depth": self.depth,
            "blend": self.blend,
            DEV_MEASURE: self.ndcg,
            "gain": {"mean": difference.mean, "low": difference.low, "high": difference.high, "p": difference.p},
            "advice": self.advice,
        }


@dataclass(frozen=True, repr=False)
class Report:
    """`model` is the directory to load. `comparison` has the runs first_stage, base (if it can rank), tuned, final."""

    model: Path
    recipe: Recipe
    environment: dict[str, Any]
    counts: dict[str, Any]
    inputs: ReadSummary
    notes: list[str]
    diagnostics: list[DataDiagnostic]
    seconds: dict[str, float]
    training: Training
    selection: ModelSelection
    windows: str
    fields: list[str]
    test_results: EvaluationResults
    shortcuts: Shortcuts | None
    model_made: bool  # Whether the labels are generated.

    @property
    def policy(self) -> Policy:
        return self.selection.policy

    @property
    def comparison(self) -> Comparison:
        return self.test_results.comparison

    @property
    def run_definitions(self) -> dict[str, str]:
        return {run: _RUN_DEFINITIONS[run] for run in self.comparison.means}

    @property
    def differences(self) -> dict[tuple[str, str], Difference]:
        """The differences in nDCG@10, by run and baseline."""
        return {(pair.run, pair.baseline): pair for pair in self.comparison.differences if pair.measure == DEV_MEASURE}

    @property
    def is_gain_shown(self) -> bool:
        """Whether the selected system beats the first stage significantly, on test labels that are not generated."""
        return self.policy.advised and not self.model_made and _is_gain(self.differences[FINAL, FIRST_STAGE])

    @property
    def verdict(self) -> str:
        """One line: what the test shows about the system that was selected on dev."""
        policy, model, differences = self.policy, self.selection.candidate.model, self.differences
        system = f"{DISPLAY_NAMES[model]}, on the top {policy.depth}" + ", in windows" * (self.windows == "max")
        system += f", blended with the first stage at {policy.blend:g}" if policy.blend else ", with no blend"
        if not policy.advised:
            headline = "No reranker helps: on dev none improved on the first stage, so keep it alone."
        elif self.model_made:
            return f"The labels are model-made, so no gain is proven. Try {system}, and check it on real labels."
        elif not self.is_gain_shown:
            headline = f"No gain is shown over the first stage. Dev selected {system}."
        elif model == BASE:
            headline = f"Ship {system}. The gain comes from reranking, not from tuning."
        elif (TUNED, BASE) not in differences or all(_is_gain(differences[run, BASE]) for run in (TUNED, FINAL)):
            headline = f"Ship {system}."
        else:
            headline = f"Reranking helps, but no gain is shown from tuning. Dev selected {system}."
        sentences, model_alone = [headline, self._describe_test()], self.calling_modes[MODEL_ALONE]
        if self.is_gain_shown and not _is_gain(model_alone.difference):
            sentences.append(
                f"Without first-stage scores, as on the rerank routes, no gain is shown: the model alone has "
                f"{model_alone.ndcg:.3f}, and the first stage {self._get_ndcg(FIRST_STAGE):.3f}."
            )
        return " ".join(sentences)

    @property
    def calling_modes(self) -> dict[str, CallingMode]:
        """The two ways to call the saved model: with and without first-stage scores."""
        policy, model_alone = self.policy, self.test_results.model_alone
        difference = self.differences[FINAL, FIRST_STAGE]
        adapters = f"the adapters with first_stage={policy.first_stage!r}"
        return {
            "with_first_stage": CallingMode(
                "With this first stage's scores",
                ["Pipeline", "ask", "/search", "rerank", "rank with first_stage_scores", adapters],
                policy.depth,
                policy.blend,
                self._get_ndcg(FINAL),
                difference,
                self._format_advice(difference) if policy.advised else "These keep the first stage's order.",
            ),
            MODEL_ALONE: CallingMode(
                "The model alone",
                ["the rerank routes", "rank without scores", "the adapters by default", "other libraries"],
                self.selection.candidate.depth,
                0.0,
                model_alone.means[MODEL_ALONE][DEV_MEASURE].mean,
                model_alone.differences[0],
                self._format_advice(model_alone.differences[0]),
            ),
        }

    @property
    def remarks(self) -> list[str]:
        """Notes on using the model. They are published in the model card, so they contain no data and no path."""
        remarks = ["These metrics measure only agreement with model-made labels."] * self.model_made
        remarks += [*self._describe_training(), *map(str, self.calling_modes.values())]
        remarks.append("Behind any other first stage, the depth and blend do not apply and nothing was measured.")
        if not set(self.fields) <= {"title", "text"}:
            remarks.append(
                "The models read fields other than title and text, which the built-in first stages do not index. "
                "Part of any gain over the first stage may come from those fields."
            )
        return [*remarks, self._describe_calibration(), *(self.shortcuts.advice if self.shortcuts else [])]

    def to_json(self) -> dict[str, Any]:
        """Return the content of report.json. Released keys never change."""
        selection, calibration = self.selection, self.test_results.calibration
        return {
            "version": FORMAT_VERSION,
            "lcerank": __version__,
            "verdict": self.verdict,
            "remarks": self.remarks,
            "labels": "model-made" if self.model_made else "given",
            "choice": {
                "system": selection.candidate.model if self.policy.advised else FIRST_STAGE,
                "model": selection.candidate.model,
                "windows": self.windows,
                **self.policy.to_json(),
                "dev": {"queries": selection.query_count, "first_stage": selection.first_stage_ndcg},
                "depths": [
                    {
                        "depth": row.depth,
                        "alone": row.unblended_ndcg,
                        "blended": row.blended_ndcg,
                        "seconds": row.seconds,
                    }
                    for row in selection.depth_results
                ],
                "model_alone": {"depth": selection.candidate.depth, DEV_MEASURE: self.calling_modes[MODEL_ALONE].ndcg},
            },
            "usage": {name: usage.to_json() for name, usage in self.calling_modes.items()},
            "calibration": calibration
            and selection.threshold_metrics
            and {
                "dev": _serialize_threshold_metrics(selection.threshold_metrics),
                "test": {
                    "all_candidates": _serialize_reliability(calibration.all_candidates),
                    "top_10": _serialize_reliability(calibration.top_10),
                    "cut": _serialize_threshold_metrics(calibration.threshold_metrics),
                },
            },
            "settings": self.recipe.to_dict() | self.environment,
            "counts": self.counts,
            "inputs": self.inputs.to_json(),
            "notes": self.notes,
            "check": list(map(_serialize_diagnostic, self.diagnostics)),
            "seconds": self.seconds,
            "training": self.training.to_json(),
            "shortcuts": self.shortcuts and _serialize_shortcuts(self.shortcuts),
            "comparison": self.comparison.to_json(),
        }

    def __repr__(self) -> str:
        table = replace(self.comparison, differences=[]).table()
        definitions = [f"{run}: {definition}." for run, definition in self.run_definitions.items()]
        return "\n".join([self.verdict, "", table, "", *definitions, SIGNIFICANCE_DEFINITION, "", *self.remarks])

    def _get_ndcg(self, run: str) -> float:
        return self.comparison.means[run][DEV_MEASURE].mean

    def _format_advice(self, difference: Difference) -> str:
        """Return the advice for a calling mode that has this `difference` from the first stage."""
        if self.model_made:
            return "Check it on real labels."
        if _is_gain(difference):
            advice = "You can call it this way."
        else:
            advice = "Do not call it this way." if difference.mean < 0 else "No gain is shown for calling it this way."
        return f"It {_describe_difference(difference)}. {advice}"

    def _describe_test(self) -> str:
        is_advised, model = self.policy.advised, self.selection.candidate.model
        run, subject = (FINAL, "it") if is_advised else (model, f"{DISPLAY_NAMES[model]}, the best of them,")
        difference = self.differences[run, FIRST_STAGE]
        clauses = _describe_difference(difference)
        if is_advised and model == TUNED and (run, BASE) in self.differences:
            clauses += f" and {_describe_difference(self.differences[run, BASE], ' alone')}"
        query_count = len(self.comparison.query_ids)
        sentence = (
            f"On {query_count:,} test queries {subject} has {DEV_MEASURE} {self._get_ndcg(run):.3f}: it {clauses}."
        )
        if is_significant(difference) and (difference.mean > 0) != is_advised:
            sentence += " That contradicts dev: check that the two splits are alike before you act on either."
        return sentence

    def _describe_training(self) -> list[str]:
        training, difference, remarks = self.training, self.differences.get((TUNED, BASE)), []
        if training.diverged_at:
            remarks.append(
                f"Training diverged by step {training.diverged_at:,}, and its last good state was kept. "
                f"Try a --learning-rate well below {training.learning_rate:.2g}."
            )
        if difference is None:
            return [*remarks, "The starting model is left out: it has no trained head, so it cannot rank."]
        if training.best_step == 0:
            return [*remarks, "No checkpoint beat the starting model on dev, so the tuned model has the same weights."]
        if not self.model_made:
            remarks.append(f"With the same input and no blend, the tuned model {_describe_difference(difference)}.")
        if self.selection.candidate.model != TUNED:
            remarks.append("Tuning gained too little on dev to be trusted, so the saved model is the starting model.")
        return remarks

    def _describe_calibration(self) -> str:
        if not (calibration := self.test_results.calibration):
            reason = "the labels are model-made" if self.model_made else "dev has too few labelled candidates"
            return f"Scores are not calibrated: {reason}."
        metrics = calibration.threshold_metrics
        return (
            f"To drop weak results, use a probability threshold of {metrics.threshold:g}: on test, precision is "
            f"{metrics.precision:.2f} and recall {metrics.recall:.2f}. Expected calibration error is "
            f"{calibration.all_candidates.ece:.3f}, and {calibration.top_10.ece:.3f} in the top 10."
        )


def is_significant(difference: Difference) -> bool:
    """The compared systems were selected before the test, so the p-value needs no correction."""
    return difference.p < 1 - CONFIDENCE


def _is_gain(difference: Difference) -> bool:
    return is_significant(difference) and difference.mean > 0


def _describe_difference(difference: Difference, baseline_suffix: str = "") -> str:
    interval = "" if difference.low is None else f", 95% interval {difference.low:+.3f} to {difference.high:+.3f}"
    baseline = f"{DISPLAY_NAMES[difference.baseline]}{baseline_suffix} ({difference.mean:+.3f}{interval})"
    if not is_significant(difference):
        return f"does not differ significantly from {baseline}"
    return f"is significantly {'better' if difference.mean > 0 else 'worse'} than {baseline}"


def _serialize_diagnostic(diagnostic: DataDiagnostic) -> dict[str, Any]:
    keys = "name", "count", "total", "message", "example", "remedy", "warning"
    return {key: getattr(diagnostic, key) for key in keys}


def _serialize_shortcuts(shortcuts: Shortcuts) -> dict[str, Any]:
    return {key: getattr(shortcuts, key) for key in ("dev_queries", "exact", "int8", "adaptive", "advice")}


def _serialize_threshold_metrics(metrics: ThresholdMetrics) -> dict[str, float]:
    return {"threshold": metrics.threshold, "precision": metrics.precision, "recall": metrics.recall}


def _serialize_reliability(reliability: Reliability) -> dict[str, float]:
    return {"ece": reliability.ece, "brier": reliability.brier, "constant_brier": reliability.constant_brier}
