"""Self-contained HTML pages, with inline styles and SVG plots."""

import io
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2f81e8", "#e0821f", "#8b949e"  # Legible on light and dark backgrounds.

_TEMPLATES = Environment(
    loader=PackageLoader("lcerank.workflows"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template_name: str, **values: Any) -> str:
    """Render `template_name` from the templates directory, with `values` HTML-escaped."""
    return _TEMPLATES.get_template(template_name).render(**values)


def create_plot(x_label: str, y_label: str, width: float = 4.2) -> tuple[Figure, Axes]:
    """Return an empty figure with labelled axes, `width` inches wide."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, 3))
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure, axes


def render_svg(figure: Figure) -> Markup:
    """Return `figure` as a transparent inline SVG element in which black is replaced by the text colour."""
    from matplotlib import rc_context

    buffer = io.StringIO()
    # Labels remain text elements. A fixed salt and empty metadata make the output deterministic.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lcerank"}):
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, bbox_inches="tight", metadata=metadata)
    _, tag, rest = buffer.getvalue().partition("<svg ")
    return Markup(tag + 'fill="currentColor" ' + rest.replace("stroke: #000000", "stroke: currentColor"))
