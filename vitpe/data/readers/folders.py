"""A folder of images, in whichever usual layout it has."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from vitpe.data.readers.label_files import read_labels
from vitpe.data.readers.listing import list_folder, list_images
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, first_few

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation", "dev", "eval", "test", "testing")
_KAGGLE_PATHS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
_LABEL_FILES = ("{}", "{}_labels", "{}_annotations", "loc_{}_solution")


@dataclass
class _Listing:
    """One split's files, with a label for each or for none."""

    folder: Path
    paths: list[str]
    labels: list[str] | None = None
    label_file: Path | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def indexed(self) -> bool:
        return self.label_file is not None and all(label.isdecimal() for label in self.labels or ())


def read_folder(root: Path, prefer_test: bool = False) -> DatasetSplits:
    """With no split folders, every image is in `train`."""
    base = next((root / path for path in _KAGGLE_PATHS if (root / path).is_dir()), root)
    folders = list_folder(base)[0]
    train_names, val_names = _split_folders(folders)
    unused = [name for name in folders if name not in train_names + val_names]
    # Among class folders, "test" or "train" may be a class like any other.
    if not (train_names and val_names) and unused and not _holds_classes(base, train_names + val_names, root):
        train_names, val_names = [], []
    if not train_names and not val_names:
        return _splits(_list_split(base, root, whole=True), None, [])

    if prefer_test:
        val_names.sort(key=lambda name: _split_word(name) not in ("test", "testing"))
    train = _list_split(base / train_names[0], root) if train_names else None
    val = _list_split(base / val_names[0], root) if val_names else None
    unused += train_names[1:] + val_names[1:]
    return _splits(train, val, [f"Not used, in {base}: {first_few(unused)}."] if unused else [])


def _split_folders(folders: list[str]) -> tuple[list[str], list[str]]:
    """The folders for training and for scoring, each in order of preference."""

    def named(words: tuple[str, ...], loosely: bool) -> list[str]:
        return [name for word in words for name in folders if word == (_split_word(name) if loosely else name.lower())]

    train, val = named(_TRAIN_NAMES, True), named(_VAL_NAMES, True)
    # seg_train beside seg_test is a split. train_station beside test_tube, among many others, is a class.
    if train and val and len(folders) - len(train) - len(val) <= 2:
        return named(_TRAIN_NAMES, False) or train, named(_VAL_NAMES, False) or val
    return named(_TRAIN_NAMES, False), named(_VAL_NAMES, False)


def _split_word(name: str) -> str | None:
    words = (re.sub(r"(set|data)$", "", word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    return next((word for word in words if word in _TRAIN_NAMES + _VAL_NAMES), None)


def _holds_classes(base: Path, names: list[str], root: Path) -> bool:
    return any(list_folder(base / name)[0] or _find_label_file(base / name, root) for name in names)


def _list_split(folder: Path, root: Path, whole: bool = False) -> _Listing:
    paths = list_images(folder)
    if not paths:
        raise UserError(f"There are no images in {folder}. It needs one folder of images per class, or the images.")
    nested = [path for path in paths if "/" in path]
    # One folder of everything, such as Tiny ImageNet's val/images, is not a class.
    tops = {path.partition("/")[0] for path in nested}
    if not nested or (len(tops) == 1 and tops <= {"images", "imgs", "img", "data"}):
        label_file = _find_label_file(folder, root, whole)
        if label_file is None:
            return _Listing(folder, paths)
        return _Listing(folder, paths, [_name(label) for label in read_labels(label_file, paths)], label_file)
    listing = _Listing(folder, nested, [_name(path.partition("/")[0]) for path in nested])
    if loose := [path for path in paths if "/" not in path]:
        if len(loose) > len(nested):
            return _Listing(folder, paths)
        listing.notes.append(f"Left out, being in no class folder of {folder}: {first_few(loose)}.")
    return listing


def _name(label: str) -> str:
    # macOS and Linux spell an accented letter with different code points.
    return label if label.isascii() else unicodedata.normalize("NFC", label)


def _find_label_file(folder: Path, root: Path, whole: bool = False) -> Path | None:
    names = {folder.name.lower(), _split_word(folder.name) or folder.name.lower()}
    stems = [pattern.format(name) for pattern in _LABEL_FILES for name in names]
    places = {folder: [*stems, "labels"], folder.parent: stems} | ({} if whole else {root: stems})
    for place, wanted in places.items():
        candidates = [path for suffix in ("txt", "csv", "tsv") for path in place.glob(f"*.{suffix}")]
        found = sorted(path for path in candidates if path.stem.lower() in wanted)
        if len(found) > 1:
            raise UserError(f"Both {found[0]} and {found[1]} could hold the labels of {folder}. Move one away.")
        if found:
            return found[0]
    return None


def _splits(train: _Listing | None, val: _Listing | None, notes: list[str]) -> DatasetSplits:
    labelled = [listing for listing in (train, val) if listing and listing.labels]
    indexed = bool(labelled) and labelled[0].indexed
    for listing in labelled if indexed else ():
        listing.labels = [str(int(label)) if label.isdecimal() else label for label in listing.labels or ()]
    classes = sorted(set(labelled[0].labels or ()), key=int if indexed else None) if labelled else []
    index = {name: place for place, name in enumerate(classes)}
    if len(labelled) == 2 and val and val.labels:
        if val.indexed and not any(name.isdecimal() for name in classes):
            val.labels = _names_for_indices(val, classes)
        if strangers := sorted(set(val.labels) - set(index)):
            raise UserError(
                f"{val.folder} has classes that the training split lacks: {first_few(strangers)}. "
                "Correct the names, or add training images for them."
            )

    def split(listing: _Listing | None) -> Split | None:
        if listing is None:
            return None
        notes.extend(listing.notes)
        labels = [index[label] for label in listing.labels] if listing.labels else None
        return Split.of_files(listing.folder.name, str(listing.folder), listing.paths, labels)

    splits = split(train), split(val)
    return DatasetSplits(*splits, tuple(classes), indexed, tuple(notes))


def _names_for_indices(val: _Listing, classes: list[str]) -> list[str]:
    """Read a label file's numbers as places in the sorted training classes, counted from 0."""
    numbers = [int(label) for label in val.labels or ()]
    if max(numbers) >= len(classes):
        raise UserError(
            f"{val.label_file} has label {max(numbers)}, but the {len(classes)} training classes are numbered from 0 "
            f"to {len(classes) - 1}. Number them from 0 in sorted order, or write the classes' names."
        )
    val.notes.append(f"The numbers in {val.label_file} are read as places in the sorted class names, from 0.")
    return [classes[number] for number in numbers]
