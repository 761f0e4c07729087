"""What `adapt` did, in the terminal and as a page."""

from pathlib import Path

from vitpe.adaptation.record import Adaptation
from vitpe.report.page import write_page
from vitpe.report.training_plots import curves_plot
from vitpe.sizes import format_size

PAGE = "report.html"
_AGREEMENT = {
    "class": "the percentage of images that get the same class",
    "features": "100 times the mean cosine of the pooled features",
    "patch features": "100 times the mean cosine of the patch features, region by region,",
}


def adaptation_text(record: Adaptation) -> str:
    lines = []
    if record.candidates:
        lines += [f"The search, before any training, on {record.held_out} held-out images:"]
        lines += [f"  {'size':>9}{'patch':>7}{'compute':>9}{'expected loss':>15}"]
        for each in record.candidates:
            chosen = "  (chosen)" * ((each.size, each.patch) == (record.size, record.patch))
            shape = f"{format_size(each.size):>9}{format_size(each.patch):>7}"
            lines.append(f"  {shape}{each.compute:>9.0%}{each.loss:>15.1f}{chosen}")
        lines.append("")
    lines.append(f"{agreement_words(record)}, before and after {record.steps:,} steps:")
    lines += [
        f"  {name:<8}{value:5.1f}" + "  (kept)" * (name == record.kept) for name, value in record.agreement.items()
    ]
    return "\n".join([*lines, "", *verdict(record)])


def agreement_words(record: Adaptation) -> str:
    return (
        f"Agreement is {_AGREEMENT[record.measure]} at {format_size(record.size)} and at "
        f"{format_size(record.native_size)}. On {record.held_out} held-out images"
    )


def score_words(record: Adaptation) -> str:
    if (final := record.final) and final.top1 is not None:
        where = f"on {final.images:,} images of '{final.split}'"
        return f"{final.top1:.1f}% top-1 accuracy {where}, where its source has {final.native:.1f}%"
    return (
        f"{record.agreement[record.kept]:.1f} for agreement with its source, on the {record.held_out} held-out images "
        f"that chose its weights. That is {_AGREEMENT[record.measure].rstrip(',')}, and no accuracy"
    )


def verdict(record: Adaptation) -> list[str]:
    shape = f"size {format_size(record.size)} with patch {format_size(record.patch)}"
    lines = [f"The model takes {shape}, for {record.compute:.0%} of the native compute."]
    if not record.finished:
        lines.append("The job was interrupted, and this is the best model so far.")
    elif record.kept == "auto":
        lines.append("Training did not improve on auto. More images or more time may.")
    lines += _label_words(record)
    if (final := record.final) is None:
        return lines
    unseen = f"On {final.images:,} images of '{final.split}' that the search and the training did not use"
    if final.top1 is not None:
        lines.append(f"{unseen}, top-1 is {final.top1:.1f}%, and {final.native:.1f}% natively: {final.change} points.")
    elif final.measure == "estimated top-1":
        lines.append(
            f"{unseen}, top-1 changes by an estimated {final.change} points. With no labels, that rests on the model's "
            "own confidence, and can be several times the true loss. "
            f"It cannot fall by more than the {100 - final.agreement:.1f}% whose class changes."
        )
    else:
        lines.append(f"{unseen}, the features' cosine changes by {final.change} points.")
    if final.verdict is not None:
        points, by_estimate = f"{record.within:g} points", " by that estimate" * (final.measure == "estimated top-1")
        lines.append(
            {
                "holds": f"That is within {points}{by_estimate}.",
                "unclear": f"They are too few to tell whether it is within {points}. Score more with vitpe eval.",
                "loses": f"Warning: it loses more than {points}{by_estimate}. Give it more images or minutes, or a "
                "larger --size.",
            }[final.verdict]
        )
    return lines


def _label_words(record: Adaptation) -> list[str]:
    if (check := record.by_labels) is None:
        return []
    lines = [
        f"By the labels of the {record.held_out} held-out images, training took top-1 from {check.auto:.1f}% to "
        f"{check.adapted:.1f}%: {check.change} points. Natively it is {check.native:.1f}%."
    ]
    if check.change.points < 0:
        surely = "is" if check.change.clear else "may be"
        lines.append(
            f"Warning: this model is closer to the native one than auto is, but {surely} less accurate. "
            "Before you use it, give both it and its source to vitpe eval."
        )
    return lines


def _price_words(record: Adaptation) -> str:
    """The terminal has the agreement just above its verdict. A page that opened without it would show only a saving."""
    ours, stock = record.agreement[record.kept], record.agreement["timm"]
    return (
        f"Its agreement with the native model is {ours:.1f} out of 100, against {stock:.1f} by timm's "
        "interpolation. Agreement is no accuracy, which vitpe eval measures on labelled images."
    )


def write_adaptation_page(path: Path, record: Adaptation, source: str) -> None:
    curves = {
        "val_agreement": (
            "Agreement on the held-out images",
            "Agreement (%)",
            "Step 0 is auto. A line that still climbs steeply at the end asks for more minutes. The weights that are "
            "kept have the outputs closest to the native ones, which need not be at this line's peak.",
        ),
        "train_loss": (
            "Training loss",
            "Distance from the teacher",
            "If this falls while agreement does not rise, the model needs more images.",
        ),
    }
    found = dict(record.curves)
    if "val_agreement" in found:
        steps, values = found["val_agreement"]
        found["val_agreement"] = ([0, *steps], [record.agreement["auto"], *values])
    plots = [curves_plot(found, {name: ""}, *words) for name, words in curves.items() if name in found]
    saving, *rest = verdict(record)
    words = {"verdict": [saving, _price_words(record), *rest], "agreement": agreement_words(record)}
    write_page(path, "adaptation", record=record, source=source, plots=plots, format_size=format_size, **words)
