"""Compare several runs, with a paired significance test for every pair."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np

from lcerank.data import Corpus, Qrels, Run
from lcerank.errors import InputError
from lcerank.evaluation.measures import DEFAULT_MEASURES, Evaluation, evaluate
from lcerank.evaluation.statistics import (
    CONFIDENCE,
    Estimate,
    apply_holm_correction,
    compute_paired_p_value,
    estimate_mean,
)
from lcerank.text import escape_control_characters

_MEAN_LEGEND = "Mean: over the judged queries; higher is better. 95% interval: the confidence interval (Student's t)."
_DIFFERENCE_LEGEND = (
    "Difference, for A vs B: A's mean minus B's. Won/tied/lost: queries where A is above, equal to or below B.",
    "p-value: paired t-test, Holm-corrected over each measure's pairs; * is statistically significant (p < 0.05).",
)


# Keys of the JSON output. They are also public attribute names, so neither may be renamed.
_ESTIMATE_KEYS = ("mean", "low", "high")
_TEST_KEYS = ("measure", "run", "baseline", "wins", "ties", "losses", "p", "p_holm", "significant")


def _select_fields(estimate: Estimate, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(estimate, key) for key in keys}


@dataclass(frozen=True)
class Difference(Estimate):
    """The per-query difference `run` - `baseline`. `p_holm` is corrected for multiple pairs; the interval is not."""

    measure: str
    run: str
    baseline: str
    wins: int
    ties: int
    losses: int
    p: float
    p_holm: float
    significant: bool


@dataclass(frozen=True, repr=False)
class Comparison:
    """`evaluations` and `means` are keyed by run, and `means` then by measure."""

    measures: list[str]
    query_ids: list[str]
    evaluations: dict[str, Evaluation]
    means: dict[str, dict[str, Estimate]]
    differences: list[Difference]

    def __repr__(self) -> str:
        return self.table()

    def to_json(self) -> dict[str, Any]:
        return {
            "queries": len(self.query_ids),
            "measures": self.measures,
            "runs": {
                run: {name: _select_fields(mean, _ESTIMATE_KEYS) for name, mean in means.items()}
                for run, means in self.means.items()
            },
            "unanswered": {run: len(evaluation.unanswered) for run, evaluation in self.evaluations.items()},
            "differences": [_select_fields(item, _ESTIMATE_KEYS + _TEST_KEYS) for item in self.differences],
        }

    def table(self) -> str:
        """Return the means and differences as plain text, whose width does not depend on the number of measures."""
        query_count = len(self.query_ids)
        rows = [["Measure", "Run", "Mean", "95% interval"]]
        for measure in self.measures:
            for index, (run, means) in enumerate(self.means.items()):
                rows.append(["" if index else measure, run, *_format_estimate(means[measure], ".4f")])
        lines = [f"{query_count:,} judged {'query' if query_count == 1 else 'queries'}", "", *_align_columns(rows)]
        if self.differences:
            lines += ["", *_align_columns(self._format_difference_rows())]
        lines += ["", _MEAN_LEGEND, *(_DIFFERENCE_LEGEND if self.differences else ())]
        for run, evaluation in self.evaluations.items():
            if unanswered := evaluation.unanswered:
                lines.append(
                    f"{escape_control_characters(run, keep='')} has no results for {len(unanswered):,} of "
                    f"{query_count:,} judged queries, for example {unanswered[0]!r}; each scores 0."
                )
        return "\n".join(lines)

    def _format_difference_rows(self) -> list[list[str]]:
        rows = [["Measure", "Runs", "Difference", "95% interval", "Won/tied/lost", "p-value  "]]
        previous_measure = None
        for difference in self.differences:
            p_value = "<0.001" if difference.p_holm < 0.001 else f"{difference.p_holm:.3f}"
            measure = "" if difference.measure == previous_measure else difference.measure
            run_names = f"{difference.run} vs {difference.baseline}"
            counts = f"{difference.wins}/{difference.ties}/{difference.losses}"
            marker = " *" if difference.significant else "  "
            rows.append([measure, run_names, *_format_estimate(difference, "+.4f"), counts, p_value + marker])
            previous_measure = difference.measure
        return rows


def _format_estimate(value: Estimate, format_spec: str) -> list[str]:
    interval = "-" if value.low is None else f"[{value.low:{format_spec}}, {value.high:{format_spec}}]"
    return [f"{value.mean:{format_spec}}", interval]


def _align_columns(rows: list[list[str]]) -> list[str]:
    """Return `rows` as lines, with the first two columns left-aligned and the others right-aligned."""
    rows = [[escape_control_characters(cell, keep="") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if i < 2 else '>'}{widths[i]}}" for i, cell in enumerate(row)).rstrip() for row in rows
    ]


def _compute_differences(measure: str, evaluations: dict[str, Evaluation]) -> list[Difference]:
    # Rounding prevents floating-point error from turning a tie into a win.
    deltas_by_pair = {
        (run, baseline): np.round(evaluations[run].per_query[measure] - evaluations[baseline].per_query[measure], 12)
        for baseline, run in combinations(evaluations, 2)
    }
    p_values = [compute_paired_p_value(deltas) for deltas in deltas_by_pair.values()]
    return [
        Difference(
            **asdict(estimate_mean(deltas, -1.0, 1.0)),
            measure=measure,
            run=run,
            baseline=baseline,
            wins=int((deltas > 0).sum()),
            ties=int((deltas == 0).sum()),
            losses=int((deltas < 0).sum()),
            p=p,
            p_holm=p_holm,
            significant=p_holm < 1 - CONFIDENCE,
        )
        for ((run, baseline), deltas), p, p_holm in zip(
            deltas_by_pair.items(), p_values, apply_holm_correction(p_values), strict=True
        )
    ]


def compare(
    qrels: Qrels,
    runs: Mapping[str, Run],
    measures: str | Iterable[str] = DEFAULT_MEASURES,
    *,
    relevance_level: int = 1,
    corpus: Corpus | None = None,
    ignore_identical_ids: bool = False,
) -> Comparison:
    """Evaluate the named `runs` on `qrels`, and test each against every earlier run. Options are as in `evaluate`."""
    if not runs:
        raise InputError("`runs` is empty. Pass at least one run.")
    measure_names = [measures] if isinstance(measures, str) else list(measures)
    options: dict[str, Any] = {"relevance_level": relevance_level, "ignore_identical_ids": ignore_identical_ids}
    evaluations = {
        name: evaluate(qrels, run, measure_names, corpus=corpus, run_name=name, **options) for name, run in runs.items()
    }
    first = next(iter(evaluations.values()))
    means = {
        name: {measure: estimate_mean(values, 0.0, 1.0) for measure, values in evaluation.per_query.items()}
        for name, evaluation in evaluations.items()
    }
    differences = [item for measure in first.per_query for item in _compute_differences(measure, evaluations)]
    return Comparison(list(first.per_query), first.query_ids, evaluations, means, differences)
