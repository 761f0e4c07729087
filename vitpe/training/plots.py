"""Plots of a run: its learning curves, and its position embedding taking shape."""

from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torchvision.utils import make_grid

from vitpe.analysis.plots import small_multiples
from vitpe.data.loader import TrainLoader
from vitpe.report.page import Plot, add_legend, new_chart, set_percent_axis, widen_range
from vitpe.training.metrics_file import Curves
from vitpe.training.trainer import TrainingHistory

_MAX_POINTS_WITH_MARKERS = 39
_NUM_SHOWN_IMAGES = 24
_IMAGES_PER_ROW = 6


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
_LEARNING_RATE = PlotText(
    "Learning rate", "Of the group nearest the head", "With layer decay, the earlier layers have a fixed share of this."
)
_SPEED = PlotText(
    "Speed",
    "Images per second",
    "A dip at each epoch's start, or a level that wanders, means that loading is the limit.",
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


def training_plots(history: TrainingHistory, loader: TrainLoader) -> list[Plot]:
    """Plot a run's losses, accuracies, learning rate and speed, an augmented batch, and the statistics of its table."""
    curves = history.curves
    plots = [
        plot_curves(curves, {"train_loss": "training", "val_loss": "validation"}, _LOSS),
        _plot_accuracy(history),
        plot_curves(curves, {"lr": ""}, _LEARNING_RATE),
        plot_curves(curves, {"images_per_second": ""}, _SPEED),
        _plot_augmented_batch(loader),
    ]
    for name, text in _TABLE_STATISTICS.items():
        if name in curves:
            plots.append(plot_curves(curves, {name: ""}, text)._replace(is_detail=True))
    if history.table_maps:
        maps = small_multiples({f"step {step:,}": cosines for step, cosines in history.table_maps.items()}, limit=1)
        caption = "Each map is the central row's similarity to every row, less their mean; a red centre is order."
        plots.append(Plot("Table: structure", maps, caption, is_detail=True))
    return plots


def _plot_accuracy(history: TrainingHistory) -> Plot:
    curves = dict(history.curves)
    labels = {"val_top1": "at its own size"}
    for name in curves:
        if name.startswith("val_top1_"):
            labels[name] = f"at {name.removeprefix('val_top1_')}"
    if "val_balanced_top1" in curves:
        labels["val_balanced_top1"] = "balanced"
    if "val_map" in curves:
        labels["val_map"] = "mAP"
    if history.start_score is not None and history.start_score.top1 is not None:
        curves["start"] = ([0, history.steps], [history.start_score.top1] * 2)
        labels["start"] = "before fine-tuning"
    return plot_curves(curves, labels, _ACCURACY)


def _plot_augmented_batch(loader: TrainLoader) -> Plot:
    """Show the first images of the last epoch, as the model saw them."""
    plan = next(loader.schedule.plans(loader.schedule.num_epochs - 1))
    plan = plan._replace(indices=plan.indices[:_NUM_SHOWN_IMAGES])
    images, _ = loader.batches.finish(loader.batches[plan])
    mean = torch.tensor(loader.preprocessing.mean)[:, None, None]
    std = torch.tensor(loader.preprocessing.std)[:, None, None]
    images = (images * std + mean).clamp(0, 1)
    if images.shape[1] != 3:
        images = images.mean(1, keepdim=True)
    grid = make_grid(images, nrow=_IMAGES_PER_ROW, padding=max(images.shape[-1] // 24, 1), pad_value=1)

    figure = Figure((5, 5 * grid.shape[1] / grid.shape[2]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_axis_off()
    return Plot(
        "A training batch", figure, "The images after augmentation. You should still be able to tell each class."
    )


def plot_curves(curves: Curves, labels: dict[str, str], text: PlotText) -> Plot:
    """Plot some columns of metrics.csv against the step. `labels` has the legend's entry for each column."""
    figure, axes = new_chart("Step", text.ylabel)
    for name, label in labels.items():
        steps, values = curves.get(name, ([], []))
        axes.plot(steps, values, marker="." if len(steps) <= _MAX_POINTS_WITH_MARKERS else "", label=label)
    axes.set_xlim(left=0)
    if text.ylabel.endswith("(%)"):
        set_percent_axis(axes)
    elif text in (_LEARNING_RATE, _SPEED):
        axes.set_ylim(bottom=0)
    else:
        low, high = axes.get_ylim()
        axes.set_ylim(widen_range(low, high, max(0.2 * abs(high), 0.05)))
    if len(labels) > 1:
        add_legend(figure)
    return Plot(text.title, figure, text.caption)
