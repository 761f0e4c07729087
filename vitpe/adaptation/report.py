"""What `adapt` did, in the terminal, on the model card and as a page."""

from pathlib import Path

from rich.table import Table

from vitpe.adaptation.state import AdaptResults
from vitpe.adaptation.validation import FinalScore, LabelAccuracy
from vitpe.report.page import write_page
from vitpe.report.text import render_terminal_table
from vitpe.sizes import format_size
from vitpe.training.plots import PlotText, plot_curves

PAGE = "report.html"
_TABLE_WIDTH = 70
_MIN_CROWDED_SHARE_TO_MENTION = 0.3

_AGREEMENT_DEFINITIONS = {
    "class": "the percentage of images that get the same class",
    "features": "100 times the mean cosine of the pooled features",
    "patch features": "100 times the mean cosine of the patch features",
}
_PLOTS = {
    "val_agreement": PlotText(
        "Agreement on the held-out images",
        "Agreement (%)",
        "Step 0 is auto. A line that still climbs steeply at the end asks for more minutes. The weights that are "
        "kept have the outputs closest to the native ones, which need not be at this line's peak.",
    ),
    "train_loss": PlotText(
        "Training loss",
        "Distance from the teacher",
        "If this falls while agreement does not rise, the model needs more images.",
    ),
}


def format_results(results: AdaptResults) -> str:
    """Return the text that `vitpe adapt` prints."""
    lines = []
    if results.candidates:
        lines.append(f"The search, before any training, on {results.held_out} held-out images:")
        lines.append(_render(_candidates_table(results)))
        lines += [*_search_lines(results), ""]
    lines.append(f"{_agreement_heading(results)}:")
    table = Table(box=None, show_header=False)
    for name, agreement in _agreements(results).items():
        table.add_row(name, f"{agreement:.1f}", "(kept)" if name == results.kept else "")
    table.columns[1].justify = "right"
    return "\n".join([*lines, _render(table), "", *summary_lines(results)])


def _render(table: Table) -> str:
    return "\n".join(line.rstrip() for line in render_terminal_table(table, _TABLE_WIDTH).splitlines())


def _candidates_table(results: AdaptResults) -> Table:
    table = Table(box=None)
    for header in ("size", "patch", "compute", "points lost", "closeness", ""):
        table.add_column(header, justify="right")
    for candidate in results.candidates:
        is_chosen = (candidate.size, candidate.patch) == (results.size, results.patch)
        table.add_row(
            format_size(candidate.size),
            format_size(candidate.patch),
            f"{candidate.compute:.0%}",
            f"{candidate.loss:z.1f}",
            f"{candidate.similarity:.1f}",
            "(chosen)" if is_chosen else "",
        )
    return table


def _search_lines(results: AdaptResults) -> list[str]:
    """Return the sentences that explain the table of candidates, and the choice among them."""
    lines = [f"The points are {'measured by the labels' if results.used_labels else 'estimated without labels'}."]
    if results.within is not None:
        lines.append(
            f"The grid is the smallest that meets --within {results.within:g} if training wins back a third of them, "
            "or else the largest."
        )
    lines.append("The patch size is the one whose outputs are closest to the native ones.")
    return lines


def _agreements(results: AdaptResults) -> dict[str, float]:
    """Return the agreement of each model. Without a training step, there is no adapted one."""
    return {name: value for name, value in results.agreement.items() if results.steps or name != "adapted"}


def _agreement_heading(results: AdaptResults) -> str:
    heading = (
        f"Agreement is {_AGREEMENT_DEFINITIONS[results.measure]} at {format_size(results.size)} and at "
        f"{format_size(results.native_size)}. On {results.held_out} held-out images"
    )
    if not results.steps:
        return heading
    steps = "one step" if results.steps == 1 else f"{results.steps:,} steps"
    return f"{heading}, before and after {steps}"


def summary_lines(results: AdaptResults) -> list[str]:
    """Return the sentences that say what the model costs, whether training helped, and how it scored."""
    shape = f"size {format_size(results.size)} with patch {format_size(results.patch)}"
    lines = [f"The model takes {shape}, for {results.compute:.0%} of the native compute."]
    teachers = f"the source at {format_size(results.teacher_size)}"
    if results.used_labels:
        teachers += " and the labels"
    if results.steps:
        lines.append(f"It learned from {teachers}, on {results.images:,} images, in {results.passes:,} native passes.")
    if results.crowded_share >= _MIN_CROWDED_SHARE_TO_MENTION:
        lines.append(
            f"A few of the model's classes make up at least {results.crowded_share:.0%} of the images that were read. "
            "If it has to know its other classes too, add images of those."
        )
    if not results.finished:
        lines.append("The job was interrupted, and this is the best model so far.")
    elif results.less_accurate:
        lines.append("By the labels, training made the model less accurate than auto, so auto is kept.")
    elif not results.steps:
        lines.append(
            f"Choosing the start and scoring it took {results.passes:,} native passes, and left no room for a training "
            "step. So auto is kept. Give it more minutes or passes."
        )
    elif results.kept == "auto":
        lines.append("Training did not improve on auto. More images or more time may.")
    elif results.agreement["adapted"] < results.agreement["auto"]:
        lines.append("The adapted model is kept all the same, for its closer probabilities or its accuracy.")
    if results.by_labels is not None and results.final is None:
        was_trained = results.kept != "auto" or results.less_accurate
        lines.append(_label_check_sentence(results.by_labels, was_trained))
    if results.final is not None:
        lines.append(_final_score_sentence(results.final))
        if results.final.verdict is not None:
            lines.append(_budget_sentence(results.final, results.within))
    return lines


