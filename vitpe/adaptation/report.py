"""What `adapt` did, in the terminal and as a page."""

from pathlib import Path

from vitpe.adaptation.record import Adaptation
from vitpe.errors import UserError
from vitpe.report.page import write_page
from vitpe.sizes import format_size
from vitpe.training.plots import curves_plot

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


def score_words(record: Adaptation) -> str | None:
    """Return the card's score. The held-out images chose the weights, and so give none."""
    if check := record.by_labels:
        top1 = check.auto if record.kept == "auto" else check.adapted
        where = f"on {check.images:,} images of '{check.split}'"
        return f"{top1:.1f}% top-1 accuracy {where}, where its source has {check.native:.1f}%"
    if final := record.final:
        measure = _AGREEMENT["class" if final.measure == "estimated top-1" else "features"]
        return (
            f"{final.agreement:.1f} for agreement with its source, on {final.images:,} images of '{final.split}'. "
            f"That is {measure}, and no accuracy"
        )
    return None


def require_within_budget(record: Adaptation, out: Path | None) -> None:
    """Stop a job whose model is measured to lose more than `--within` allows. An estimate may be far too high."""
    final = record.final
    if final is None or final.verdict != "loses" or final.measure == "estimated top-1":
        return
    kept = f" It is in {out} all the same." if out else ""
    raise UserError(
        f"At {format_size(record.size)} the model changes by {final.change} points, so it is not within "
        f"{record.within:g}.{kept} Give it more images or minutes, or a larger --size."
    )


def verdict(record: Adaptation) -> list[str]:
    shape = f"size {format_size(record.size)} with patch {format_size(record.patch)}"
    lines = [f"The model takes {shape}, for {record.compute:.0%} of the native compute."]
    if not record.finished:
        lines.append("The job was interrupted, and this is the best model so far.")
    elif record.less_accurate:
        lines.append("By the labels, training made the model less accurate than auto, so auto is kept.")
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
                "loses": f"It loses more than {points}{by_estimate}.",
            }[final.verdict]
        )
    return lines


def _label_words(record: Adaptation) -> list[str]:
    if (check := record.by_labels) is None:
        return []
    where = f"On {check.images:,} labelled images of '{check.split}'"
    if record.kept == "auto" and not record.less_accurate:
        return [f"{where}, top-1 is {check.auto:.1f}%. Natively it is {check.native:.1f}%."]
    return [
        f"{where}, training took top-1 from {check.auto:.1f}% to {check.adapted:.1f}%: {check.change} points. "
        f"Natively it is {check.native:.1f}%."
    ]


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
