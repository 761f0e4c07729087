"""Turn the listings that a reader returns into splits with numbered classes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_columns import LabelColumns
from vitpe.data.readers.parsing import LabelError, require_unambiguous_classes
from vitpe.data.readers.split_detection import Membership, SplitError, evaluation_roles, split_role
from vitpe.data.split import NO_LABEL, DatasetSplits, Split
from vitpe.data.storage import ImageSource
from vitpe.errors import UserError, first_few
from vitpe.utils.image_record import HASH_DTYPE, NO_HASH


@dataclass
class Listing:
    """One split as a reader found it: its images, and their labels as text.

    Attributes:
        name: The split's name in results and messages.
        images: Where the pixels are.
        labels: The class names of every image, or None if the split is unlabelled.
        label_source: The label file or dataset that the labels are from, or None for the names of class folders.
        label_columns: The columns of `label_source` that hold the labels.
        multi_label: Whether an image may have any number of labels.
        classes: The classes in order, if the format states one.
        aliases: If the classes are named after their folders, the folder for each label that a label file uses.
        membership: The split, fold and group that columns state for each image.
        notes: What the user should know about how the split was read.
    """

    name: str
    images: ImageSource
    labels: list[tuple[str, ...]] | None = None
    label_source: Path | str | None = None
    label_columns: LabelColumns | None = None
    multi_label: bool = False
    classes: Sequence[str] = ()
    aliases: dict[str, str] = field(default_factory=dict)
    membership: Membership = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def origin(self) -> Path | str:
        """The file or folder to name in messages."""
        return self.label_source or self.images.location

    def distinct_labels(self) -> set[str]:
        """Return the labels that at least one image has."""
        return {label for image_labels in set(self.labels or ()) for label in image_labels}

    def labels_are_indices(self) -> bool:
        """Return whether the labels are class indices. Numbers in a label file are, and numbered folders are not."""
        if self.label_source is None or self.classes:
            return False
        return all(label.isdecimal() for label in self.distinct_labels())

    def rename_labels(self, new_names: dict[str, str]) -> None:
        """Replace, in place, each label that is a key of `new_names`."""
        self.labels = [
            tuple(new_names.get(label, label) for label in image_labels) for image_labels in self.labels or ()
        ]

    def take(self, indices: np.ndarray, name: str) -> Self:
        """Return some of the images as a split called `name`, which is unlabelled if none of them has a label."""
        labels = [self.labels[index] for index in indices] if self.labels else []
        return replace(
            self,
            name=name,
            images=self.images.take(indices),
            labels=labels if any(labels) else None,
            membership={kind: [cells[index] for index in indices] for kind, cells in self.membership.items()},
        )


class Listings(NamedTuple):
    """What a reader returns: the split to train on, the split to evaluate on, and notes on the dataset as a whole."""

    train: Listing | None
    val: Listing | None = None
    notes: Sequence[str] = ()

    def label_sources(self) -> list[str]:
        """Return the label files or datasets that gave a split its labels."""
        labelled = [listing for listing in (self.train, self.val) if listing and listing.labels]
        return [str(listing.label_source) for listing in labelled if listing.label_source]


def assemble(listings: Listings, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    """Apply any split or fold column, number the classes, and return the splits."""
    train = listings.train
    val = listings.val
    notes = list(listings.notes)
    for listing in (train, val):
        if listing:
            notes += listing.notes

    if train and "split" in train.membership:
        train, val, split_notes = _apply_split_column(train, val, prefer_test)
        notes += split_notes
    if train:
        train, val = _apply_fold_column(train, val, config, prefer_test)
    if train and val:
        notes += _shared_group_notes(train, val)

    # The training split defines the classes, unless only the validation split has labels.
    labelled = [listing for listing in (train, val) if listing and listing.labels]
    multi_label = any(listing.multi_label for listing in labelled)
    indexed = False
    classes: list[str] = []
    if labelled:
        indexed = labelled[0].labels_are_indices()
        classes = _list_classes(labelled[0], config, indexed=indexed, multi_label=multi_label)
    if train and train.labels and val and val.labels:
        notes += _match_val_labels(val, classes, train.aliases)

    return DatasetSplits(
        train=_to_split(train, classes, multi_label) if train else None,
        val=_to_split(val, classes, multi_label) if val else None,
        classes=tuple(classes),
        indexed=indexed,
        notes=tuple(dict.fromkeys(notes)),
    )


def _apply_split_column(listing: Listing, val: Listing | None, prefer_test: bool) -> Listings:
    """Divide a listing as its split column says.

    `val` is an evaluation split from another folder or file. Rows of the column replace it, unless it is labelled and
    its role is at least as preferred as theirs.
    """
    cells = listing.membership["split"]
    roles = _roles_of_cells(cells, listing.origin)
    if set(roles.values()) == {"train"}:
        return Listings(listing, val)

    def take_role(role: str) -> Listing | None:
        indices = np.flatnonzero([roles[cell] == role for cell in cells])
        if len(indices) == 0:
            return None
        return listing.take(indices, name=cells[indices[0]] or role)

    used_roles = {"train"}
    for role in evaluation_roles(prefer_test):
        if val and val.labels and split_role(val.name) == role:
            break
        if role in roles.values():
            val = take_role(role)
            used_roles.add(role)
            break

    unused = [repr(cell) for cell in roles if roles[cell] not in used_roles]
    notes = [f"Not used, in {listing.origin}: the rows of {first_few(unused)}."] if unused else []
    return Listings(take_role("train"), val, notes)


def _roles_of_cells(cells: list[str], origin: Path | str) -> dict[str, str | None]:
    """Map each value of a split column to its role. If none says "train", the one unknown value stands for it."""
    roles = {cell: split_role(cell) for cell in sorted(set(cells))}
    unknown = [cell for cell, role in roles.items() if role is None]
    if unknown and "train" not in roles.values():
        if len(unknown) > 1:
            raise SplitError(
                f"In {origin}, any of {first_few([repr(cell) for cell in unknown])} could be the training split. "
                "Write train in its rows, or add --data.split_column false."
            )
        roles[unknown[0]] = "train"
    return roles


def _apply_fold_column(
    train: Listing, val: Listing | None, config: DataConfig, prefer_test: bool
) -> tuple[Listing, Listing | None]:
    """Hold out the fold that `data.val_fold` names. That setting is required only if there is no labelled `val`."""
    cells = train.membership.get("fold", [])
    # Rows that are in no fold, such as the test images', are blank or -1.
    has_fold = np.array([bool(cell) and not cell.startswith("-") for cell in cells], bool)
    folds = sorted({cell for cell, is_fold in zip(cells, has_fold, strict=True) if is_fold})
    has_labelled_val = bool(val and val.labels)
    if config.val_fold is None and (has_labelled_val or len(folds) < 2):
        return train, val
    if not folds:
        raise SplitError(f"data.val_fold is {config.val_fold}, but {train.origin} has no column called fold.")
    if str(config.val_fold) not in folds:
        raise SplitError(
            f"{train.origin} has the folds {first_few(folds, 10)}. Say which is for validation, such as "
            f"--data.val_fold {folds[0]}. To ignore them, add --data.split_column false."
        )

    in_val_fold = np.array(cells) == str(config.val_fold)
    other_folds = train.take(np.flatnonzero(has_fold & ~in_val_fold), name="train")
    if prefer_test and has_labelled_val:
        return other_folds, val
    return other_folds, train.take(np.flatnonzero(in_val_fold), name=f"fold {config.val_fold}")


def _shared_group_notes(train: Listing, val: Listing) -> list[str]:
    """Return a note if a patient or other group has images in both splits."""
    train_groups = set(train.membership.get("group", ())) - {""}
    shared = [group for group in val.membership.get("group", ()) if group in train_groups]
    if not shared:
        return []
    return [
        f"The data's own split puts {len(shared):,} images of '{val.name}' in a group, such as {shared[0]}, "
        "that is in training too. They are left out of the score of a model that trains here."
    ]


def _list_classes(listing: Listing, config: DataConfig, *, indexed: bool, multi_label: bool) -> list[str]:
    """Return the classes in the order that the format states, or else sorted: by value if they are indices."""
    if listing.classes:
        return list(listing.classes)
    classes = sorted(listing.distinct_labels(), key=int if indexed else None)
    if listing.label_source and not config.labels_as_written:
        require_unambiguous_classes(classes, listing.label_source, multi_label)
    return classes


def _match_val_labels(val: Listing, classes: list[str], aliases: dict[str, str]) -> list[str]:
    """Rename the validation labels, in place, to the training classes. Return a note if they were read as indices."""
    notes = []
    if val.label_source and val.distinct_labels() <= set(aliases):
        val.rename_labels(aliases)

    if val.labels_are_indices() and all(name.isdecimal() for name in classes):
        # A spreadsheet drops leading zeros, so 7 may stand for the class 007.
        class_by_value = {int(name): name for name in classes}
        unmatched = val.distinct_labels() - set(classes)
        val.rename_labels({label: class_by_value.get(int(label), label) for label in unmatched})

    if val.labels_are_indices() and not any(name.isdecimal() for name in classes):
        max_label = max((int(label) for label in val.distinct_labels()), default=0)
        if max_label >= len(classes):
            raise UserError(
                f"{val.label_source} has label {max_label}, but the {len(classes)} training classes are numbered "
                f"from 0 to {len(classes) - 1}. Number them from 0 in sorted order, or write the classes' names."
            )
        notes.append(f"The numbers in {val.label_source} are read as indices into the sorted class names, from 0.")
        val.rename_labels({label: classes[int(label)] for label in val.distinct_labels()})

    unknown = sorted(val.distinct_labels() - set(classes))
    if unknown:
        raise UserError(
            f"{val.origin} has classes that the training split lacks: {first_few(unknown)}. "
            "Correct the names, or add training images for them."
        )
    return notes


def _to_split(listing: Listing, classes: list[str], multi_label: bool) -> Split:
    labels = _encode_labels(listing, classes, multi_label)
    groups = _hash_groups(listing.membership["group"]) if "group" in listing.membership else None
    return Split(listing.name, listing.images, labels, groups)


def _encode_labels(listing: Listing, classes: list[str], multi_label: bool) -> np.ndarray:
    """Return the labels as `[N]` class indices, or as `[N, classes]` booleans if `multi_label`."""
    num_images = len(listing.images)
    if not listing.labels:
        return np.full(num_images, NO_LABEL, np.int64)

    class_to_index = {name: index for index, name in enumerate(classes)}
    if multi_label:
        multi_hot = np.zeros((num_images, len(classes)), bool)
        for image, names in enumerate(listing.labels):
            multi_hot[image, [class_to_index[name] for name in names]] = True
        return multi_hot

    invalid = [image for image, names in enumerate(listing.labels) if len(names) != 1]
    if invalid:
        raise LabelError(
            f"{len(invalid):,} images, such as {listing.images.name(invalid[0])}, have no label or several. "
            "Give each one, or set --data.multi_label true."
        )
    return np.array([class_to_index[name] for (name,) in listing.labels], np.int64)


def _hash_groups(groups: list[str]) -> np.ndarray:
    """Return a 64-bit hash of each image's group, ignoring case. A blank is no group."""
    hashes = {}
    for group in set(groups):
        digest = sha256(os.fsencode(group.casefold())).digest()
        hashes[group] = int.from_bytes(digest[:8], "little")
    return np.array([hashes[group] if group else NO_HASH for group in groups], HASH_DTYPE)
