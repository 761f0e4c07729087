"""Read a dataset of image files: find its split folders, list their images, and choose each split's labels."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.decode import IMAGE_EXTENSIONS
from vitpe.data.readers.assemble import Listing, Listings
from vitpe.data.readers.image_folder import GENERIC_FOLDER_NAMES, ImageFolder
from vitpe.data.readers.label_files import (
    LabelFile,
    find_label_files,
    has_standard_name,
    is_split_list,
    read_label_file,
)
from vitpe.data.readers.split_detection import (
    EVALUATION_WORDS,
    TRAIN_WORDS,
    choose_train_and_val,
    split_role,
    split_word,
    unused_split_notes,
)
from vitpe.errors import UserError, first_few

# What operating systems and tools leave among a user's folders.
_IGNORED_NAMES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_KAGGLE_IMAGENET_PATHS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
_LABEL_FOLDER_NAMES = ("annotations", "labels", "meta", "metadata", "splits", "csv")
_MAX_SEARCH_DEPTH = 8
# Beside more other folders than this, names such as train_station and test_tube are classes.
_MAX_NON_SPLIT_FOLDERS = 2


def read_folder(root: Path, config: DataConfig, prefer_test: bool = False) -> Listings:
    """List the splits under `root`. If no folder or label file states a split, every image is in `train`."""
    base = _find_base_folder(root)
    names = _find_split_folders(base, root, prefer_test)
    if names.train is None and names.val is None:
        return _list_unsplit_folder(_open_folder(base, root, config), prefer_test)

    folders = {
        name: _open_folder(_skip_repeated_folders(base / name), root, config)
        for name in (names.train, names.val)
        if name
    }
    train = _list_split_folder(names.train, folders, train=None) if names.train else None
    val = _list_split_folder(names.val, folders, train=train) if names.val else None
    return Listings(train, val, unused_split_notes(names.unused, base))


def read_listed_images(path: Path, config: DataConfig) -> Listings:
    """List the images that the label file at `path` names.

    They may be anywhere below its folder or, if that has a name such as annotations, below the folder above.
    """
    root = path.parent
    if root.name.lower() in _LABEL_FOLDER_NAMES and not list_images(root):
        root = root.parent

    # train/1.png and test/1.png often both exist, so the folders of other splits are left out at first.
    role = split_role(path.stem)
    other_splits = [name for name in _list_folder(root).subfolders if role and split_role(name) not in (None, role)]
    attempts = [other_splits, []] if other_splits else [[]]
    for exclude in attempts:
        folder = ImageFolder(root, list_images(root, exclude), root, config)
        label_file = read_label_file(path, folder.finder, config)
        if label_file.images:
            return Listings(folder.list_from_label_file(path.stem, label_file.images, label_file))
    raise UserError(f"{path} names no image under {root}. Put it beside the images, or above them.")


def _open_folder(path: Path, root: Path, config: DataConfig) -> ImageFolder:
    images = list_images(path)
    if not images:
        raise UserError(f"There are no images in {path}. It needs one folder of images per class, or the images.")
    return ImageFolder(path, images, root, config)


def _list_split_folder(name: str, folders: dict[str, ImageFolder], train: Listing | None) -> Listing:
    """List the images of one split folder, with labels from a label file or else from its class folders.

    Args:
        name: The split to list.
        folders: The folders of the training and evaluation splits, by name.
        train: The training split, when another split is being listed.
    """
    folder = folders[name]
    role = split_role(name)
    siblings = [other for other in folders.values() if other is not folder]
    train_columns = train.label_columns if train else None
    with_labels = []
    without_labels = []
    for path in folder.candidate_label_files():
        is_inside = path.is_relative_to(folder.path)
        file_role = split_role(path.stem)
        if not is_inside and file_role not in (None, role):
            continue
        # A file that may cover every split has to tell train/1.png from test/1.png.
        is_shared = bool(siblings) and not is_inside and file_role is None
        label_file = folder.read_candidate(path, train_columns, siblings=siblings if is_shared else ())
        if label_file is None:
            continue
        # The siblings' images are numbered after this folder's.
        if not any(image < len(folder.images) for image in label_file.labels):
            without_labels.append(label_file)
            continue
        # A file that gives classes to test images probably holds predictions, unless something marks it as labels.
        is_trusted = not is_shared or has_standard_name(path, folder.path) or str(path) == folder.config.label_file
        if role == "test" and train and not is_trusted and path != train.label_source:
            folder.notes.append(
                f"{path} is not taken for the labels of '{name}'. If it holds them, call it {name}{path.suffix}."
            )
        else:
            with_labels.append(label_file)

    if not with_labels:
        return folder.list_from_class_folders(name, without_labels)
    label_file = folder.choose_label_file(with_labels)
    return folder.list_from_label_file(name, range(len(folder.images)), label_file, [*with_labels, *without_labels])


def _list_unsplit_folder(folder: ImageFolder, prefer_test: bool) -> Listings:
    """List a folder that has no split folders. Files such as train.csv and val.csv may still divide its images."""
    label_files, files_by_role = _read_label_files_by_role(folder)
    membership_files = [*_combine_split_lists(folder, label_files), *label_files]
    if not files_by_role:
        return Listings(folder.list_from_class_folders(folder.path.name, membership_files))

    file_by_role = {role: folder.choose_label_file(files) for role, files in files_by_role.items()}
    train_role, val_role = choose_train_and_val(file_by_role, prefer_test)
    main_role = train_role or val_role
    assert main_role is not None
    main_file = file_by_role[main_role]

    # An image that only other files name belongs to another split. Every other image needs a label in this one.
    named_elsewhere = {image for other in label_files if other is not main_file for image in other.images}
    main_images = set(range(len(folder.images))) - (named_elsewhere - main_file.images)
    if train_role and val_role:
        val_file = file_by_role[val_role]
        val = folder.list_from_label_file(val_file.path.stem, val_file.images, val_file, label_files)
        train = folder.list_from_label_file(main_file.path.stem, main_images, main_file, label_files)
        return Listings(train, val)
    return Listings(folder.list_from_label_file(folder.path.name, main_images, main_file, membership_files))


def _read_label_files_by_role(folder: ImageFolder) -> tuple[list[LabelFile], dict[str, list[LabelFile]]]:
    """Return every label file about an unsplit folder, and those that hold labels by the role in their names.

    A file whose name has no split in it counts as "train".
    """
    label_files = []
    files_by_role: dict[str, list[LabelFile]] = {}
    folder_role = split_role(folder.path.name)
    # Where a label file gives labels, a single folder of images is not a class.
    has_classes = len(set(folder.class_folders or ())) > 1
    for path in folder.candidate_label_files():
        role = split_role(path.stem)
        if not path.is_relative_to(folder.root) and role and folder_role not in (None, role):
            continue
        train_columns = None
        if role in ("val", "test") and "train" in files_by_role:
            train_columns = files_by_role["train"][0].label_columns
        label_file = folder.read_candidate(path, train_columns, use_class_folders=has_classes)
        if label_file is None:
            continue
        label_files.append(label_file)
        if label_file.labels:
            files_by_role.setdefault(role or "train", []).append(label_file)
    return label_files, files_by_role


def _combine_split_lists(folder: ImageFolder, label_files: list[LabelFile]) -> list[LabelFile]:
    """Combine lists of images, such as train.txt and test.txt, into one label file with a split column.

    Returns:
        That file alone, or nothing if the lists state no split.
    """
    split_lists = [
        file
        for file in label_files
        if file.images and not file.labels and is_split_list(file.path) and file.path.is_relative_to(folder.root)
    ]
    train_lists = [file for file in split_lists if split_role(file.path.stem) == "train"]
    other_lists = [file for file in split_lists if split_role(file.path.stem) != "train"]
    if not (folder.config.split_column and other_lists):
        return []

    splits = dict.fromkeys(range(len(folder.images)), "unlisted" if train_lists else "train")
    # The training lists go first, so that an image that two lists name is not trained on.
    for file in train_lists + other_lists:
        splits |= dict.fromkeys(file.images, str(split_role(file.path.stem)))
    folder.notes.append(f"The split is that of {first_few([str(file.path) for file in split_lists])}.")
    return [LabelFile(split_lists[0].path, membership={"split": splits})]


# Finding the split folders


class _SplitFolders(NamedTuple):
    """The names of the subfolders to train on, to evaluate on, and to leave unused."""

    train: str | None
    val: str | None
    unused: list[str]


def _find_base_folder(root: Path) -> Path:
    """Return the folder that holds the splits or classes. An archive may have wrapped it in one folder or several."""
    kaggle_folders = [root / path for path in _KAGGLE_IMAGENET_PATHS if (root / path).is_dir()]
    base = kaggle_folders[0] if kaggle_folders else root
    while True:
        inner = _only_subfolder(base)
        if inner is None or split_word(inner.name) or _is_class_folder(inner):
            return base
        base = inner


def _find_split_folders(base: Path, root: Path, prefer_test: bool) -> _SplitFolders:
    """Decide which subfolders of `base` are splits. If none is, all of `base` is one split."""
    subfolders = _list_folder(base).subfolders
    train_names, val_names = _match_split_names(subfolders)
    split_names = train_names + val_names
    other_names = [name for name in subfolders if name not in split_names]

    # Among class folders, "test" or "train" may be a class like any other.
    may_be_class = bool(other_names) and not (train_names and val_names)
    if may_be_class and not any(_has_classes(base / name, root) for name in split_names):
        return _SplitFolders(train=None, val=None, unused=[])

    if prefer_test:
        val_names.sort(key=lambda name: split_role(name) != "test")
    return _SplitFolders(
        train=train_names[0] if train_names else None,
        val=val_names[0] if val_names else None,
        unused=other_names + train_names[1:] + val_names[1:],
    )


def _match_split_names(names: list[str]) -> tuple[list[str], list[str]]:
    """Return the folder names that mean training and those that mean evaluation, each in order of preference."""
    exact_train = [name for word in TRAIN_WORDS for name in names if name.lower() == word]
    exact_val = [name for word in EVALUATION_WORDS for name in names if name.lower() == word]
    loose_train = [name for word in TRAIN_WORDS for name in names if split_word(name) == word]
    loose_val = [name for word in EVALUATION_WORDS for name in names if split_word(name) == word]

    # A name that only contains the word counts if it is alone, or in a pair such as seg_train and seg_test.
    num_others = len(names) - len(loose_train) - len(loose_val)
    if len(names) == 1 or (loose_train and loose_val and num_others <= _MAX_NON_SPLIT_FOLDERS):
        return exact_train or loose_train, exact_val or loose_val
    return exact_train, exact_val


def _has_classes(folder: Path, root: Path) -> bool:
    """Return whether a folder has class folders or a label file for itself, as a split does and a class does not."""
    if _list_folder(folder).subfolders:
        return True
    # A labels.csv beside the folder may as well be about all of its siblings.
    return any(
        has_standard_name(path, folder) and (split_word(path.stem) or path.parent != folder.parent)
        for path in find_label_files(folder, root)
    )


def _is_class_folder(folder: Path) -> bool:
    """Return whether a folder may be a class: it holds images or, as in Tiny ImageNet, just one folder of them."""
    subfolders, images = _list_folder(folder)
    if images or not subfolders:
        return True
    if len(subfolders) > 1 or subfolders[0] not in GENERIC_FOLDER_NAMES:
        return False
    return bool(_list_folder(folder / subfolders[0]).images) and not find_label_files(folder, root=folder)


def _skip_repeated_folders(folder: Path) -> Path:
    """Return the innermost of a split's repeated folders. Kaggle's archives give seg_train/seg_train/cat."""
    while True:
        inner = _only_subfolder(folder)
        if inner is None or split_word(inner.name) != split_word(folder.name):
            return folder
        folder = inner


def _only_subfolder(folder: Path) -> Path | None:
    """Return a folder's only subfolder, if that is not a link and has no images beside it."""
    subfolders, images = _list_folder(folder)
    if len(subfolders) != 1 or images:
        return None
    inner = folder / subfolders[0]
    return None if inner.is_symlink() else inner


