"""A folder of images, in whichever usual layout it has, labelled by its class folders or by tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.images.files import ImageFiles
from vitpe.data.readers.assemble import Listing, assemble
from vitpe.data.readers.image_finder import ImageFinder, composed
from vitpe.data.readers.label_tables import LabelTable, read_table
from vitpe.data.readers.layout import GENERIC_NAMES, find_split_folders
from vitpe.data.readers.listing import list_folder, list_images
from vitpe.data.readers.split_names import choose_roles, role
from vitpe.data.readers.table_files import LabelError
from vitpe.data.readers.table_search import is_usual, read_if_about, tables_near
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few


@dataclass
class _Folder:
    """`paths` are relative to `place`."""

    place: Path
    paths: list[str]
    notes: list[str] = field(default_factory=list)

    @cached_property
    def class_folders(self) -> list[str] | None:
        """Each image's, or "" for one that is in none. None if the folders are no classes."""
        tops = [path.partition("/")[0] if "/" in path else "" for path in self.paths]
        names = set(tops) - {""}
        # One folder of everything, such as Tiny ImageNet's val/images, is not a class.
        if not names or (len(names) == 1 and names <= GENERIC_NAMES) or 2 * tops.count("") > len(tops):
            return None
        return tops

    def listing(self, name: str, chosen: Iterable[int], table: LabelTable | None = None) -> Listing:
        kept = sorted(chosen)
        found = Listing(name, ImageFiles.under(str(self.place), [self.paths[at] for at in kept]), notes=self.notes)
        if table is not None and any(at in table.labels for at in kept):
            if lacking := [self.paths[at] for at in kept if at not in table.labels]:
                hint = f" It names images that are not there: {first_few(table.absent)}." if table.absent else ""
                raise LabelError(
                    f"{table.path} has no label for {first_few(lacking)}. Add a line for each, or move them.{hint}"
                )
            found.labels = [table.labels[at] for at in kept]
            found.table, found.several, found.notes = table.path, table.several, [table.account, *self.notes]
        return found

    def by_its_folders(self, name: str) -> Listing:
        if (tops := self.class_folders) is None:
            return self.listing(name, range(len(self.paths)))
        found, labels = (
            self.listing(name, (at for at, top in enumerate(tops) if top)),
            {top: (composed(top),) for top in set(tops)},
        )
        found.labels = [labels[top] for top in tops if top]
        if loose := [path for path, top in zip(self.paths, tops, strict=True) if not top]:
            found.notes.append(f"Left out, being in no class folder of {self.place}: {first_few(loose)}.")
        return found


