"""Decode every image of a dataset, and print its splits, classes, counts, sizes and unreadable files.

It warns of images that are both trained on and scored, of one image under two labels, and of a value range that
leaves the pictures dark. The status is 1 if a file cannot be read.

example:
  vitpe check photos
"""

from dataclasses import fields
from typing import TYPE_CHECKING

from vitpe.cli.parser import CommandParser
from vitpe.data.config import LABEL_KEYS, DataConfig
from vitpe.report.text import new_terminal_table
from vitpe.sizes import format_grid, sort_by_area
from vitpe.utils.console import printable, show, stdout

if TYPE_CHECKING:
    from vitpe.data.summary import DatasetSummary, SplitSummary

# The `data` keys that affect how a dataset is read and decoded.
_DATA_KEYS = ("root", "classes", "seed", "channels", "value_range", *LABEL_KEYS)
_MAX_EXAMPLES_ON_TERMINAL = 10


def run(arguments: list[str]) -> int:
    """Run `vitpe check`, and return its exit status."""
    options = build_parser().parse(arguments)

    from vitpe.data.summary import check_dataset

    summary = check_dataset(**options)
    _print_summary(summary)
    has_unreadable_files = any(split.unreadable for split in summary.splits)
    return 1 if has_unreadable_files else 0


def build_parser() -> CommandParser:
    """Return the parser of `vitpe check`."""
    parser = CommandParser("check", "DATASET", __doc__)
    parser.add("dataset", "Whatever data.dataset takes: a folder, a label file, shards, or a dataset's name or id.")
    unused_keys = [field.name for field in fields(DataConfig) if field.name not in _DATA_KEYS]
    parser.add_section(DataConfig, "data", skip=unused_keys)
    return parser


def _print_summary(summary: "DatasetSummary") -> None:
    """Print the counts, then the notes and warnings, and then the unreadable files."""
    if summary.classes:
        _print_class_counts(summary)
    for split in summary.splits:
        show(_describe_split(split))
    for note in summary.notes:
        show(note)

    leaked = [f"{held_out} is {trained_on}" for held_out, trained_on in summary.shared]
    _print_warning("images to score that are training images too, which no score uses once they are trained on", leaked)
    conflicts = [", ".join(f"{name} ({label})" for label, name in copies.items()) for copies in summary.conflicts]
    _print_warning("images with more than one label", conflicts)

    unreadable = [problem for split in summary.splits for problem in split.unreadable]
    if unreadable:
        show(f"Unreadable files: {len(unreadable):,}")
    else:
        show(f"Every file can be read, in {', '.join(split.name for split in summary.splits)}.")
    for problem in unreadable:
        show(f"  {problem}")


def _print_class_counts(summary: "DatasetSummary") -> None:
    """Print the number of images of each class, with a column for each split."""
    counts = new_terminal_table()
    counts.add_column("class", overflow="fold")
    for split in summary.splits:
        counts.add_column(printable(split.name), justify="right")
    for class_name in summary.classes:
        cells = [f"{split.per_class[class_name]:,}" for split in summary.splits]
        counts.add_row(printable(class_name), *cells)
    stdout.print(counts)
    show("")


def _describe_split(split: "SplitSummary") -> str:
    """Return a line such as "train: 96 images, 3 classes, all 16x16"."""
    parts = [f"{split.sizes.total():,} images"]
    parts.append(f"{len(split.per_class):,} classes" if split.per_class else "no labels")
    sizes = sort_by_area(split.sizes)
    if len(sizes) == 1:
        parts.append(f"all {format_grid(sizes[0])}")
    elif len(sizes) > 1:
        most_common_size, _ = split.sizes.most_common(1)[0]
        parts.append(f"from {format_grid(sizes[0])} to {format_grid(sizes[-1])} (height x width)")
        parts.append(f"most often {format_grid(most_common_size)}")
    return f"{split.name}: {', '.join(parts)}"


def _print_warning(problem: str, examples: list[str]) -> None:
    """Print a problem with its examples, if it has any. A terminal gets the first few, and a file gets them all."""
    if not examples:
        return
    show(f"Warning: {problem}: {len(examples):,}")
    shown = examples[:_MAX_EXAMPLES_ON_TERMINAL] if stdout.is_terminal else examples
    for example in shown:
        show(f"  {example}")
    if len(shown) < len(examples):
        show("  Send the output to a file for the rest.")
