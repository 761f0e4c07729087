"""The columns of a label file that say which split, and which patient or other group, each image is in."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_cells import holds_ticks, is_ticked, whole_numbers
from vitpe.data.readers.label_columns import (
    Columns,
    is_label_header,
    matching_columns,
    same_groups,
    wanted_label_columns,
)
from vitpe.data.readers.split_names import role
from vitpe.errors import UserError, first_few

_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_FOLD_HEADERS = ("fold", "kfold", "folds", "foldid", "split", "partition")
# For each header, the split of the rows that it marks as true.
_FLAG_HEADERS = {"istrain": "train", "istraining": "train", "istest": "test"}
_FLAG_HEADERS |= dict.fromkeys(("isval", "isvalid", "isvalidation"), "val")
_GROUP_HEADER = re.compile(r"(patient|subject|participant|group)(id|no|number|name)?")


class SplitError(UserError):
    """A label file has a split or groups, and the user has to say how they are to be read."""


class Membership(NamedTuple):
    """Each row's split and group, where the file has them, and the columns that were used up in finding out."""

    splits: list[str] | None
    groups: list[str] | None
    columns: set[str]


def may_hold_membership(name: str, first_cell: str, config: DataConfig) -> bool:
    """Return whether a column is worth reading for `read_membership`."""
    header = _plain_header(name)
    if header in (*_SPLIT_HEADERS, *_FOLD_HEADERS, *_FLAG_HEADERS) or _GROUP_HEADER.fullmatch(header):
        return True
    return _is_split_word(first_cell) or name.lower() == str(config.group_column).lower()


def read_membership(
    columns: Columns, names: Sequence[str], config: DataConfig, origin: object, needs_labels: bool = True
) -> Membership:
    """Find the split and the groups among the columns.

    Args:
        columns: The cells of every column but that of the images.
        names: The headers of all the columns, by which a key may give a place.
        config: The user's keys.
        origin: The file, for messages.
        needs_labels: There are no class folders, so a lone column headed "subject" or "group" holds the classes.
    """
    labels = {name for wanted in wanted_label_columns(config) for name in matching_columns(wanted, names)}
    labels |= set(filter(is_label_header, columns))
    has_labels = bool(labels) or not needs_labels
    columns = {name: cells for name, cells in columns.items() if name not in labels}
    stating = [name for name, cells in columns.items() if _states_splits(name, cells)]
    flags = [name for name, cells in columns.items() if _is_flag(name, cells)]
    folds = [name for name in columns if _plain_header(name) in _FOLD_HEADERS and name not in stating]
    used = {*stating, *flags, *folds}
    splits = _splits(columns, stating, flags, folds, config, origin) if config.split_column else None

    rest = [name for name in columns if name not in used]
    group = None
    if config.group_column is not None:
        if config.group_column != "none":
            group = next(iter(matching_columns(config.group_column, names)), None)
    elif has_labels or len(rest) > 1:
        group = _headed_group({name: columns[name] for name in rest}, origin)
        used |= {name for name in rest if _GROUP_HEADER.fullmatch(_plain_header(name))}
    if group is None or group not in columns:
        return Membership(splits, None, used)
    return Membership(splits, whole_numbers(columns[group]), used | {group})


def _plain_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _is_split_word(cell: str) -> bool:
    return cell.isalpha() and role(cell) is not None


def _states_splits(name: str, cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    if _plain_header(name) in _SPLIT_HEADERS:
        return any(map(role, values))
    return all(map(_is_split_word, values)) and len({role(value) for value in values}) > 1


def _is_flag(name: str, cells: Sequence[str]) -> bool:
    return _plain_header(name) in _FLAG_HEADERS and bool(cells) and holds_ticks(cells)


def _splits(
    columns: Columns, stating: list[str], flags: list[str], folds: list[str], config: DataConfig, origin: object
) -> list[str] | None:
    readings = {name: list(columns[name]) for name in stating}
    if flags:
        marked = {_FLAG_HEADERS[_plain_header(name)]: columns[name] for name in flags}
        readings[" and ".join(flags)] = [_flagged_split(marked, row) for row in range(len(columns[flags[0]]))]
    roles = {name: [role(cell) for cell in cells] for name, cells in readings.items()}
    if len(set(map(tuple, roles.values()))) > 1:
        raise SplitError(
            f"In {origin}, {' and '.join(readings)} give different splits. Remove one of the columns, or add "
            "--data.split_column false to follow neither."
        )
    stated = next(iter(readings.values()), None)
    # Folds share out the training rows. Beside a stated split, they are only for those who ask.
    is_split = any(own in ("val", "test") for own in next(iter(roles.values()), ()))
    if not folds or (is_split and config.val_fold is None):
        return stated
    cells = whole_numbers(columns[folds[0]])
    values = sorted(set(cells))
    if len(values) < 2 and config.val_fold is None:
        return stated
    if str(config.val_fold) not in values:
        raise SplitError(
            f"In {origin}, {folds[0]} has the values {first_few(values, 10)}. Say which marks the validation images, "
            f"such as --data.val_fold {values[0]}. To pass over that column, add --data.split_column false."
        )
    in_folds = ["val" if cell == str(config.val_fold) else "train" for cell in cells]
    if stated is None:
        return in_folds
    return [fold if role(own) == "train" else own for fold, own in zip(in_folds, stated, strict=True)]


def _flagged_split(marked: Mapping[str, Sequence[str]], row: int) -> str:
    for split in ("test", "val", "train"):
        if split in marked and is_ticked(marked[split][row]):
            return split
    if "train" not in marked:
        return "train"
    return "test" if "val" in marked else "val"


def _headed_group(columns: Columns, origin: object) -> str | None:
    headed = [name for name, cells in columns.items() if any(cells) and _GROUP_HEADER.fullmatch(_plain_header(name))]
    if any(not same_groups(columns[headed[0]], columns[name]) for name in headed):
        raise SplitError(
            f"In {origin}, any of {first_few(headed)} could say which images belong together. "
            "Name one with --data.group_column, or give that none."
        )
    return next(iter(headed), None)
