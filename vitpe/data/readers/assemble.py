"""From what any reader has listed to numbered classes and splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vitpe.data.images.source import ImageSource
from vitpe.data.readers.label_cells import class_warnings
from vitpe.data.readers.label_columns import Labels
from vitpe.data.split import UNLABELLED, DatasetSplits, Split
from vitpe.errors import UserError, first_few


@dataclass
class Listing:
    """One split, with labels for each image or for none.

    Attributes:
        table: Where the labels are from, unless that is the folders' names. Numbers in a table are indices.
        several: An image may have any number of labels.
        classes: Their order, where the format states one.
        aliases: What a table calls each class, where the classes are named after their folders.
        choice: How the labels were chosen from a table's columns.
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

    def present(self) -> set[str]:
        return {label for own in set(self.labels or ()) for label in own}

    def holds_indices(self) -> bool:
        return self.table is not None and not self.classes and all(map(str.isdecimal, self.present()))

    def part(self, name: str, rows: np.ndarray) -> "Listing":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, name=name, images=self.images.take(rows), labels=labels)

    def rename(self, names: dict[str, str]) -> None:
        self.labels = [tuple(names.get(label, label) for label in own) for own in self.labels or ()]


def assemble(train: Listing | None, val: Listing | None, notes: Sequence[str] = ()) -> DatasetSplits:
    labelled = [listing for listing in (train, val) if listing and listing.labels]
    indexed = bool(labelled) and labelled[0].holds_indices()
    for listing in labelled if indexed else ():
        listing.rename({label: str(int(label)) for label in listing.present() if label.isdecimal()})
    classes = (
        list(labelled[0].classes or sorted(labelled[0].present(), key=int if indexed else None)) if labelled else []
    )
    if len(labelled) == 2:
        if labelled[1].table and labelled[1].present() <= set(labelled[0].aliases):
            labelled[1].rename(labelled[0].aliases)
        _match_training(labelled[1], classes)
    several, index = any(listing.several for listing in labelled), {name: place for place, name in enumerate(classes)}

    def split(listing: Listing | None) -> Split | None:
        if listing is None:
            return None
        labels = np.full(len(listing.images), UNLABELLED)
        if listing.labels and several:
            labels = np.zeros((len(labels), len(classes)), bool)
            for row, own in zip(labels, listing.labels, strict=True):
                row[[index[label] for label in own]] = True
        elif listing.labels:
            labels = np.array([index[label] for (label,) in listing.labels])
        return Split(listing.name, listing.images, labels.astype(bool if labels.ndim == 2 else np.int64))

    said = [*notes, *(line for listing in (train, val) if listing for line in listing.notes)]
    if labelled and labelled[0].table and not (several or labelled[0].classes):
        said += class_warnings(classes)
    return DatasetSplits(split(train), split(val), tuple(classes), indexed, tuple(dict.fromkeys(said)))


def _match_training(val: Listing, classes: list[str]) -> None:
    if val.holds_indices() and not any(map(str.isdecimal, classes)):
        if (largest := max(map(int, val.present()), default=0)) >= len(classes):
            raise UserError(
                f"{val.table} has label {largest}, but the {len(classes)} training classes are numbered from 0 "
                f"to {len(classes) - 1}. Number them from 0 in sorted order, or write the classes' names."
            )
        val.notes.append(f"The numbers in {val.table} are read as places in the sorted class names, from 0.")
        val.rename({label: classes[int(label)] for label in val.present()})
    if strangers := sorted(val.present() - set(classes)):
        raise UserError(
            f"{val.table or val.images.location} has classes that the training split lacks: {first_few(strangers)}. "
            "Correct the names, or add training images for them."
        )
