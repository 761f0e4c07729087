"""One folder's images, and whether their labels come from its class folders or from a table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.images.files import ImageFiles
from vitpe.data.readers.assemble import Listing
from vitpe.data.readers.image_finder import ImageFinder, composed
from vitpe.data.readers.label_columns import Labels, same_groups
from vitpe.data.readers.label_tables import LabelTable, read_table
from vitpe.data.readers.layout import GENERIC_NAMES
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
        if (named := self.config.label_file) == "none":
            return []
        found = sorted(
            tables_near(self.place, self.root, self.class_folders is None),
            key=lambda path: role(path.stem) not in ("train", None),
        )
        if named is None:
            return found
        rivals = (None, role(Path(named).stem) or "train")
        return [
            Path(named),
            *(path for path in found if path.parent != Path(named).parent or role(path.stem) not in rivals),
        ]

    def read(
        self, path: Path, finder: ImageFinder, tops: list[str] | None, training: Labels | None
    ) -> LabelTable | None:
        """The table, unless it is about something else, or yields to the class folders `tops`."""
        if str(path) == self.config.label_file:
            return read_table(path, finder, self.config, training=training)
        if not is_about(path, self.place, self.root, finder):
            return None
        try:
            table = read_table(path, finder, self.config, tops, training)
        except LabelError as error:
            if (tops is None or self.config.label_column or self.config.file_column) and not holds_guesses(path):
                raise
            self.notes.append(f"Warning: a table is not used. {error}")
            return None
        if holds_guesses(path):
            table.labels = {}
        if tops is None and not table.named and is_usual(path, self.place):
            message = f"{path} names none of the images in {self.place}, such as {self.paths[0]}."
            if path.parent == self.place or role(path.stem):
                raise LabelError(f"{message} If it holds no labels for them, add --data.label_file none.")
            self.notes.append(message)
        return (
            table
            if tops is None or not table.labels or self.config.label_file or self._overrules(table, tops)
            else None
        )

    def _overrules(self, table: LabelTable, tops: list[str]) -> bool:
        assert table.choice is not None
        path, folders = table.path, [composed(tops[image]) for image in table.labels]
        if not table.choice.several and same_groups(list(table.labels.values()), folders):
            aliases = {label: top for (label,), top in zip(table.labels.values(), folders, strict=True)}
            if all(label == top or label not in aliases.values() for label, top in aliases.items()):
                self.aliases |= aliases
                self.notes.append(
                    f"{path} groups the images as their folders do, so the folders' names are the labels."
                )
                if table.splits or (role(path.stem) and role(path.stem) != role(self.place.name)):
                    self.notes.append(
                        f"Warning: the split that it gives is not used. Add --data.label_file {path} for that."
                    )
                return False
        # A file of metadata may say anything of an image, and a list of classes may happen to name a few.
        meant = table.choice.headed or (is_usual(path, self.place) and path.stem.lower() != "metadata")
        if meant and 2 * len(table.labels) >= len(self.paths):
            table.account += " They differ from the folders' names, which --data.label_file none would use."
            return True
        self.notes.append(
            f"Warning: the folders' names are the labels. For those in {path}, add --data.label_file {path}."
        )
        return False

    def one_of(self, tables: list[LabelTable]) -> LabelTable:
        named = [table for table in tables if str(table.path) == self.config.label_file]
        first, *others = named or [table for table in tables if is_usual(table.path, self.place)] or tables
        for other in others:
            if other.labels != first.labels:
                raise LabelError(
                    f"Both {first.path} and {other.path} could hold the labels of {self.place}. "
                    "Name one with --data.label_file."
                )
        return first

    def listing(self, name: str, chosen: Iterable[int], table: LabelTable | None = None) -> Listing:
        kept = sorted(chosen)
        found = Listing(name, ImageFiles.under(str(self.place), [self.paths[at] for at in kept]), notes=self.notes)
        if table is not None and table.choice and any(at in table.labels for at in kept):
            if lacking := [self.paths[at] for at in kept if at not in table.labels]:
                hint = f" It names images that are not there: {first_few(table.absent)}." if table.absent else ""
                raise LabelError(
                    f"{table.path} has no label for {first_few(lacking)}. Add a line for each, or move them.{hint}"
                )
            found.labels, found.choice = [table.labels[at] for at in kept], table.choice
            found.table, found.several, found.notes = table.path, table.choice.several, [table.account, *self.notes]
        return found

    def by_its_folders(self, name: str) -> Listing:
        self.notes += [] if self.config.label_file else unread_tables(self.place, self.root)
        if (tops := self.class_folders) is None:
            return self.listing(name, range(len(self.paths)))
        labels = {top: (composed(top),) for top in set(tops)}
        found = self.listing(name, (at for at, top in enumerate(tops) if top))
        found.labels, found.aliases = [labels[top] for top in tops if top], self.aliases
        if loose := [path for path, top in zip(self.paths, tops, strict=True) if not top]:
            found.notes.append(f"Left out, being in no class folder of {self.place}: {first_few(loose)}.")
        return found
