"""The paper's figures, drawn from the tables."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lcerank.workflows.pages import BLUE, GREY, ORANGE, create_plot
from lcerank.workflows.study.collapse import SEPARATION
from lcerank.workflows.study.design import LOSSES
from lcerank.workflows.study.results import MRR
from lcerank.workflows.study.tables import NO_RERANKER, ResultRow, ResultTable

_STYLES = {
    NO_RERANKER: {"color": GREY, "marker": "s", "label": "first stage alone"},
    "pointwise": {"color": ORANGE, "marker": "^", "label": "pointwise"},
    "lce": {"color": BLUE, "marker": "o", "label": "LCE"},
}


def plot_tables(tables: dict[str, ResultTable]) -> dict[str, list[Figure]]:
    """Return the figures of `tables`, keyed by experiment."""
    plotters = {"losses": _plot_losses, "transfer": _plot_transfer, "group-size": _plot_group_size}
    return {name: plotter(tables[name].rows) for name, plotter in plotters.items() if name in tables}


def _get_labels(rows: Sequence[ResultRow], column: str) -> list[str]:
    """Return the distinct labels of `column`, with `$` escaped so that Matplotlib does not parse mathtext."""
    return list(dict.fromkeys(str(row.labels[column]).replace("$", r"\$") for row in rows))


def _plot_estimates(
    axes: Axes, positions: np.ndarray, rows: Sequence[ResultRow], measure: str, style: dict[str, str]
) -> None:
    values = [row.values[measure] for row in rows]
    means, lows, highs = np.array([(value.mean, value.low, value.high) for value in values], float).T
    axes.errorbar(positions, means, np.abs([means - lows, highs - means]), capsize=3, **style)  # type: ignore[arg-type]


def _plot_losses(rows: Sequence[ResultRow]) -> list[Figure]:
    figure, axes = create_plot("First stage", MRR, width=6)
    stages = _get_labels(rows, "first_stage")
    for shift, (loss, style) in enumerate(_STYLES.items(), -1):
        loss_rows = [row for row in rows if row.labels["loss"] == loss]
        _plot_estimates(axes, np.arange(len(stages)) + 0.18 * shift, loss_rows, MRR, style | {"linestyle": "none"})
    axes.set_xticks(range(len(stages)), stages)
    axes.set_xlim(-0.5, len(stages) - 0.5)
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return [figure]


def _plot_transfer(rows: Sequence[ResultRow]) -> list[Figure]:
    """Plot a heat map per loss. Colour shows each cell's difference from the diagonal cell of its column."""
    stages = _get_labels(rows, "trained_behind")
    means = np.array([row.values[MRR].mean for row in rows]).reshape(len(LOSSES), len(stages), len(stages))
    differences = means - means.diagonal(axis1=1, axis2=2)[:, None]
    # Use only the light half of the colour map, for contrast with dark text.
    colour_limit = 2 * max(np.abs(differences).max(), 0.02)
    figures = []
    for loss, cells, colours in zip(_get_labels(rows, "loss"), means, differences, strict=True):
        figure, axes = create_plot("Test first stage", "Training first stage")
        axes.pcolormesh(
            range(len(stages)), range(len(stages)), colours, cmap="RdBu", vmin=-colour_limit, vmax=colour_limit
        )
        for (row, column), mean in np.ndenumerate(cells):
            axes.text(column, row, f"{mean:.3f}", ha="center", va="center", color="#111111")
        axes.set_xticks(range(len(stages)), stages)
        axes.set_yticks(range(len(stages)), stages, rotation=45)
        axes.invert_yaxis()
        axes.set_title(f"{MRR} with {_STYLES[loss]['label']}\nred: below the column's diagonal cell", fontsize=10)
        figures.append(figure)
    return figures


def _plot_group_size(rows: Sequence[ResultRow]) -> list[Figure]:
    sizes = np.array([row.labels["group_size"] for row in rows])
    figures = []
    for measure in (name for name in (MRR, SEPARATION) if name in rows[0].values):
        figure, axes = create_plot("Group size", measure)
        _plot_estimates(axes, sizes, rows, measure, _STYLES["lce"])
        axes.set_xticks(sizes)
        figures.append(figure)
    return figures
