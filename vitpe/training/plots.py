"""Plots of a run: its learning curves, and its table taking shape."""

from vitpe.analysis.table_plots import small_multiples
from vitpe.report.page import Plot, add_legend, new_chart, scale_in_percent, widened
from vitpe.training.metrics_file import Curves
from vitpe.training.trainer import Fit

_TABLE = {
    "table_neighbour_similarity": (
        "Table: similarity of neighbours",
        "Mean cosine",
        "Near zero, neighbouring rows are unrelated, and interpolating between them gives little.",
    ),
    "table_effective_rank": (
        "Table: effective rank",
        "Directions",
        "A fall means that structure is outgrowing the random start; a rise, that detail is being added.",
    ),
    "table_scale": (
        "Table: scale",
        "Times the patch embeddings",
        "Far below one, position is a faint signal beside the image's content.",
    ),
}


def training_plots(fit: Fit) -> list[Plot]:
    top1 = {name: name.replace("val_top1_", "at ") for name in fit.curves if name.startswith("val_top1_")}
    top1 |= {
        name: words for name, words in (("val_balanced_top1", "balanced"), ("val_map", "mAP")) if name in fit.curves
    }
    plots = [
        curves_plot(
            fit.curves,
            {"train_loss": "training", "val_loss": "validation"},
            "Loss",
            "Cross-entropy",
            "A validation loss that turns upward is overfitting; smoothing and mixing keep the training loss high.",
        ),
        curves_plot(
            fit.curves,
            {"val_top1": "at its own size"} | top1,
            "Validation accuracy",
            "Top-1 (%)",
            "A line that still climbs steeply at the end asks for a longer run.",
        ),
        *(curves_plot(fit.curves, {name: ""}, *words) for name, words in _TABLE.items() if name in fit.curves),
    ]
    if fit.table_maps:
        maps = small_multiples({f"step {step:,}": cosines for step, cosines in fit.table_maps.items()}, limit=1)
        caption = "Each map is the central row's similarity to every row, less their mean; a red centre is order."
        plots.append(Plot("Table: structure", maps, caption))
    return plots


def curves_plot(curves: Curves, labels: dict[str, str], title: str, up: str, caption: str) -> Plot:
    figure, axes = new_chart("Step", up)
    for name, label in labels.items():
        steps, values = curves.get(name, ([], []))
        axes.plot(steps, values, marker="." if len(steps) < 40 else "", label=label)
    axes.set_xlim(left=0)
    if up.endswith("(%)"):
        scale_in_percent(axes)
    else:
        low, high = axes.get_ylim()
        axes.set_ylim(widened(low, high, max(0.2 * abs(high), 0.05)))
    if len(labels) > 1:
        add_legend(figure)
    return Plot(title, figure, caption)
