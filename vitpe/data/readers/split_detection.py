"""Recognise the splits that a dataset states: in names of folders and files, and in split, fold and group columns.

A split's role is "train", "val" or "test", however its name spells it. A group is a patient or any other set of images
that has to stay on one side of a holdout.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_columns import (
    Columns,
    describe_columns,
    is_label_header,
    matching_columns,
    requested_label_columns,
    same_grouping,
)
from vitpe.data.readers.parsing import is_boolean_column, normalize_integer_column, parse_boolean
from vitpe.errors import UserError, first_few

TRAIN_WORDS = ("train", "training")
_VAL_WORDS = ("val", "valid", "validation", "dev", "eval")
_TEST_WORDS = ("test", "testing")
# In order of preference.
EVALUATION_WORDS = _VAL_WORDS + _TEST_WORDS

# For each of "split", "fold" and "group" that has a column, the cell of each row.
Membership = dict[str, list[str]]

# Headers are matched in lower case, with only their letters and digits.
_SPLIT_HEADER = re.compile(r"split|partition|set|subset")
_FLAG_HEADER = re.compile(r"(?:is)?(training|train|validation|valid|val|test)(?:image|img|set)?")
_FOLD_HEADER = re.compile(r"(?:k|cv|strat)?folds?(?:id)?")
_GROUP_HEADER = re.compile(r"(?:patient|subject|participant|group)(?:id|no|number|name)?")
# These may also head a class, or a column of classes, unless something else plainly holds the labels.
_AMBIGUOUS_HEADERS = ("group", "subject", "set", "fold", "folds", "train", "training", "valid", "test")
_MAX_SPLITS = 6


class SplitError(UserError):
    """An error in the splits, folds or groups that a label file states, which the user has to say how to read."""


def split_word(name: str) -> str | None:
    """Return the word for a split that is in a name such as seg_train, TestData or train-00001, if there is one."""
    for part in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name):
        word = re.sub(r"(set|data)$", "", part.lower())
        if word in TRAIN_WORDS or word in EVALUATION_WORDS:
            return word
    return None


def split_role(name: str) -> str | None:
    """Return "train", "val" or "test" for a name that has a word for that split in it, and otherwise None."""
    word = split_word(name)
    if word is None:
        return None
    if word in TRAIN_WORDS:
        return "train"
    return "test" if word in _TEST_WORDS else "val"


def evaluation_roles(prefer_test: bool) -> tuple[str, str]:
    """Return the roles that can be evaluated on, in order of preference."""
    return ("test", "val") if prefer_test else ("val", "test")


def choose_train_and_val(names: Iterable[str], prefer_test: bool) -> tuple[str | None, str | None]:
    """Return the name of the split to train on and of the one to evaluate on, or None for one that is missing.

    If no name means training, the first that has no role is trained on.
    """
    name_by_role: dict[str | None, str] = {}
    for name in names:
        name_by_role.setdefault(split_role(name), name)
    preferred, fallback = evaluation_roles(prefer_test)
    train = name_by_role.get("train") or name_by_role.get(None)
    val = name_by_role.get(preferred) or name_by_role.get(fallback)
    return train, val


def unused_split_notes(unused: Sequence[str], origin: Path | str) -> list[str]:
    """Return a note that names the splits or folders that are not used, if there are any."""
    return [f"Not used for training or validation: {first_few(unused)}, in {origin}."] if unused else []


# Split, fold and group columns


def read_membership(
    columns: Columns, headers: Sequence[str], config: DataConfig, origin: Path | str, *, has_class_folders: bool = False
) -> tuple[Membership, Columns]:
    """Read each row's split, fold and group.

    Args:
        columns: Every column but that of the images.
        headers: The headers of all the file's columns, since a setting may give a column by its position.
        config: The `data` settings.
        origin: The file, for messages.
        has_class_folders: Whether the labels could come from class folders, so that no column has to hold them.

    Returns:
        The membership, and the remaining columns, which may hold the labels.
    """
    candidates = _non_label_columns(columns, headers, config, has_class_folders)
    split_headers = [header for header, cells in candidates.items() if _is_split_column(header, cells)]
    flag_headers = [header for header, cells in candidates.items() if _is_flag_column(header, cells)]
    fold_headers = [header for header in candidates if _header_matches(header, _FOLD_HEADER)]
    if config.group_column is None:
        group_headers = [header for header in candidates if _header_matches(header, _GROUP_HEADER)]
    elif config.group_column == "none":
        group_headers = []
    else:
        group_headers = [header for header in matching_columns(config.group_column or "", headers) if header in columns]

    membership: Membership = {}
    if config.split_column and (split_headers or flag_headers):
        membership["split"] = _read_splits(columns, split_headers, flag_headers, origin)
    if config.split_column and fold_headers:
        membership["fold"] = normalize_integer_column(columns[fold_headers[0]])
    if group_headers:
        membership["group"] = _read_groups(columns, group_headers, origin)

    used = {*split_headers, *flag_headers, *fold_headers, *group_headers}
    return membership, {header: cells for header, cells in columns.items() if header not in used}


def may_hold_membership(header: str, first_cell: str, config: DataConfig) -> bool:
    """Return whether a column is worth loading for `read_membership`, going by its header and first cell."""
    if any(_header_matches(header, pattern) for pattern in (_SPLIT_HEADER, _FLAG_HEADER, _FOLD_HEADER, _GROUP_HEADER)):
        return True
    return _is_split_name(first_cell) or header.lower() == str(config.group_column).lower()


def _non_label_columns(
    columns: Columns, headers: Sequence[str], config: DataConfig, has_class_folders: bool
) -> Columns:
    """Return the columns that are not blank, and neither hold the labels nor may be needed for them."""
    label_headers = {header for header in columns if is_label_header(header)}
    for key in requested_label_columns(config):
        label_headers.update(matching_columns(key, headers))
    others = {header: cells for header, cells in columns.items() if header not in label_headers and any(cells)}
    if label_headers or has_class_folders:
        return others
    return {header: cells for header, cells in others.items() if not _may_hold_labels(header, columns)}


def _may_hold_labels(header: str, columns: Columns) -> bool:
    """Return whether a column that is headed as a split, fold or group could be about the classes instead."""
    word = _normalize_header(header)
    if word not in _AMBIGUOUS_HEADERS:
        return False
    if word in ("group", "subject") or len(columns) == 1:
        return True
    # One column of 0 and 1 among several is a class among classes.
    others = [cells for other, cells in columns.items() if other != header]
    return is_boolean_column(columns[header]) and sum(map(is_boolean_column, others)) > 1


def _is_split_column(header: str, cells: Sequence[str]) -> bool:
    """Return whether a column names each row's split, going by its header or by its values."""
    values = set(cells) - {""}
    if _header_matches(header, _SPLIT_HEADER):
        is_numbered = len(values) > 1 and all(value.isdecimal() for value in values)
        return any(map(split_role, values)) or (is_numbered and _normalize_header(header) in ("split", "partition"))
    roles = {split_role(value) for value in values if _is_split_name(value)}
    return "train" in roles and len(roles) > 1 and len(values) <= _MAX_SPLITS


