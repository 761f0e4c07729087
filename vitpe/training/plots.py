"""Plots of a run: its learning curves, and its position table taking shape."""

from typing import NamedTuple

from vitpe.analysis.plots import small_multiples
from vitpe.report.page import Plot, add_legend, new_chart, set_percent_axis, widen_range
from vitpe.training.metrics_file import Curves
from vitpe.training.trainer import TrainingHistory

_MAX_POINTS_WITH_MARKERS = 39


class PlotText(NamedTuple):
    """The words of a plot. `caption` is one sentence that says how to read it."""

    title: str
    ylabel: str
    caption: str


_LOSS = PlotText(
    "Loss",
    "Cross-entropy",
    "A validation loss that turns upward is overfitting; smoothing and mixing keep the training loss high.",
)
_ACCURACY = PlotText(
    "Validation accuracy", "Top-1 (%)", "A line that still climbs steeply at the end asks for a longer run."
)
_TABLE_STATISTICS = {
    "table_neighbour_similarity": PlotText(
        "Table: similarity of neighbours",
        "Mean cosine",
        "Near zero, neighbouring rows are unrelated, and interpolating between them gives little.",
    ),
    "table_effective_rank": PlotText(
        "Table: effective rank",
        "Directions",
        "A fall means that structure is outgrowing the random start; a rise, that detail is being added.",
    ),
    "table_scale": PlotText(
        "Table: scale",
        "Times the patch embeddings",
        "Far below one, position is a faint signal beside the image's content.",
    ),
}


def training_plots(history: TrainingHistory) -> list[Plot]:
    """Plot a run's losses, its accuracies and the statistics of its table."""
    curves = history.curves
    accuracy_labels = {"val_top1": "at its own size"}
    for name in curves:
        if name.startswith("val_top1_"):
            accuracy_labels[name] = f"at {name.removeprefix('val_top1_')}"
    if "val_balanced_top1" in curves:
        accuracy_labels["val_balanced_top1"] = "balanced"
    if "val_map" in curves:
        accuracy_labels["val_map"] = "mAP"

    plots = [
        plot_curves(curves, {"train_loss": "training", "val_loss": "validation"}, _LOSS),
        plot_curves(curves, accuracy_labels, _ACCURACY),
    ]
    for name, text in _TABLE_STATISTICS.items():
        if name in curves:
            plots.append(plot_curves(curves, {name: ""}, text))
    if history.table_maps:
        maps = small_multiples({f"step {step:,}": cosines for step, cosines in history.table_maps.items()}, limit=1)
        caption = "Each map is the central row's similarity to every row, less their mean; a red centre is order."
        plots.append(Plot("Table: structure", maps, caption))
    return plots


def plot_curves(curves: Curves, labels: dict[str, str], text: PlotText) -> Plot:
    """Plot some columns of metrics.csv against the step. `labels` has the legend's entry for each column."""
    figure, axes = new_chart("Step", text.ylabel)
    for name, label in labels.items():
        steps, values = curves.get(name, ([], []))
        axes.plot(steps, values, marker="." if len(steps) <= _MAX_POINTS_WITH_MARKERS else "", label=label)
    axes.set_xlim(left=0)
    if text.ylabel.endswith("(%)"):
        set_percent_axis(axes)
    else:
        low, high = axes.get_ylim()
        axes.set_ylim(widen_range(low, high, max(0.2 * abs(high), 0.05)))
    if len(labels) > 1:
        add_legend(figure)
    return Plot(text.title, figure, text.caption)
