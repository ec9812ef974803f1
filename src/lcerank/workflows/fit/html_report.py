"""`report.html` and its plots."""

from markupsafe import Markup

from lcerank.nn.hub import get_public_name
from lcerank.progress import format_duration
from lcerank.reranking.finetuning.dev import DEV_MEASURE
from lcerank.version import __version__
from lcerank.workflows.fit.report import SIGNIFICANCE_DEFINITION, Report, is_significant
from lcerank.workflows.fit.selection_rule import DISPLAY_NAMES
from lcerank.workflows.pages import BLUE, GREY, ORANGE, create_plot, render_svg, render_template


def render_html_report(report: Report) -> str:
    recipe = report.recipe
    teachers = ", ".join(map(get_public_name, recipe.teacher or ())) or None
    settings = recipe.to_dict() | {"model": get_public_name(recipe.model), "teacher": teachers} | report.environment
    curves = {"loss": "Training loss", DEV_MEASURE: f"Dev {DEV_MEASURE}"}
    return render_template(
        "report.html",
        report=report,
        significance_definition=SIGNIFICANCE_DEFINITION,
        names=DISPLAY_NAMES,
        measure=DEV_MEASURE,
        version=__version__,
        duration=format_duration,
        is_significant=is_significant,
        settings={name: value for name, value in settings.items() if value is not None},
        training_plots=[_plot_history(report, key, label) for key, label in curves.items()],
        depth_plot=_plot_depths(report),
    )


def _plot_history(report: Report, key: str, label: str) -> Markup:
    figure, axes = create_plot("Step", label)
    values = {point["step"]: point[key] for point in report.training.history if point.get(key) is not None}
    axes.plot(list(values), list(values.values()), color=BLUE, marker="o" if len(values) < 20 else None)
    axes.axvline(report.training.best_step, color=GREY, linestyle=":")
    axes.locator_params("x", integer=True)
    return render_svg(figure)


def _plot_depths(report: Report) -> Markup:
    figure, axes = create_plot("Latency per query (ms)", f"Dev {DEV_MEASURE}")
    results, blend = report.selection.depth_results, report.policy.blend
    latencies, ndcgs = [1000 * result.seconds for result in results], [result.unblended_ndcg for result in results]
    axes.axhline(report.selection.first_stage_ndcg, color=GREY, linestyle="--", label="first stage")
    axes.plot(latencies, ndcgs, color=ORANGE, marker="^", label="model alone")
    if 0 < blend < 1:
        axes.plot(latencies, [result.blended_ndcg for result in results], "o-", color=BLUE, label=f"blend {blend:g}")
    for latency, ndcg, result in zip(latencies, ndcgs, results, strict=True):
        axes.annotate(str(result.depth), (latency, ndcg), (0, 6), textcoords="offset points", ha="center")
    axes.margins(0.12, 0.2)
    axes.set_xlim(left=0)
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.45, 1), columnspacing=1)
    return render_svg(figure)