# Listing images


class _FolderContents(NamedTuple):
    """The sorted names of a folder's subfolders and images."""

    subfolders: list[str]
    images: list[str]


def list_images(folder: Path, exclude: Collection[str] = (), ancestors: tuple[Path, ...] = ()) -> list[str]:
    """Return the path of every image below a folder, relative to it. Links are followed, except those that loop.

    Args:
        folder: The folder to search.
        exclude: The names of direct subfolders to leave out.
        ancestors: The resolved folders that the recursion has passed through, by which it detects a loop.
    """
    resolved = folder.resolve()
    if resolved in ancestors:
        return []
    subfolders, images = _list_folder(folder)
    for name in subfolders:
        if name not in exclude:
            images += [f"{name}/{path}" for path in list_images(folder / name, ancestors=(*ancestors, resolved))]
    return images


def contains_images(folder: Path, depth: int = 0) -> bool:
    """Return whether there are images below a folder. The search ends at the first folder that has some."""
    subfolders, images = _list_folder(folder)
    # A single picture at the top, beside a README, does not count.
    min_images = 2 if depth == 0 else 1
    if len(images) >= min_images:
        return True
    return depth < _MAX_SEARCH_DEPTH and any(contains_images(folder / name, depth + 1) for name in subfolders)


def _list_folder(folder: Path) -> _FolderContents:
    """List one folder, without hidden entries and `_IGNORED_NAMES`."""
    subfolders = []
    images = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
                    continue
                if entry.is_dir():
                    subfolders.append(entry.name)
                elif entry.name.lower().endswith(IMAGE_EXTENSIONS):
                    images.append(entry.name)
                elif entry.is_symlink() and not Path(entry.path).exists():
                    raise UserError(f"{entry.path} is a link to something that is not there. Mend or remove it.")
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    return _FolderContents(sorted(subfolders), sorted(images))
