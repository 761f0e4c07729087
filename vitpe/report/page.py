"""Self-contained pages: a template, and figures that are embedded in it."""

import io
from base64 import b64encode
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitpe.utils.atomic import write_atomically

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
_LEAST_POINTS = 5
_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


class Plot(NamedTuple):
    """`caption` is one sentence that says how to read it."""

    title: str
    figure: Figure
    caption: str

    @property
    def address(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(as_svg(self.figure)).decode()


def new_chart(across: str, up: str, height: float = 3.4) -> tuple[Figure, Axes]:
    figure = Figure((5, height), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.set_prop_cycle(color=COLOURS)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def widened(low: float, high: float, least: float) -> tuple[float, float]:
    """A range at least that wide. Left to itself, matplotlib magnifies rounding into a pattern."""
    extra = max(least - (high - low), 0) / 2
    return low - extra, high + extra


def scale_in_percent(axes: Axes) -> None:
    """Once all is drawn. A marker at either end is still drawn whole."""
    low, high = widened(*axes.get_ylim(), _LEAST_POINTS)
    axes.set_ylim(max(min(low, 100 - _LEAST_POINTS), min(axes.dataLim.y0, 0)), min(max(high, _LEAST_POINTS), 100))
    for line in axes.lines:
        line.set(clip_on=False, in_layout=False)


def add_legend(figure: Figure) -> None:
    """Below the plot, in as many columns as fit. Labels are users' text, so none is read as mathematics."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = max(1, min(4, 44 // (max(map(len, labels)) + 5)))
    for text in figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)


def as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def render(template: str, **values: Any) -> str:
    return render_text(f"{template}.html", **values)


def render_text(name: str, **values: Any) -> str:
    """Values are escaped only for HTML."""
    return _TEMPLATES.get_template(f"{name}.jinja").render(**values)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_atomically(path, render(template, **values))