def _is_flag_column(header: str, cells: Sequence[str]) -> bool:
    """Return whether a column, such as is_valid, marks the rows of one split."""
    if not _header_matches(header, _FLAG_HEADER):
        return False
    return is_boolean_column(cells) or _normalize_header(header).startswith("is")


def _read_splits(columns: Columns, split_headers: list[str], flag_headers: list[str], origin: Path | str) -> list[str]:
    """Return the name of each row's split, after checking that all the columns that state one agree."""
    unclear = [header for header in split_headers if not any(map(split_role, set(columns[header])))]
    unclear += [header for header in flag_headers if not is_boolean_column(columns[header])]
    if unclear:
        raise SplitError(
            f"In {origin}, {describe_columns(columns, unclear)} does not say which images are for training. Put train, "
            "val and test in a column called split, or add --data.split_column false to ignore it."
        )

    splits_by_source = {header: list(columns[header]) for header in split_headers}
    if flag_headers:
        flags_by_role = {_flag_role(header): columns[header] for header in flag_headers}
        num_rows = len(columns[flag_headers[0]])
        splits_by_source[" and ".join(flag_headers)] = [_flagged_role(flags_by_role, row) for row in range(num_rows)]

    distinct_roles = {tuple(map(split_role, splits)) for splits in splits_by_source.values()}
    if len(distinct_roles) > 1:
        raise SplitError(
            f"In {origin}, {' and '.join(splits_by_source)} give different splits. Remove one of the columns, or add "
            "--data.split_column false to follow neither."
        )
    return next(iter(splits_by_source.values()))


def _flag_role(header: str) -> str | None:
    """Return the role that a flag column marks, such as "val" for is_valid."""
    word = _FLAG_HEADER.sub(r"\1", _normalize_header(header), count=1)
    return split_role(word)


def _flagged_role(flags_by_role: Mapping[str | None, Sequence[str]], row: int) -> str:
    """Return the role that a row is flagged for. A row with no flag takes a role that has no column."""
    for role in ("test", "val", "train"):
        if role in flags_by_role and parse_boolean(flags_by_role[role][row]):
            return role
    if "train" not in flags_by_role:
        return "train"
    return "test" if "val" in flags_by_role else "val"


def _read_groups(columns: Columns, group_headers: list[str], origin: Path | str) -> list[str]:
    """Return each row's group, after checking that all the group columns agree."""
    groups = columns[group_headers[0]]
    if not all(same_grouping(groups, columns[header]) for header in group_headers):
        raise SplitError(
            f"In {origin}, any of {first_few(group_headers)} could say which images belong together. "
            "Name one with --data.group_column, or give that none."
        )
    return normalize_integer_column(groups)


def _is_split_name(cell: str) -> bool:
    return cell.isalpha() and split_role(cell) is not None


def _header_matches(header: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(_normalize_header(header)))


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())
