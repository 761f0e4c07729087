"""From what any reader has listed to numbered classes and splits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.images.source import ImageSource
from vitpe.data.readers.label_cells import require_plain_classes
from vitpe.data.readers.label_columns import Labels
from vitpe.data.readers.split_columns import Membership, SplitError
from vitpe.data.readers.split_names import role
from vitpe.data.readers.table_files import LabelError
from vitpe.data.split import UNLABELLED, DatasetSplits, Split
from vitpe.errors import UserError, first_few
from vitpe.utils.image_record import NO_CONTENT, SIGNATURE


@dataclass
class Listing:
    """One split, with labels for each image or for none.

    Attributes:
        table: Where the labels are from, unless that is the folders' names. Numbers in a table are indices.
        several: An image may have any number of labels.
        classes: Their order, where the format states one.
        aliases: What a table calls each class, where the classes are named after their folders.
        choice: How the labels were chosen from a table's columns.
        membership: The split, fold and group that columns state for each image.
    """

    name: str
    images: ImageSource
    labels: list[tuple[str, ...]] | None = None
    table: object = None
    several: bool = False
    classes: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    choice: Labels | None = None
    membership: Membership = field(default_factory=dict)

    def present(self) -> set[str]:
        return {label for own in set(self.labels or ()) for label in own}

    def holds_indices(self) -> bool:
        return self.table is not None and not self.classes and all(map(str.isdecimal, self.present()))

    def part(self, name: str, rows: np.ndarray) -> "Listing":
        labels = self.labels and [self.labels[row] for row in rows]
        membership = {kind: [cells[row] for row in rows] for kind, cells in self.membership.items()}
        labels = labels if any(labels or ()) else None
        return replace(self, name=name, images=self.images.take(rows), labels=labels, membership=membership)

    def origin(self) -> object:
        return self.table or self.images.location

    def rename(self, names: dict[str, str]) -> None:
        self.labels = [tuple(names.get(label, label) for label in own) for own in self.labels or ()]


def assemble(
    train: Listing | None, val: Listing | None, config: DataConfig, prefer_test: bool, notes: Sequence[str] = ()
) -> DatasetSplits:
    """Follow a column's split, number the classes, and return the splits."""
    notes = [*notes, *(line for listing in (train, val) if listing for line in listing.notes)]
    if train and "split" in train.membership:
        train, val, unused = _follow_split_column(train, val, prefer_test)
        notes += unused
    if train:
        train, val = _follow_fold_column(train, val, config, prefer_test)
    if train and val:
        notes += _shared_groups_note(train, val)
    labelled = [listing for listing in (train, val) if listing and listing.labels]
    indexed = bool(labelled) and labelled[0].holds_indices()
    several = any(listing.several for listing in labelled)
    classes = []
    if labelled:
        first = labelled[0]
        classes = list(first.classes or sorted(first.present(), key=int if indexed else None))
        if first.table and not (first.classes or config.labels_as_written):
            require_plain_classes(classes, first.table, several)
    if len(labelled) == 2:
        if labelled[1].table and labelled[1].present() <= set(labelled[0].aliases):
            labelled[1].rename(labelled[0].aliases)
        notes += _match_training(labelled[1], classes)
    return DatasetSplits(
        train=_as_split(train, classes, several) if train else None,
        val=_as_split(val, classes, several) if val else None,
        classes=tuple(classes),
        indexed=indexed,
        notes=tuple(dict.fromkeys(notes)),
    )


def _follow_split_column(
    whole: Listing, val: Listing | None, prefer_test: bool
) -> tuple[Listing | None, Listing | None, list[str]]:
    """Return the rows to train on, the split to score, and a note on the rest. `val` is a split from elsewhere."""
    cells = whole.membership["split"]
    roles = {cell: role(cell) for cell in sorted(set(cells))}
    unknown = [cell for cell in roles if roles[cell] is None]
    if unknown and "train" not in roles.values():
        if len(unknown) > 1:
            raise SplitError(
                f"In {whole.origin()}, any of {first_few(list(map(repr, unknown)))} could be the training split. "
                "Write train in its rows, or add --data.split_column false."
            )
        roles[unknown[0]] = "train"
    if set(roles.values()) == {"train"}:
        return whole, val, []

    def rows_of(split: str) -> Listing | None:
        rows = np.flatnonzero([roles[cell] == split for cell in cells])
        return whole.part(cells[rows[0]] or split, rows) if len(rows) else None

    used = {"train"}
    for split in ("test", "val") if prefer_test else ("val", "test"):
        if val and val.labels and role(val.name) == split:
            break
        if split in roles.values():
            val = rows_of(split)
            used.add(split)
            break
    unused = [repr(cell) for cell in roles if roles[cell] not in used]
    notes = [f"Not used, in {whole.origin()}: the rows of {first_few(unused)}."] if unused else []
    return rows_of("train"), val, notes


