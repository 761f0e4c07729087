"""The columns of a label file that say which split, fold, and patient or other group each image is in."""

import re
from collections.abc import Mapping, Sequence

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_cells import holds_ticks, is_ticked, whole_numbers
from vitpe.data.readers.label_columns import (
    Columns,
    is_label_header,
    matching_columns,
    same_groups,
    wanted_label_columns,
    with_examples,
)
from vitpe.data.readers.split_names import role
from vitpe.errors import UserError, first_few

# For "split", "fold" and "group", where the file has one, its cell in each row.
Membership = dict[str, list[str]]

# Headers are matched in lower case, with only their letters and digits.
_SPLIT_HEADER = re.compile(r"split|partition|set|subset")
_FLAG_HEADER = re.compile(r"(?:is)?(training|train|validation|valid|val|test)(?:image|img|set)?")
_FOLD_HEADER = re.compile(r"(?:k|cv|strat)?folds?(?:id)?")
_GROUP_HEADER = re.compile(r"(?:patient|subject|participant|group)(?:id|no|number|name)?")
# These may head a class, or a column of classes, unless something else plainly holds the labels.
_ORDINARY_WORDS = ("group", "subject", "set", "fold", "folds", "train", "training", "valid", "test")
_MAX_SPLITS = 6


class SplitError(UserError):
    """A label file has a split or groups, and the user has to say how they are to be read."""


def may_hold_membership(name: str, first_cell: str, config: DataConfig) -> bool:
    """Return whether a column is worth reading for `read_membership`."""
    if any(_is_headed(name, pattern) for pattern in (_SPLIT_HEADER, _FLAG_HEADER, _FOLD_HEADER, _GROUP_HEADER)):
        return True
    return _is_split_word(first_cell) or name.lower() == str(config.group_column).lower()


def read_membership(
    columns: Columns, names: Sequence[str], config: DataConfig, origin: object, has_class_folders: bool = False
) -> tuple[Membership, set[str]]:
    """Return each row's split, fold and group, and the columns that are about those and so hold no labels.

    Args:
        columns: The cells of every column but that of the images.
        names: The headers of all the columns, by which a key may give a place.
        config: The user's keys.
        origin: The file, for messages.
        has_class_folders: The labels need not come from the file.
    """
    labels = {name for wanted in wanted_label_columns(config) for name in matching_columns(wanted, names)}
    labels |= set(filter(is_label_header, columns))
    groups = [] if config.group_column in (None, "none") else matching_columns(config.group_column or "", names)
    candidates = {
        name: cells
        for name, cells in columns.items()
        if name not in labels and any(cells) and (labels or has_class_folders or not _may_hold_labels(name, columns))
    }
    stating = [name for name, cells in candidates.items() if _states_splits(name, cells)]
    flags = [name for name in candidates if _is_flag(name, candidates[name])]
    folds = [name for name in candidates if _is_headed(name, _FOLD_HEADER)]
    if config.group_column is None:
        groups = [name for name in candidates if _is_headed(name, _GROUP_HEADER)]
    groups = [name for name in groups if name in columns]

    membership: Membership = {}
    if config.split_column and (stating or flags):
        membership["split"] = _splits(columns, stating, flags, origin)
    if config.split_column and folds:
        membership["fold"] = whole_numbers(columns[folds[0]])
    if groups:
        membership["group"] = _groups(columns, groups, origin)
    return membership, {*stating, *flags, *folds, *groups}


def _is_headed(name: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(_plain_header(name)))


def _plain_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _may_hold_labels(name: str, columns: Columns) -> bool:
    header = _plain_header(name)
    if header in ("group", "subject") or len(columns) == 1:
        return header in _ORDINARY_WORDS
    # One column of 0 and 1 among others is a class among classes.
    others = [cells for other, cells in columns.items() if other != name]
    return header in _ORDINARY_WORDS and holds_ticks(columns[name]) and sum(map(holds_ticks, others)) > 1


def _is_split_word(cell: str) -> bool:
    return cell.isalpha() and role(cell) is not None


def _states_splits(name: str, cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    if _is_headed(name, _SPLIT_HEADER):
        are_numbers = len(values) > 1 and all(map(str.isdecimal, values))
        return any(map(role, values)) or (are_numbers and _plain_header(name) in ("split", "partition"))
    roles = {role(value) for value in values if _is_split_word(value)}
    return "train" in roles and len(roles) > 1 and len(values) <= _MAX_SPLITS


def _is_flag(name: str, cells: Sequence[str]) -> bool:
    return _is_headed(name, _FLAG_HEADER) and (holds_ticks(cells) or _plain_header(name).startswith("is"))


def _splits(columns: Columns, stating: list[str], flags: list[str], origin: object) -> list[str]:
    unclear = [name for name in stating if not any(map(role, set(columns[name])))]
    unclear += [name for name in flags if not holds_ticks(columns[name])]
    if unclear:
        raise SplitError(
            f"In {origin}, {with_examples(columns, unclear)} does not say which images are for training. Put train, "
            "val and test in a column called split, or add --data.split_column false to pass over it."
        )
    readings = {name: list(columns[name]) for name in stating}
    if flags:
        marked = {role(_FLAG_HEADER.sub(r"\1", _plain_header(name), count=1)): columns[name] for name in flags}
        readings[" and ".join(flags)] = [_flagged_split(marked, row) for row in range(len(columns[flags[0]]))]
    if len({tuple(map(role, cells)) for cells in readings.values()}) > 1:
        raise SplitError(
            f"In {origin}, {' and '.join(readings)} give different splits. Remove one of the columns, or add "
            "--data.split_column false to follow neither."
        )
    return next(iter(readings.values()))


def _flagged_split(marked: Mapping[str | None, Sequence[str]], row: int) -> str:
    for split in ("test", "val", "train"):
        if split in marked and is_ticked(marked[split][row]):
            return split
    if "train" not in marked:
        return "train"
    return "test" if "val" in marked else "val"


def _groups(columns: Columns, headed: list[str], origin: object) -> list[str]:
    if any(not same_groups(columns[headed[0]], columns[name]) for name in headed):
        raise SplitError(
            f"In {origin}, any of {first_few(headed)} could say which images belong together. "
            "Name one with --data.group_column, or give that none."
        )
    return whole_numbers(columns[headed[0]])
