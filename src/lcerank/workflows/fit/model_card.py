"""The model card. Users publish it, so it contains no path, no address and no text from their data."""

from pathlib import Path

from huggingface_hub import ModelCardData

from lcerank.evaluation import Estimate
from lcerank.version import __version__
from lcerank.workflows.fit.report import SIGNIFICANCE_DEFINITION, Report
from lcerank.workflows.fit.selection_rule import TUNED

_USAGE = """```python
from lcerank import Reranker

reranker = Reranker.load("path/to/this/directory")
hits = reranker.rank(query, documents)  # the model alone
hits = reranker.rank(query, documents, first_stage_scores=scores)  # with the depth and blend, for this first stage
```

It is also a standard Hugging Face sequence classifier with one logit. Depth, blend and calibration are in
`lcerank.json`, and only lcerank applies them."""


def render_model_card(report: Report, first_stage_name: str) -> str:
    recipe, comparison, counts = report.recipe, report.comparison, report.counts
    base_model = _get_hub_name(recipe.model)
    metadata = ModelCardData(
        pipeline_tag="text-ranking",
        tags=["lcerank", "cross-encoder", "reranker"],
        base_model=base_model and base_model.partition("@")[0],
    )
    labels = "model-made labels" if report.model_made else "labels"
    metric_rows = [
        [f"{run}: {definition}", *(_format_estimate(comparison.means[run][measure]) for measure in comparison.measures)]
        for run, definition in report.run_definitions.items()
    ]
    settings = recipe.to_dict() | {
        "model": base_model or "a local directory",
        "teacher": ", ".join(_get_hub_name(teacher) or "a local directory" for teacher in recipe.teacher or ()) or None,
        "learning_rate": f"{report.training.learning_rate:.3g}",
        "epochs": None,
        "max_groups": report.training.groups,
    }
    setting_rows = [[name, str(value)] for name, value in settings.items() if value is not None]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        "# A cross-encoder reranker" + " (not advised)" * (not report.policy.advised),
        f"Made by `lcerank fit` {__version__} behind {first_stage_name}, from {labels} for "
        f"{counts['train_queries']['retrieved']:,} training queries over {counts['documents']:,} documents. "
        + ("" if report.selection.candidate.model == TUNED else "These weights are the starting model's, unchanged. ")
        + "The metrics hold for that collection and first stage.",
        "## Verdict",
        report.verdict,
        "\n".join(f"- {remark}" for remark in report.remarks),
        SIGNIFICANCE_DEFINITION,
        "## Use",
        _USAGE,
        f"## Metrics on {len(comparison.query_ids):,} test queries with {labels}, and 95% confidence intervals",
        _format_table(["Run", *comparison.measures], metric_rows),
        "## Recipe",
        _format_table(["Setting", "Value"], setting_rows),
    ]
    return "\n\n".join(sections) + "\n"


def _get_hub_name(model: str) -> str | None:
    return None if Path(model).expanduser().exists() else model


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.mean:.3f}" + ("" if estimate.low is None else f" ({estimate.low:.3f} to {estimate.high:.3f})")


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