def _follow_fold_column(
    whole: Listing, val: Listing | None, config: DataConfig, prefer_test: bool
) -> tuple[Listing, Listing | None]:
    """Return the splits that `data.val_fold` gives. It is asked for only if the data has no other split to score."""
    cells = whole.membership.get("fold", [])
    # Rows that are in no fold, such as the test images', are blank or -1.
    in_a_fold = np.array([bool(cell) and not cell.startswith("-") for cell in cells], bool)
    folds = sorted({cell for cell, is_in in zip(cells, in_a_fold, strict=True) if is_in})
    is_scored = bool(val and val.labels)
    if config.val_fold is None and (is_scored or len(folds) < 2):
        return whole, val
    if not folds:
        raise SplitError(f"data.val_fold is {config.val_fold}, but {whole.origin()} has no column called fold.")
    if str(config.val_fold) not in folds:
        raise SplitError(
            f"{whole.origin()} has the folds {first_few(folds, 10)}. Say which is for validation, such as "
            f"--data.val_fold {folds[0]}. To pass over them, add --data.split_column false."
        )
    chosen = np.array(cells) == str(config.val_fold)
    train = whole.part("train", np.flatnonzero(in_a_fold & ~chosen))
    if prefer_test and is_scored:
        return train, val
    return train, whole.part(f"fold {config.val_fold}", np.flatnonzero(chosen))


def _shared_groups_note(train: Listing, val: Listing) -> list[str]:
    trained = set(train.membership.get("group", ())) - {""}
    shared = [group for group in val.membership.get("group", ()) if group in trained]
    if not shared:
        return []
    return [
        f"The data's own split puts {len(shared):,} images of '{val.name}' in a group, such as {shared[0]}, "
        "that is in training too. They are left out of the score of a model that trains here."
    ]


def _as_split(listing: Listing, classes: list[str], several: bool) -> Split:
    index = {name: place for place, name in enumerate(classes)}
    labels: np.ndarray = np.full(len(listing.images), UNLABELLED, np.int64)
    if listing.labels and several:
        labels = np.zeros((len(labels), len(classes)), bool)
        for row, names in enumerate(listing.labels):
            labels[row, [index[name] for name in names]] = True
    elif listing.labels:
        if odd := [row for row, names in enumerate(listing.labels) if len(names) != 1]:
            raise LabelError(
                f"{len(odd):,} images, such as {listing.images.name(odd[0])}, have no label or several. "
                "Give each one, or set --data.multi_label true."
            )
        labels = np.array([index[name] for (name,) in listing.labels], np.int64)
    groups = _hash_groups(listing.membership["group"]) if "group" in listing.membership else None
    return Split(listing.name, listing.images, labels, groups)


def _hash_groups(cells: list[str]) -> np.ndarray:
    hashes = {cell: int.from_bytes(sha256(os.fsencode(cell.casefold())).digest()[:8], "little") for cell in set(cells)}
    return np.array([hashes[cell] if cell else NO_CONTENT for cell in cells], SIGNATURE)


def _match_training(val: Listing, classes: list[str]) -> list[str]:
    """Give the validation labels the training classes' names. Return a note, if they were read as indices."""
    notes = []
    if val.holds_indices() and all(map(str.isdecimal, classes)):
        # A spreadsheet drops leading zeros.
        numbers = {int(name): name for name in classes}
        val.rename({label: numbers.get(int(label), label) for label in val.present() - set(classes)})
    if val.holds_indices() and not any(map(str.isdecimal, classes)):
        if (largest := max(map(int, val.present()), default=0)) >= len(classes):
            raise UserError(
                f"{val.table} has label {largest}, but the {len(classes)} training classes are numbered from 0 "
                f"to {len(classes) - 1}. Number them from 0 in sorted order, or write the classes' names."
            )
        notes.append(f"The numbers in {val.table} are read as places in the sorted class names, from 0.")
        val.rename({label: classes[int(label)] for label in val.present()})
    if strangers := sorted(val.present() - set(classes)):
        raise UserError(
            f"{val.table or val.images.location} has classes that the training split lacks: {first_few(strangers)}. "
            "Correct the names, or add training images for them."
        )
    return notes
