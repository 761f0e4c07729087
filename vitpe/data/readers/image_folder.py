"""One folder's images, and whether their labels come from its class folders or from a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.images.files import ImageFiles
from vitpe.data.readers.assemble import Listing
from vitpe.data.readers.image_finder import ImageFinder, composed
from vitpe.data.readers.label_columns import Labels, same_groups
from vitpe.data.readers.label_tables import LabelTable, read_table
from vitpe.data.readers.layout import GENERIC_NAMES
from vitpe.data.readers.split_columns import SplitError
from vitpe.data.readers.split_names import role
from vitpe.data.readers.table_files import LabelError
from vitpe.data.readers.table_search import holds_guesses, is_about, is_usual, tables_near, unread_tables
from vitpe.errors import first_few


@dataclass
class ImageFolder:
    """`paths` are relative to `place`. `root` is the folder that the user named."""

    place: Path
    paths: list[str]
    root: Path
    config: DataConfig
    notes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)

    @cached_property
    def class_folders(self) -> list[str] | None:
        """Each image's, or "" for one that is in none. None if the folders are no classes."""
        tops = [path.partition("/")[0] if "/" in path else "" for path in self.paths]
        names = set(tops) - {""}
        # One folder of everything, such as Tiny ImageNet's val/images, is not a class.
        if not names or (len(names) == 1 and names <= GENERIC_NAMES) or 2 * tops.count("") > len(tops):
            return None
        return tops

    @cached_property
    def finder(self) -> ImageFinder:
        return ImageFinder([f"{self.place.name}/{path}" for path in self.paths])

    def tables(self) -> list[Path]:
        """Those that may be about it, with any for training first."""
        named = self.config.label_file
        found = sorted(
            tables_near(self.place, self.root, self.class_folders is None),
            key=lambda path: role(path.stem) not in ("train", None),
        )
        if named is None or named == "none":
            return found
        rivals = (None, role(Path(named).stem) or "train")
        return [
            Path(named),
            *(path for path in found if path.parent != Path(named).parent or role(path.stem) not in rivals),
        ]

    def read(
        self, path: Path, finder: ImageFinder, tops: list[str] | None, training: Labels | None
    ) -> LabelTable | None:
        """Return the table, unless it is about something else. It has no labels if the class folders `tops` are."""
        if str(path) == self.config.label_file:
            return read_table(path, finder, self.config, training=training)
        if not is_about(path, self.place, self.root, finder):
            return None
        if holds_guesses(path):
            table = self._read_without_labels(path, finder)
            return table and replace(table, membership={})
        if self.config.label_file == "none":
            return self._read_without_labels(path, finder)
        try:
            table = read_table(path, finder, self.config, tops, training)
        except LabelError as error:
            if tops is None or self.config.label_column or self.config.file_column or self._is_named_as_labels(path):
                raise
            self.notes.append(f"The labels are the folders' names, and not from {path.name}. {error}")
            return self._read_without_labels(path, finder)
        if tops is None and not table.named and is_usual(path, self.place):
            message = f"{path} names none of the images in {self.place}, such as {self.paths[0]}."
            if path.parent == self.place or role(path.stem):
                raise LabelError(f"{message} If it holds no labels for them, add --data.label_file none.")
            self.notes.append(message)
        if tops is not None and table.labels and not (self.config.label_file or self.config.label_column):
            self._require_agreement(table, finder, tops)
            table.labels = {}
        return table

    def _read_without_labels(self, path: Path, finder: ImageFinder) -> LabelTable | None:
        """Return the images that a table names, with their splits and groups."""
        try:
            return read_table(path, finder, replace(self.config, label_file="none"), [""] * len(finder.paths))
        except LabelError:
            return None

    def _is_named_as_labels(self, path: Path) -> bool:
        return is_usual(path, self.place) and path.stem.lower() != "metadata"

    def _require_agreement(self, table: LabelTable, finder: ImageFinder, tops: list[str]) -> None:
        """Stop if a table could hold the labels, and they are not the class folders'."""
        assert table.choice is not None
        labels = list(table.labels.values())
        folders = [composed(tops[image]) for image in table.labels]
        if not table.choice.several and same_groups(labels, folders):
            aliases = {label: top for (label,), top in zip(labels, folders, strict=True)}
            if all(label == top or label not in aliases.values() for label, top in aliases.items()):
                self.aliases |= aliases
                self.notes.append(f"{table.path} groups the images as their folders do, whose names are the labels.")
                return
        # A file of metadata may say anything of an image, and a list of classes may happen to name a few.
        is_metadata = table.path.stem.lower() == "metadata" or 2 * len(labels) < len(self.paths)
        if is_metadata and not table.choice.headed:
            self.notes.append(f"The labels are the folders' names. For those in {table.path}, set data.label_file.")
            return
        image, label, top = next(
            (entry for entry in zip(table.labels, labels, folders, strict=True) if entry[1] != (entry[2],)),
            (next(iter(table.labels)), labels[0], folders[0]),
        )
        raise LabelError(
            f"{table.path} and the folders give different labels: {finder.paths[image]} is '{', '.join(label)}' in the "
            f"file, and is in the folder '{top}'. Add --data.label_file none for the folders, or "
            f"--data.label_file {table.path}."
        )

    def one_of(self, tables: list[LabelTable]) -> LabelTable:
        """Return the table of labels, after checking that no other gives different ones."""
        named = [table for table in tables if str(table.path) == self.config.label_file]
        usual = [table for table in tables if is_usual(table.path, self.place)]
        first, *equals = named or usual or tables
        rivals = [table for table in equals if table.labels != first.labels]
        if not named:
            rivals += [table for table in tables if _contradicts(table, first)]
        if rivals:
            raise LabelError(
                f"Both {first.path} and {rivals[0].path} could hold the labels of {self.place}. "
                "Name one with --data.label_file."
            )
        return first

    def listing(
        self, name: str, chosen: Iterable[int], table: LabelTable | None = None, others: Sequence[LabelTable] = ()
    ) -> Listing:
        """Return the chosen images with the labels of `table`, and the splits and groups of it or of the `others`."""
        kept = sorted(chosen)
        found = Listing(name, ImageFiles.under(str(self.place), [self.paths[at] for at in kept]), notes=self.notes)
        for source in [table, *others] if table else others:
            for kind, cells in source.membership.items():
                if kind not in found.membership and any(at in cells for at in kept):
                    found.membership[kind] = self._cells(source, kind, kept, name)
        if table is None or table.choice is None or not any(at in table.labels for at in kept):
            return found
        # A row of the test split may have no label.
        if lacking := [
            self.paths[at] for at in kept if at not in table.labels and at not in table.membership.get("split", ())
        ]:
            hint = f" It names images that are not there: {first_few(table.absent)}." if table.absent else ""
            raise LabelError(
                f"{table.path} has no label for {first_few(lacking)}. Add a line for each, or move them.{hint}"
            )
        found.labels = [table.labels.get(at, ()) for at in kept]
        found.choice = table.choice
        found.table = table.path
        found.several = table.choice.several
        found.notes = [table.account, *self.notes]
        return found

    def _cells(self, table: LabelTable, kind: str, kept: list[int], name: str) -> list[str]:
        """Return the split, fold or group of each kept image. One with no row is in the split `name`, and no group."""
        cells = table.membership[kind]
        lacking = [self.paths[at] for at in kept if at not in cells]
        if kind == "split" and lacking and not role(name) and (self.class_folders or not table.labels):
            raise SplitError(
                f"{table.path} gives a split, but has no row for {first_few(lacking)}. Add a line for each, or add "
                "--data.split_column false."
            )
        return [cells.get(at, name if kind == "split" else "") for at in kept]

    def by_its_folders(self, name: str, tables: Sequence[LabelTable] = ()) -> Listing:
        """Return the images under their class folders' names, with the splits and groups of `tables`."""
        tops = self.class_folders
        if not self.config.label_file:
            self._check_unread_files()
        if tops is None:
            return self.listing(name, range(len(self.paths)), others=tables)
        labels = {top: (composed(top),) for top in set(tops)}
        found = self.listing(name, (at for at, top in enumerate(tops) if top), others=tables)
        found.labels, found.aliases = [labels[top] for top in tops if top], self.aliases
        if loose := [path for path, top in zip(self.paths, tops, strict=True) if not top]:
            found.notes.append(f"Left out, being in no class folder of {self.place}: {first_few(loose)}.")
        return found

    def _check_unread_files(self) -> None:
        for file in unread_tables(self.place, self.root):
            message = f"{file} is in a format that is not read. If it holds the labels, save it as CSV."
            if self.class_folders and "label" in file.stem.lower():
                raise LabelError(f"{message} For the folders' names, add --data.label_file none.")
            self.notes.append(message)


def _contradicts(table: LabelTable, chosen: LabelTable) -> bool:
    """Return whether a table is about the labels, by its header or its classes, and gives some image another."""
    if table.choice is None:
        return False
    is_about_labels = table.choice.headed or not set(table.labels.values()).isdisjoint(chosen.labels.values())
    return is_about_labels and any(chosen.labels.get(image, own) != own for image, own in table.labels.items())
