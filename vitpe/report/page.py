"""Self-contained HTML pages: rendering the templates, and drawing the plots that are embedded in them."""

import io
from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from vitpe.sizes import Size, format_size
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import printable

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*"
_LINE_STYLES = ("-", "--", "-.")

_CHART_WIDTH_INCHES = 5
_JPEG_WIDTH_PIXELS = 800
_JPEG_QUALITY = 80
_MIN_PERCENT_RANGE = 5
_MAX_HORIZONTAL_TICKS = 7
_MAX_LEGEND_COLUMNS = 4
# These three are in characters.
_MAX_LABEL_LENGTH = 48
_LEGEND_WIDTH = 64
_LEGEND_HANDLE_WIDTH = 9

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=select_autoescape(["html.jinja"]),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render a page as `render_page` does, and write it to `path` atomically."""
    write_atomically(path, render_page(template, **values))


def render_page(template: str, **values: Any) -> str:
    """Render the page `<template>.html.jinja`, with the values escaped."""
    return render_template(f"{template}.html", **values)


def render_template(name: str, **values: Any) -> str:
    """Render the template `<name>.jinja`. The values are escaped only if it is HTML."""
    return _TEMPLATES.get_template(f"{name}.jinja").render(**values)


def to_data_uri(content: bytes, media_type: str) -> str:
    """Return a URI that holds the content itself, so that a page needs no other file."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"


class Plot(NamedTuple):
    """A figure on a page.

    Attributes:
        caption: One sentence that says how to read it.
        is_detail: Few readers need it, so a run's report folds it away at the end.
    """

    title: str
    figure: Figure
    caption: str
    is_detail: bool = False

    @property
    def data_uri(self) -> str:
        """The figure for the `src` of an `<img>`. It is SVG, unless it shows photos, which SVG would hold whole."""
        if _shows_photos(self.figure):
            return to_data_uri(_as_jpeg(self.figure), "image/jpeg")
        return to_data_uri(as_svg(self.figure), "image/svg+xml")


def as_svg(figure: Figure) -> bytes:
    """Draw a figure as SVG, without the date or matplotlib's version."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _as_jpeg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    dpi = _JPEG_WIDTH_PIXELS / figure.get_figwidth()
    figure.savefig(buffer, format="jpeg", dpi=dpi, pil_kwargs={"quality": _JPEG_QUALITY})
    return buffer.getvalue()


def _shows_photos(figure: Figure) -> bool:
    """Return whether a figure has an image in its own colours or in grey. Any other is a heat map."""
    images = figure.findobj(AxesImage)
    return any(len(image.get_shape()) == 3 or image.get_cmap().name in ("gray", "grey") for image in images)


def new_chart(xlabel: str, ylabel: str, height: float = 3.4) -> tuple[Figure, Axes]:
    """Create a figure with one pair of axes, in the reports' style. `height` is in inches."""
    figure = Figure((_CHART_WIDTH_INCHES, height), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.set_prop_cycle(color=COLORS)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def line_styles() -> Iterator[dict[str, Any]]:
    """Yield the keywords of `Axes.plot` for one line after another, without end.

    Lines often coincide. Hollow markers and broken lines let the one underneath show.
    """
    for color, marker, linestyle in zip(cycle(COLORS), cycle(_MARKERS), cycle(_LINE_STYLES)):
        yield {"color": color, "marker": marker, "fillstyle": "none", "linestyle": linestyle}


def widen_range(low: float, high: float, min_width: float) -> tuple[float, float]:
    """Widen a range about its centre to at least `min_width`.

    Left to itself, matplotlib magnifies rounding errors into a pattern.
    """
    padding = max(min_width - (high - low), 0) / 2
    return low - padding, high + padding


def set_percent_axis(axes: Axes) -> None:
    """Limit the y axis to a range that suits percentages. Call this after all the lines are drawn.

    The axis ends at 100 or below, and goes under 0 only if the data does. A marker at either end is still drawn whole.
    """
    low, high = widen_range(*axes.get_ylim(), _MIN_PERCENT_RANGE)
    low = min(low, 100 - _MIN_PERCENT_RANGE)
    high = max(high, _MIN_PERCENT_RANGE)
    floor = min(axes.dataLim.y0, 0)
    axes.set_ylim(max(low, floor), min(high, 100))
    for line in axes.lines:
        line.set(clip_on=False, in_layout=False)


def set_size_ticks(axes: Axes, sizes: Sequence[Size]) -> None:
    """Label the x positions 0, 1, 2 and so on with image sizes."""
    rotation = 45 if len(sizes) > _MAX_HORIZONTAL_TICKS else 0
    axes.set_xticks(range(len(sizes)), [format_size(size) for size in sizes], rotation=rotation)


def legend_label(name: str) -> str:
    """Return a user's text, such as the path of a source, as a label for the legend."""
    # A long path would squeeze the plot.
    if len(name) > _MAX_LABEL_LENGTH:
        name = "..." + name[len("...") - _MAX_LABEL_LENGTH :]
    # The space is there because matplotlib hides a label that starts with an underscore.
    return " " + printable(name)


def add_legend(figure: Figure) -> None:
    """Add a legend below the plot, in as many columns as fit."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    widths = [len(label) + _LEGEND_HANDLE_WIDTH for label in labels]
    num_columns = min(_MAX_LEGEND_COLUMNS, len(labels))
    # matplotlib fills the columns as `array_split` does.
    while num_columns > 1 and sum(column.max() for column in np.array_split(widths, num_columns)) > _LEGEND_WIDTH:
        num_columns -= 1
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=num_columns, frameon=False)
    # Labels are users' text, so none is read as mathematics.
    for text in legend.get_texts():
        text.set_parse_math(False)
