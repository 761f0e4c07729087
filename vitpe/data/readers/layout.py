"""Which of a folder's subfolders are splits."""

from pathlib import Path
from typing import NamedTuple

from vitpe.data.readers.listing import list_folder
from vitpe.data.readers.split_names import SCORED_WORDS, TEST_WORDS, TRAIN_WORDS, split_word
from vitpe.data.readers.table_search import is_usual, tables_near

GENERIC_NAMES = {"images", "imgs", "img", "data"}
_KAGGLE_PATHS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")


class Layout(NamedTuple):
    """`train` and `val` are each a name and a folder under `base`. With neither, all of `base` is one split."""

    base: Path
    train: tuple[str, Path] | None
    val: tuple[str, Path] | None
    unused: list[str]


def find_split_folders(root: Path, prefer_test: bool) -> Layout:
    base = next((root / path for path in _KAGGLE_PATHS if (root / path).is_dir()), root)
    # An archive unpacks into a folder of its own, or several.
    while (inner := _only_folder(base)) and not split_word(inner.name) and _holds_folders_alone(inner):
        base = inner
    folders = list_folder(base)[0]
    train_names, val_names = _split_names(folders)
    unused = [name for name in folders if name not in train_names + val_names]
    # Among class folders, "test" or "train" may be a class like any other.
    if not (train_names and val_names) and unused and not _hold_classes(base, train_names + val_names, root):
        return Layout(base, None, None, [])
    if prefer_test:
        val_names.sort(key=lambda name: split_word(name) not in TEST_WORDS)
    train, val = (
        (names[0], _inside_its_double(base / names[0])) if names else None for names in (train_names, val_names)
    )
    return Layout(base, train, val, unused + train_names[1:] + val_names[1:])


def _only_folder(folder: Path) -> Path | None:
    folders, images = list_folder(folder)
    return folder / folders[0] if len(folders) == 1 and not images and not (folder / folders[0]).is_symlink() else None


def _holds_folders_alone(inner: Path) -> bool:
    """A class folder holds images, or, in Tiny ImageNet, one folder of them."""
    folders, images = list_folder(inner)
    if images or not folders:
        return False
    one_of_images = len(folders) == 1 and folders[0] in GENERIC_NAMES and list_folder(inner / folders[0])[1]
    return not one_of_images or bool(tables_near(inner, inner, False))


def _inside_its_double(folder: Path) -> Path:
    """Kaggle's archives give seg_train/seg_train/cat."""
    while (inner := _only_folder(folder)) and (
        inner.name == folder.name or split_word(inner.name) == split_word(folder.name)
    ):
        folder = inner
    return folder


def _split_names(folders: list[str]) -> tuple[list[str], list[str]]:
    """The folders for training and for scoring, each in order of preference."""

    def named(words: tuple[str, ...], loosely: bool) -> list[str]:
        return [name for word in words for name in folders if word == (split_word(name) if loosely else name.lower())]

    train, val = named(TRAIN_WORDS, True), named(SCORED_WORDS, True)
    # seg_train beside seg_test is a split. train_station beside test_tube, among many others, is a class.
    if (train and val and len(folders) - len(train) - len(val) <= 2) or len(folders) == 1:
        return named(TRAIN_WORDS, False) or train, named(SCORED_WORDS, False) or val
    return named(TRAIN_WORDS, False), named(SCORED_WORDS, False)


def _hold_classes(base: Path, names: list[str], root: Path) -> bool:
    return any(
        list_folder(base / name)[0]
        or any(
            is_usual(table, base / name) and (split_word(table.stem) or table.parent != base)
            for table in tables_near(base / name, root, False)
        )
        for name in names
    )
