"""Decide whether the labels of one folder's images come from its class folders or from a label file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.assemble import Listing
from vitpe.data.readers.label_columns import LabelColumns, same_grouping
from vitpe.data.readers.label_files import (
    LabelFile,
    find_label_files,
    find_unsupported_label_files,
    has_standard_name,
    is_predictions_file,
    is_split_list,
    mentions_images,
    read_label_file,
)
from vitpe.data.readers.parsing import ImageFinder, LabelError, normalize_unicode
from vitpe.data.readers.split_detection import SplitError, split_role
from vitpe.data.storage import ImageFiles
from vitpe.errors import first_few

GENERIC_FOLDER_NAMES = {"images", "imgs", "img", "data"}


@dataclass
class ImageFolder:
    """The images under one folder, which is a split or a whole dataset.

    A reader passes each of `candidate_label_files` to `read_candidate`. If any holds labels, it then calls
    `choose_label_file` and `list_from_label_file`, and otherwise `list_from_class_folders`.

    Attributes:
        path: The folder.
        images: The images' paths, relative to `path`. Label files refer to an image by its index here.
        root: The folder that the user named, which is `path` or above it.
        config: The `data` settings.
        notes: What the user should know about the files that were read.
        aliases: The class folder for each label of a label file that groups the images as the folders do.
    """

    path: Path
    images: list[str]
    root: Path
    config: DataConfig
    notes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)

    @cached_property
    def class_folders(self) -> list[str] | None:
        """Each image's class folder, or "" for an image that is in none. None if the subfolders are not classes."""
        top_folders = [image.partition("/")[0] if "/" in image else "" for image in self.images]
        names = set(top_folders) - {""}
        # One folder of everything, such as Tiny ImageNet's val/images, is not a class.
        is_one_generic_folder = len(names) == 1 and names <= GENERIC_FOLDER_NAMES
        most_are_loose = 2 * top_folders.count("") > len(top_folders)
        if not names or is_one_generic_folder or most_are_loose:
            return None
        return top_folders

    @cached_property
    def finder(self) -> ImageFinder:
        """An index of the images, whose paths begin with the folder's name."""
        return ImageFinder([f"{self.path.name}/{image}" for image in self.images])

    def candidate_label_files(self) -> list[Path]:
        """Return the files that may label these images: `data.label_file` first, and those for evaluation last."""
        paths = find_label_files(self.path, self.root, beside_root=self.class_folders is None)
        paths.sort(key=lambda path: split_role(path.stem) in ("val", "test"))
        if self.config.label_file is None or self.config.label_file == "none":
            return paths

        # The user's file replaces those beside it that are for the same split, or for no split in particular.
        user_file = Path(self.config.label_file)
        replaced_roles = (None, split_role(user_file.stem) or "train")
        other_files = [
            path for path in paths if path.parent != user_file.parent or split_role(path.stem) not in replaced_roles
        ]
        return [user_file, *other_files]

    def read_candidate(
        self,
        path: Path,
        train_columns: LabelColumns | None,
        *,
        siblings: Sequence["ImageFolder"] = (),
        use_class_folders: bool = True,
    ) -> LabelFile | None:
        """Read a file that may label these images.

        Args:
            path: One of `candidate_label_files`.
            train_columns: The columns that gave the training split its labels, if this file is for another split.
            siblings: The folders of other splits that the file may cover too. Their images are numbered after these.
            use_class_folders: Whether class folders, if there are any, compete with the file to give the labels.

        Returns:
            None if the file is about something else. If the class folders give the labels, the file comes back without
            any, since it may still state splits and groups.
        """
        finder, class_folders = self._index_with(siblings)
        if not use_class_folders:
            class_folders = None
        if str(path) == self.config.label_file:
            return read_label_file(path, finder, self.config, train_columns=train_columns)
        if not self._is_about_images(path, finder):
            return None
        if is_predictions_file(path):
            predictions = self._read_without_labels(path, finder)
            return replace(predictions, membership={}) if predictions else None
        if self.config.label_file == "none":
            return self._read_without_labels(path, finder)
        if class_folders is None:
            return self._read_without_class_folders(path, finder, train_columns)
        return self._read_beside_class_folders(path, finder, class_folders, train_columns)

    def choose_label_file(self, label_files: list[LabelFile]) -> LabelFile:
        """Return the file to take the labels from, after checking that no other gives different ones.

        `data.label_file` comes first, then a file with a standard name, then any other.
        """
        user_files = [file for file in label_files if str(file.path) == self.config.label_file]
        standard_files = [file for file in label_files if has_standard_name(file.path, self.path)]
        chosen, *peers = user_files or standard_files or label_files
        conflicts = [file for file in peers if file.labels != chosen.labels]
        if not user_files:
            conflicts += [file for file in label_files if file.contradicts(chosen)]
        if conflicts:
            raise LabelError(
                f"Both {chosen.path} and {conflicts[0].path} could hold the labels of {self.path}. "
                "Name one with --data.label_file."
            )
        return chosen

    def list_from_label_file(
        self, name: str, images: Iterable[int], label_file: LabelFile, membership_files: Sequence[LabelFile] = ()
    ) -> Listing:
        """Return some of the images as a split, with their labels from a label file.

        Args:
            name: The split's name.
            images: The indices of the images to list.
            label_file: The file that gives the labels. If it labels none of the images, the split is unlabelled.
            membership_files: Files to take splits, folds and groups from, where `label_file` states none.
        """
        indices = sorted(images)
        listing = self._list_unlabelled(name, indices, [label_file, *membership_files])
        labels = label_file.labels
        if label_file.label_columns is None or not any(index in labels for index in indices):
            return listing

        # An image may go without a label if its row states a split: it is then a test image.
        stated_splits = label_file.membership.get("split", {})
        unlabelled = [self.images[index] for index in indices if index not in labels and index not in stated_splits]
        if unlabelled:
            message = f"{label_file.path} has no label for {first_few(unlabelled)}. Add a line for each, or move them."
            if label_file.unmatched_rows:
                message += f" It names images that are not there: {first_few(label_file.unmatched_rows)}."
            raise LabelError(message)

        return replace(
            listing,
            labels=[labels.get(index, ()) for index in indices],
            label_source=label_file.path,
            label_columns=label_file.label_columns,
            multi_label=label_file.label_columns.multi_label,
            notes=[label_file.note, *self.notes],
        )

    def list_from_class_folders(self, name: str, membership_files: Sequence[LabelFile] = ()) -> Listing:
        """Return the images as a split, labelled by their class folders, or unlabelled if there are none.

        Args:
            name: The split's name.
            membership_files: Files to take splits, folds and groups from.
        """
        if not self.config.label_file:
            self._check_unsupported_files()
        class_folders = self.class_folders
        if class_folders is None:
            return self._list_unlabelled(name, range(len(self.images)), membership_files)

        indices = [index for index, folder in enumerate(class_folders) if folder]
        labels_by_folder = {folder: (normalize_unicode(folder),) for folder in set(class_folders)}
        listing = self._list_unlabelled(name, indices, membership_files)
        listing.labels = [labels_by_folder[folder] for folder in class_folders if folder]
        listing.aliases = self.aliases
        loose_images = [image for image, folder in zip(self.images, class_folders, strict=True) if not folder]
        if loose_images:
            listing.notes.append(f"Left out, being in no class folder of {self.path}: {first_few(loose_images)}.")
        return listing

    def _index_with(self, siblings: Sequence["ImageFolder"]) -> tuple[ImageFinder, list[str] | None]:
        """Return `finder` and `class_folders`, extended by the images of `siblings`."""
        if not siblings:
            return self.finder, self.class_folders
        folders = [self, *siblings]
        finder = ImageFinder([path for folder in folders for path in folder.finder.paths])
        if self.class_folders is None:
            return finder, None
        class_folders = []
        for folder in folders:
            class_folders += folder.class_folders or [""] * len(folder.images)
        return finder, class_folders

    def _is_about_images(self, path: Path, finder: ImageFinder) -> bool:
        if has_standard_name(path, self.path) or is_split_list(path):
            return True
        # Outside the user's folder, a bare number may match an image such as 7.png by chance.
        return mentions_images(path, finder, allow_bare_names=path.is_relative_to(self.root))

    def _read_without_labels(self, path: Path, finder: ImageFinder) -> LabelFile | None:
        """Read only the images that a file names, with their splits and groups. Return None if that fails."""
        config = replace(self.config, label_file="none")
        # Blank class folders tell the reader that no column has to be kept for the labels.
        class_folders = [""] * len(finder.paths)
        try:
            return read_label_file(path, finder, config, class_folders)
        except LabelError:
            return None

    def _read_without_class_folders(
        self, path: Path, finder: ImageFinder, train_columns: LabelColumns | None
    ) -> LabelFile:
        """Read a file where nothing else gives labels. One with a standard name is expected to match some image."""
        label_file = read_label_file(path, finder, self.config, train_columns=train_columns)
        if not label_file.images and has_standard_name(path, self.path):
            message = f"{path} names none of the images in {self.path}, such as {self.images[0]}."
            if path.parent == self.path or split_role(path.stem):
                raise LabelError(f"{message} If it holds no labels for them, add --data.label_file none.")
            self.notes.append(message)
        return label_file

    def _read_beside_class_folders(
        self, path: Path, finder: ImageFinder, class_folders: list[str], train_columns: LabelColumns | None
    ) -> LabelFile | None:
        """Read a file where there are class folders too. They give the labels, unless the user asks for the file's."""
        try:
            label_file = read_label_file(path, finder, self.config, class_folders, train_columns)
        except LabelError as error:
            is_named_as_labels = has_standard_name(path, self.path) and path.stem.lower() != "metadata"
            if is_named_as_labels or self.config.label_column or self.config.file_column:
                raise
            self.notes.append(f"The labels are the folders' names, and not from {path.name}. {error}")
            return self._read_without_labels(path, finder)
        if label_file.labels and not (self.config.label_file or self.config.label_column):
            self._check_agrees_with_folders(label_file, finder, class_folders)
            label_file.labels = {}
        return label_file

    def _check_agrees_with_folders(self, label_file: LabelFile, finder: ImageFinder, class_folders: list[str]) -> None:
        """Raise a `LabelError` if a file could hold the labels, and they differ from the class folders."""
        assert label_file.label_columns is not None
        path = label_file.path
        images = list(label_file.labels)
        labels = list(label_file.labels.values())
        folders = [normalize_unicode(class_folders[image]) for image in images]

        if not label_file.label_columns.multi_label and same_grouping(labels, folders):
            aliases = {label: folder for (label,), folder in zip(labels, folders, strict=True)}
            names_are_swapped = any(label != folder and label in aliases.values() for label, folder in aliases.items())
            if not names_are_swapped:
                self.aliases |= aliases
                self.notes.append(f"{path} groups the images as their folders do, whose names are the labels.")
                return

        # A file of metadata may say anything of an image, and a list of classes may happen to name a few images.
        is_metadata = path.stem.lower() == "metadata" or 2 * len(labels) < len(self.images)
        if is_metadata and not label_file.label_columns.explicit:
            self.notes.append(f"The labels are the folders' names. For those in {path}, set data.label_file.")
            return

        example = next((row for row in range(len(images)) if labels[row] != (folders[row],)), 0)
        raise LabelError(
            f"{path} and the folders give different labels: {finder.paths[images[example]]} is "
            f"'{', '.join(labels[example])}' in the file, and is in the folder '{folders[example]}'. "
            f"Add --data.label_file none for the folders, or --data.label_file {path}."
        )

    def _check_unsupported_files(self) -> None:
        """Note each label file whose format is not read. Refuse one that the class folders would silently replace."""
        for path in find_unsupported_label_files(self.path, self.root):
            message = f"{path} is in a format that is not read. If it holds the labels, save it as CSV."
            if self.class_folders and "label" in path.stem.lower():
                raise LabelError(f"{message} For the folders' names, add --data.label_file none.")
            self.notes.append(message)

    def _list_unlabelled(self, name: str, indices: Sequence[int], membership_files: Sequence[LabelFile]) -> Listing:
        """List images with their splits, folds and groups. Each of the three is from the first file that has it."""
        images = ImageFiles.from_paths(str(self.path), [self.images[index] for index in indices])
        listing = Listing(name, images, notes=list(self.notes))
        for label_file in membership_files:
            for kind, cells in label_file.membership.items():
                if kind in listing.membership or not any(index in cells for index in indices):
                    continue
                # An image with no row is in the split that is being listed, and in no fold or group.
                default = ""
                if kind == "split":
                    self._check_split_is_complete(label_file, indices, name)
                    default = name
                listing.membership[kind] = [cells.get(index, default) for index in indices]
        return listing

    def _check_split_is_complete(self, label_file: LabelFile, indices: Sequence[int], name: str) -> None:
        """Raise a `SplitError` if a split column leaves out images, and the split's `name` cannot stand in for it."""
        # If this file is the only source of labels, a missing row is reported as a missing label instead.
        if split_role(name) or (label_file.labels and not self.class_folders):
            return
        splits = label_file.membership["split"]
        missing = [self.images[index] for index in indices if index not in splits]
        if missing:
            raise SplitError(
                f"{label_file.path} gives a split, but has no row for {first_few(missing)}. Add a line for each, or "
                "add --data.split_column false."
            )
