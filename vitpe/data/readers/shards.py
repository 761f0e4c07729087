"""What formats of many large files share: which files are meant, which split each is of, and their columns."""

import re
from collections.abc import Sequence
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.assemble import Listing
from vitpe.data.readers.label_columns import Columns, Labels, choose_labels
from vitpe.data.readers.split_columns import read_membership
from vitpe.data.readers.split_names import split_word
from vitpe.errors import UserError, first_few

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{8,})?$")
_MOST_SHARDS = 1_000_000


def expand(pattern: Path) -> list[Path]:
    """The files that a name with a * or a {000..009} stands for. None for any other name."""
    if numbers := _RANGE.search(pattern.name):
        first, last = int(numbers[1]), min(int(numbers[2]), int(numbers[1]) + _MOST_SHARDS)
        files = [
            pattern.with_name(_RANGE.sub(f"{at:0{len(numbers[1])}}", pattern.name, 1)) for at in range(first, last + 1)
        ]
        if absent := next((file for file in files if not file.is_file()), None):
            raise UserError(f"{pattern} names {absent.name}, which is not there.")
        return files
    return sorted(file for file in pattern.parent.glob(pattern.name) if file.is_file()) if "*" in pattern.name else []


def by_split(files: list[Path], origin: Path) -> dict[str, list[Path]]:
    """By the split in each one's name or folder. Those with none are a split together."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        parts = file.relative_to(origin).parts if file != origin and file.is_relative_to(origin) else [file.name]
        groups.setdefault(next(filter(None, map(split_word, reversed(parts))), "all"), []).append(file)
    for name, own in list(groups.items()):
        if len(homes := sorted({str(file.parent) for file in own})) > 1 and len({file.name for file in own}) < len(own):
            raise UserError(
                f"{origin} holds '{name}' more than once, in {first_few(homes)}. Give one of those folders."
            )
        # Beside test-0000, test_hard-0000 is a split of its own.
        stems = {file: _SHARD_NUMBER.sub("", file.stem) for file in own}
        plain = min(stems.values(), key=len)
        for file, stem in stems.items():
            if stem != plain and stem.startswith(plain) and split_word(plain):
                groups[name].remove(file)
                groups.setdefault(stem, []).append(file)
    return groups


def read_columns(
    listing: Listing, columns: Columns, names: Sequence[str], config: DataConfig, training: Listing | None
) -> Labels | None:
    """Give the listing the splits and groups among its columns, and return its labels. `names` are all the headers."""
    listing.membership, used = read_membership(columns, names, config, listing.table)
    others = {name: cells for name, cells in columns.items() if name not in used}
    labels = choose_labels(others, names, config, listing.table, training=training.choice if training else None)
    # -1 stands for the hidden label of a test image.
    if labels is None or set(labels.rows) <= {(), ("-1",)}:
        return None
    listing.labels = labels.rows
    listing.several = labels.several
    listing.choice = labels
    return labels
