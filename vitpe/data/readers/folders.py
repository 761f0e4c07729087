"""A folder of images in whichever usual layout it has, or the images that one table names."""

from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.assemble import Listing, assemble
from vitpe.data.readers.image_finder import ImageFinder
from vitpe.data.readers.image_folder import ImageFolder
from vitpe.data.readers.label_tables import LabelTable, read_table
from vitpe.data.readers.layout import find_split_folders
from vitpe.data.readers.listing import list_folder, list_images
from vitpe.data.readers.split_names import choose_roles, not_used, role
from vitpe.data.readers.table_search import is_split_list, is_usual
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few

_FOLDERS_OF_TABLES = ("annotations", "labels", "meta", "metadata", "splits", "csv")


def read_folder(root: Path, config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    """With no split folders or split tables, every image is in `train`."""
    base, train, val, unused = find_split_folders(root, prefer_test)
    if train is None and val is None:
        return _read_whole(_list(base, root, config), prefer_test)
    folders = {name: _list(place, root, config) for name, place in filter(None, (train, val))}
    first = train and _read_split(train[0], folders, None)
    second = val and _read_split(val[0], folders, first)
    return assemble(first, second, config, prefer_test, not_used(unused, (), base))


def read_table_of_files(path: Path, config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    """The images are anywhere below the table's folder or, if that is a folder of tables, below the one above."""
    place = (
        path.parent.parent
        if path.parent.name.lower() in _FOLDERS_OF_TABLES and not list_images(path.parent)
        else path.parent
    )
    # train/1.png and test/1.png are often both there.
    others = {name for name in list_folder(place)[0] if role(path.stem) and role(name) not in (None, role(path.stem))}
    for skipped in [others, set()] if others else [others]:
        folder = ImageFolder(place, list_images(place, skipped=skipped), place, config)
        if (table := read_table(path, folder.finder, config)).named:
            return assemble(folder.listing(path.stem, table.named, table), None, config, prefer_test)
    raise UserError(f"{path} names no image under {place}. Put it beside the images, or above them.")


def _list(place: Path, root: Path, config: DataConfig) -> ImageFolder:
    if not (paths := list_images(place)):
        raise UserError(f"There are no images in {place}. It needs one folder of images per class, or the images.")
    return ImageFolder(place, paths, root, config)


def _read_split(name: str, folders: dict[str, ImageFolder], training: Listing | None) -> Listing:
    folder = folders[name]
    tables = []
    unlabelled = []
    for path in folder.tables():
        inside = path.is_relative_to(folder.place)
        if not inside and role(path.stem) not in (None, role(name)):
            continue
        # A table for every split has to tell train/1.png from test/1.png.
        rivals = [] if inside or role(path.stem) else [other for other in folders.values() if other is not folder]
        finder = (
            ImageFinder([path for each in (folder, *rivals) for path in each.finder.paths]) if rivals else folder.finder
        )
        tops = folder.class_folders and [
            top for each in (folder, *rivals) for top in each.class_folders or [""] * len(each.paths)
        ]
        table = folder.read(path, finder, tops, training.choice if training else None)
        if not table:
            continue
        if not any(image < len(folder.paths) for image in table.labels):
            unlabelled.append(table)
            continue
        # Any other file that gives test images classes is likelier to hold somebody's guesses.
        vouched_for = not rivals or is_usual(path, folder.place) or str(path) == folder.config.label_file
        if role(name) == "test" and training and not vouched_for and path != training.table:
            folder.notes.append(
                f"{path} is not taken for the labels of '{name}'. If it holds them, call it {name}{path.suffix}."
            )
        else:
            tables.append(table)
    if not tables:
        return folder.by_its_folders(name, unlabelled)
    return folder.listing(name, range(len(folder.paths)), folder.one_of(tables), [*tables, *unlabelled])


def _read_whole(folder: ImageFolder, prefer_test: bool) -> DatasetSplits:
    name, config = folder.place.name, folder.config
    read = []
    by_role: dict[str, list[LabelTable]] = {}
    # A lone folder of images under a table is no class.
    tops = folder.class_folders if len(set(folder.class_folders or ())) > 1 else None
    for path in folder.tables():
        own = role(path.stem)
        if not path.is_relative_to(folder.root) and own and role(name) not in (None, own):
            continue
        training = by_role["train"][0].choice if "train" in by_role and own in ("val", "test") else None
        if table := folder.read(path, folder.finder, tops, training):
            read.append(table)
            if table.labels:
                by_role.setdefault(own or "train", []).append(table)
    others = [*_split_lists(folder, [table for table in read if not table.labels]), *read]
    if not by_role:
        return assemble(folder.by_its_folders(name, others), None, config, prefer_test)
    chosen = {own: folder.one_of(tables) for own, tables in by_role.items()}
    train, val = (own and chosen[own] for own in choose_roles(chosen, prefer_test))
    first = train or val
    assert first
    # Whatever another table names belongs to another split.
    elsewhere = {image for table in read if table is not first for image in table.named} - first.named
    rest = set(range(len(folder.paths))) - elsewhere
    if train and val:
        scored = folder.listing(val.path.stem, val.named, val, read)
        return assemble(folder.listing(train.path.stem, rest, train, read), scored, config, prefer_test)
    return assemble(folder.listing(name, rest, first, others), None, config, prefer_test)


def _split_lists(folder: ImageFolder, tables: list[LabelTable]) -> list[LabelTable]:
    """Return the split that files such as train.txt and test.txt state by listing the images, as one table if any."""
    lists = [
        table
        for table in tables
        if table.named and is_split_list(table.path) and table.path.is_relative_to(folder.root)
    ]
    roles = {role(table.path.stem) for table in lists}
    if not (folder.config.split_column and roles - {"train"}):
        return []
    splits = dict.fromkeys(range(len(folder.paths)), "unlisted" if "train" in roles else "train")
    # An image that two lists name is not trained on.
    for table in sorted(lists, key=lambda table: role(table.path.stem) != "train"):
        splits |= dict.fromkeys(table.named, str(role(table.path.stem)))
    folder.notes.append(f"The split is that of {first_few([str(table.path) for table in lists])}.")
    return [LabelTable(lists[0].path, membership={"split": splits})]
