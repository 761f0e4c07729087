"""Decode every image of a data set, and print its splits, classes, counts, sizes and unreadable files.

The status is 1 if a file cannot be read.

example:
  vitpe check photos
"""

from vitpe.cli.parser import CommandParser
from vitpe.data.config import DataConfig


def run(arguments: list[str]) -> int:
    parser = CommandParser("check", "DATA", __doc__)
    parser.add("dataset", "A folder, or the name of a data set.")
    unused = [key for key in DataConfig.__dataclass_fields__ if key not in ("root", "classes", "seed")]
    parser.add_section(DataConfig, "data", skip=unused)
    options = parser.parse(arguments)
    from vitpe.report.dataset_summary import print_summary
    from vitpe.workflows.check import check

    summary = check(**options)
    print_summary(summary)
    return int(any(split.unreadable for split in summary.splits))
