"""Decode every image of a data set, and print its splits, classes, counts, sizes and unreadable files.

It warns of images that are both trained on and scored, of one image under two labels, and of a value range that
leaves the pictures dark. The status is 1 if a file cannot be read.

example:
  vitpe check photos
"""

from vitpe.cli.parser import CommandParser
from vitpe.data.config import LABEL_KEYS, DataConfig


def run(arguments: list[str]) -> int:
    parser = CommandParser("check", "DATA", __doc__)
    parser.add("dataset", "Whatever data.dataset takes: a folder, a table, shards, or a data set's name or id.")
    used = ("root", "classes", "seed", "channels", "value_range", *LABEL_KEYS)
    unused = [key for key in DataConfig.__dataclass_fields__ if key not in used]
    parser.add_section(DataConfig, "data", skip=unused)
    options = parser.parse(arguments)
    from vitpe.cli.dataset_summary import print_summary
    from vitpe.data.summary import check

    summary = check(**options)
    print_summary(summary)
    return int(any(split.unreadable for split in summary.splits))