def _label_check_sentence(check: LabelAccuracy, was_trained: bool) -> str:
    images = f"On {check.images:,} labelled images of '{check.split}'"
    if not was_trained:
        return f"{images}, top-1 is {check.auto:.1f}%. Natively it is {check.native:.1f}%."
    return (
        f"{images}, training took top-1 from {check.auto:.1f}% to {check.adapted:.1f}%: {check.change} points. "
        f"Natively it is {check.native:.1f}%."
    )


def _final_score_sentence(final: FinalScore) -> str:
    images = f"On {final.images:,} images of '{final.split}' that the search and the training did not use"
    if final.top1 is not None:
        return f"{images}, top-1 is {final.top1:.1f}%, and {final.native:.1f}% natively: {final.change} points."
    if final.measure == "estimated top-1":
        return (
            f"{images}, top-1 changes by an estimated {final.change} points. That rests on the model's own "
            "confidence, and can be over twice the true loss, which only labels that fit the model can show. "
            f"On these images, it cannot fall by more than the {100 - final.agreement:.1f}% whose class changes."
        )
    return f"{images}, the features' cosine changes by {final.change} points."


def _budget_sentence(final: FinalScore, within: float | None) -> str:
    points = "1 point" if within == 1 else f"{within:g} points"
    if final.verdict == "unclear":
        return f"They are too few to tell whether it is within {points}. To score more, give vitpe eval both models."
    if final.measure == "estimated top-1":
        points += " by that estimate"
    if final.verdict == "holds" and final.measure == "estimated top-1":
        return f"That is within {points}. To be sure, score labelled images with vitpe eval."
    if final.verdict == "holds":
        return f"That is within {points}."
    return f"It loses more than {points}."


def card_origin(results: AdaptResults) -> str:
    """Return the sentence that opens the model card."""
    native_size = format_size(results.native_size)
    if results.kept == "auto":
        return f"Resized from size {native_size} by auto, with no training."
    labels = "with" if results.used_labels else "without"
    return f"Adapted from size {native_size}, {labels} labels, to give the source's outputs."


def card_score(results: AdaptResults) -> str | None:
    """Return the score for the model card. The validation images chose the weights, and so give none."""
    check = results.by_labels
    if check is not None:
        top1 = check.auto if results.kept == "auto" else check.adapted
        images = f"on {check.images:,} images of '{check.split}'"
        return f"{top1:.1f}% top-1 accuracy {images}, where its source has {check.native:.1f}%"
    final = results.final
    if final is not None:
        definition = _AGREEMENT_DEFINITIONS["class" if final.measure == "estimated top-1" else "features"]
        return (
            f"{final.agreement:.1f} for agreement with its source, on {final.images:,} images of '{final.split}'. "
            f"That is {definition}, and no accuracy"
        )
    return None


def write_adaptation_page(path: Path, results: AdaptResults, source: str) -> None:
    """Write the job's HTML report."""
    curves = dict(results.curves)
    if "val_agreement" in curves:
        steps, values = curves["val_agreement"]
        curves["val_agreement"] = ([0, *steps], [results.agreement["auto"], *values])
    plots = [plot_curves(curves, {name: ""}, text) for name, text in _PLOTS.items() if name in curves]

    # The terminal has the agreement just above the summary. A page that opened without it would show only a saving.
    summary = summary_lines(results)
    summary.insert(
        1,
        f"Its agreement with the native model is {results.agreement[results.kept]:.1f} out of 100, against "
        f"{results.agreement['timm']:.1f} by timm's interpolation. Agreement is not accuracy, which needs labels.",
    )
    write_page(
        path,
        "adaptation",
        results=results,
        source=source,
        plots=plots,
        summary=summary,
        agreement_heading=_agreement_heading(results),
        agreements=_agreements(results),
        search_lines=_search_lines(results),
        format_size=format_size,
    )
