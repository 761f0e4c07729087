"""A data set's summary in a terminal."""

from rich import box
from rich.table import Table

from vitpe.data.summary import DatasetSummary, SplitSummary
from vitpe.sizes import by_area, format_grid
from vitpe.utils.console import printable, show
from vitpe.utils.console import stdout as console

_MOST_SHOWN = 10


def print_summary(summary: DatasetSummary) -> None:
    if summary.classes:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        table.add_column("class", overflow="fold")
        for split in summary.splits:
            table.add_column(printable(split.name), justify="right")
        for name in summary.classes:
            table.add_row(printable(name), *(f"{split.per_class[name]:,}" for split in summary.splits))
        console.print(table)
        show("")
    for split in summary.splits:
        classes = f"{len(split.per_class):,} classes" if split.per_class else "no labels"
        show(f"{split.name}: {split.sizes.total():,} images, {classes}{_sizes(split)}")
    for line in summary.notes:
        show(line)
    shared = [f"{scored} is {trained}" for scored, trained in summary.shared]
    _show_some("held-out images are among the training images too, and will be left out of scores", shared)
    conflicts = [", ".join(f"{name} ({label})" for label, name in copies.items()) for copies in summary.conflicts]
    _show_some("images each stand under more than one label", conflicts)
    unreadable = [problem for split in summary.splits for problem in split.unreadable]
    show(f"Unreadable files: {len(unreadable):,}" if unreadable else "Every file can be read.")
    for problem in unreadable:
        show(f"  {problem}")


def _show_some(problem: str, cases: list[str]) -> None:
    if cases:
        show(f"Warning: {len(cases):,} {problem}:")
    # A terminal gets a few, and a file all.
    for case in cases[: _MOST_SHOWN if console.is_terminal else None]:
        show(f"  {case}")
    if console.is_terminal and len(cases) > _MOST_SHOWN:
        show("  Send the output to a file for the rest.")


def _sizes(split: SplitSummary) -> str:
    sizes = by_area(split.sizes)
    if len(sizes) <= 1:
        return "".join(f", all {format_grid(size)}" for size in sizes)
    commonest = split.sizes.most_common(1)[0][0]
    return (
        f", from {format_grid(sizes[0])} to {format_grid(sizes[-1])} (height x width), "
        f"most often {format_grid(commonest)}"
    )