def read_folder(root: Path, config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    """With no split folders or split tables, every image is in `train`."""
    base, train, val, unused = find_split_folders(root, prefer_test)
    if train is None and val is None:
        return _read_whole(_list(base), root, config, prefer_test)
    folders = {name: _list(place) for name, place in filter(None, (train, val))}
    listings = (split and _read_split(split[0], folders, root, config) for split in (train, val))
    return assemble(next(listings), next(listings), [f"Not used, in {base}: {first_few(unused)}."] if unused else [])


def read_table_of_files(path: Path, config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    """The images that one table names, which are anywhere below its folder or, failing that, the one above."""
    for place in (path.parent, path.parent.parent):
        # train/1.png and test/1.png are often both there.
        others = {
            name for name in list_folder(place)[0] if role(path.stem) and role(name) not in (None, role(path.stem))
        }
        for skipped in [others, set()] if others else [others]:
            folder = _Folder(place, list_images(place, skipped=skipped))
            if (table := read_table(path, ImageFinder(folder.paths), config)).named:
                return _by_split_column(folder, path.stem, table.named, table, prefer_test)
        if path.parent.name.lower() not in ("annotations", "labels", "meta", "metadata", "splits", "csv"):
            break
    raise UserError(f"{path} names no image under {path.parent}. Put it beside the images, or above them.")


def _list(place: Path) -> _Folder:
    if not (paths := list_images(place)):
        raise UserError(f"There are no images in {place}. It needs one folder of images per class, or the images.")
    return _Folder(place, paths)


def _read_split(name: str, folders: dict[str, _Folder], root: Path, config: DataConfig) -> Listing:
    folder, tables = folders[name], []
    own = ImageFinder([f"{name}/{path}" for path in folder.paths])
    for path in _tables(folder, root, config):
        inside = path.is_relative_to(folder.place)
        if not inside and role(path.stem) not in (None, role(name)):
            continue
        # A table for every split has to tell train/1.png from test/1.png.
        shared = [] if inside or role(path.stem) else [other for other in folders if other != name]
        rivals = [f"{other}/{each}" for other in shared for each in folders[other].paths]
        tops = folder.class_folders and folder.class_folders + [
            top for other in shared for top in folders[other].class_folders or [""] * len(folders[other].paths)
        ]
        table = _read(path, folder, root, ImageFinder([*own.paths, *rivals]) if rivals else own, config, tops)
        if table and any(image < len(folder.paths) for image in table.labels):
            tables.append(table)
    return (
        folder.listing(name, range(len(folder.paths)), _one_of(tables, folder, config))
        if tables
        else folder.by_its_folders(name)
    )


def _read_whole(folder: _Folder, root: Path, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    finder, name = ImageFinder(folder.paths), folder.place.name
    # A lone folder of images under a table is no class.
    tops = folder.class_folders if len(set(folder.class_folders or ())) > 1 else None
    paths = [
        path
        for path in _tables(folder, root, config)
        if path.is_relative_to(root) or role(name) in (None, role(path.stem) or role(name))
    ]
    read = [table for path in paths if (table := _read(path, folder, root, finder, config, tops))]
    by_role: dict[str, list[LabelTable]] = {}
    for table in (table for table in read if table.labels):
        by_role.setdefault(role(table.path.stem) or "train", []).append(table)
    if not by_role:
        return assemble(folder.by_its_folders(name), None)
    chosen = {own: _one_of(tables, folder, config) for own, tables in by_role.items()}
    train, val = (own and chosen[own] for own in choose_roles(chosen, prefer_test))
    first = train or val
    assert first
    # Whatever another table names belongs to another split.
    elsewhere = {image for table in read if table is not first for image in table.named} - first.named
    rest = set(range(len(folder.paths))) - elsewhere
    if train and val:
        return assemble(folder.listing(train.path.stem, rest, train), folder.listing(val.path.stem, val.named, val))
    return _by_split_column(folder, name, rest, first, prefer_test)


def _by_split_column(
    folder: _Folder, name: str, images: set[int], table: LabelTable, prefer_test: bool
) -> DatasetSplits:
    if not table.splits or images - table.named:
        return assemble(folder.listing(name, images, table), None)
    train, val = (
        None
        if own is None
        else folder.listing(own, (at for at in images if role(table.splits[at]) == role(own)), table)
        for own in choose_roles(sorted(set(table.splits.values())), prefer_test)
    )
    return assemble(train, val)


def _tables(folder: _Folder, root: Path, config: DataConfig) -> list[Path]:
    if config.label_file == "none":
        return []
    found = tables_near(folder.place, root, folder.class_folders is None)
    return list(dict.fromkeys([Path(config.label_file), *found])) if config.label_file else found


def _read(
    path: Path, folder: _Folder, root: Path, finder: ImageFinder, config: DataConfig, tops: list[str] | None
) -> LabelTable | None:
    if str(path) == config.label_file:
        return read_table(path, finder, config)
    named = Path(config.label_file or "")
    if config.label_file and path.parent == named.parent and role(path.stem) in (None, role(named.stem) or "train"):
        return None
    table = read_if_about(path, folder.place, root, finder, config, tops, folder.notes)
    if table and not table.named and tops is None and is_usual(path, folder.place):
        message = f"{path} names none of the images in {folder.place}, such as {folder.paths[0]}."
        if path.parent == folder.place or role(path.stem):
            raise LabelError(f"{message} If it holds no labels for them, add --data.label_file none.")
        folder.notes.append(message)
    return table


def _one_of(tables: list[LabelTable], folder: _Folder, config: DataConfig) -> LabelTable:
    named = [table for table in tables if str(table.path) == config.label_file]
    first, *others = named or [table for table in tables if is_usual(table.path, folder.place)] or tables
    for other in others:
        if other.labels != first.labels:
            raise LabelError(
                f"Both {first.path} and {other.path} could hold the labels of {folder.place}. "
                "Name one with --data.label_file."
            )
    return first
