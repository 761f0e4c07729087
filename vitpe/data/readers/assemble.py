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
from vitpe.data.readers.split_names import choose_roles, role
from vitpe.data.readers.table_files import LabelError
from vitpe.data.split import UNLABELLED, DatasetSplits, Split
from vitpe.errors import UserError, first_few
from vitpe.image_record import NO_CONTENT, SIGNATURE


@dataclass
class Listing:
    """One split, with labels for each image or for none.

    Attributes:
        table: Where the labels are from, unless that is the folders' names. Numbers in a table are indices.
        several: An image may have any number of labels.
        classes: Their order, where the format states one.
        aliases: What a table calls each class, where the classes are named after their folders.
        choice: How the labels were chosen from a table's columns.
        splits: The split that a column states for each image, and `groups` its patient or other group.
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
    splits: list[str] | None = None
    groups: list[str] | None = None

    def present(self) -> set[str]:
        return {label for own in set(self.labels or ()) for label in own}

    def holds_indices(self) -> bool:
        return self.table is not None and not self.classes and all(map(str.isdecimal, self.present()))

    def part(self, name: str, rows: np.ndarray) -> "Listing":
        labels = self.labels and [self.labels[row] for row in rows]
        groups = self.groups and [self.groups[row] for row in rows]
        images = self.images.take(rows)
        return replace(self, name=name, images=images, labels=labels if any(labels or ()) else None, groups=groups)

    def rename(self, names: dict[str, str]) -> None:
        self.labels = [tuple(names.get(label, label) for label in own) for own in self.labels or ()]


def assemble(
    train: Listing | None, val: Listing | None, config: DataConfig, prefer_test: bool, notes: Sequence[str] = ()
) -> DatasetSplits:
    """Follow a column's split, number the classes, and return the splits."""
    notes = [*notes, *(line for listing in (train, val) if listing for line in listing.notes)]
    if train and train.splits:
        train, val, unused = _follow_split_column(train, val, prefer_test)
        notes += unused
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
    assert whole.splits is not None
    roles = {cell: role(cell) for cell in sorted(set(whole.splits))}
    if set(roles.values()) == {"train"}:
        return whole, val, []
    names = [cell for cell in roles if roles[cell]]
    train_name, val_name = choose_roles([val.name, *names] if val and val.labels else names, prefer_test)

    def rows_of(name: str) -> Listing:
        return whole.part(name, np.flatnonzero([roles[cell] == roles[name] for cell in whole.splits or ()]))

    used = {role(train_name or "")} - {None}
    if val_name and not (val and val.labels and val_name == val.name):
        val = rows_of(val_name)
        used.add(roles[val_name])
    unused = [repr(cell) for cell in roles if roles[cell] not in used]
    notes = [f"Not used, in {whole.table or whole.images.location}: the rows of {first_few(unused)}."] if unused else []
    return rows_of(train_name) if train_name else None, val, notes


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
    groups = None if listing.groups is None else _hash_groups(listing.groups)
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
