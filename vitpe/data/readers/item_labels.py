"""Read the labels and the class names of a map-style dataset.

What an item holds beside its image is treated as a row of a label file, so the same code chooses and parses the labels.
A dataset's `targets` spare the pass over its items, if a sample of the items agrees with them.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset
from torchvision.datasets import DatasetFolder, VisionDataset

from vitpe.data.classes import resolve_class_names
from vitpe.data.config import DataConfig
from vitpe.data.dataset_items import DatasetItems, is_image
from vitpe.data.decode import UnreadableImage
from vitpe.data.readers import shards
from vitpe.data.readers.assemble import Listing
from vitpe.data.readers.label_columns import is_label_header
from vitpe.data.readers.parsing import LabelError, normalize_unicode, to_cell
from vitpe.data.readers.split_detection import may_hold_membership
from vitpe.data.workers import map_chunks
from vitpe.errors import UserError, first_few
from vitpe.utils.console import progress_bar

# The header of a pair's second value.
_LABEL = "label"
# `targets` are checked against this many evenly spaced items, and against one item of each of this many labels.
_NUM_SPACED_PROBES = 32
_MAX_PROBED_LABELS = 1_000

# The cells of an item's values, by header.
_Row = dict[str, str]


def is_dataset_folder(dataset: Any) -> bool:
    """Return whether a dataset makes its items as torchvision's `ImageFolder` does, from its `samples`."""
    return type(dataset).__getitem__ is DatasetFolder.__getitem__


def list_folder_labels(name: str, items: DatasetItems, origin: str, config: DataConfig) -> Listing:
    """List the items of a dataset that `is_dataset_folder`, without opening any."""
    listing = Listing(name, items, label_source=origin)
    samples = items.dataset.samples
    targets = [samples[index][1] for index in items.indices.tolist()]
    cells = _transformed_cells(items.dataset, targets)
    _add_labels(listing, {_LABEL: cells}, ["image", _LABEL], config)
    _name_labels(listing, _class_names(items.dataset, _LABEL), are_text=isinstance(targets[0], str))
    return listing


def list_item_labels(name: str, items: DatasetItems, origin: str, config: DataConfig) -> tuple[Listing, np.ndarray]:
    """List the items of any dataset. Also return the indices of those listed, which are all but any unreadable ones.

    An unreadable item is listed if the dataset's `targets` give its label.
    """
    listed = np.arange(len(items))
    listing = Listing(name, items, label_source=origin)
    fields = _to_fields(items.first_item())
    first_row = _to_row(fields)
    if not first_row:
        return listing, listed

    header = _only_label_header(first_row, config)
    targets = None if header is None else _stated_targets(items, header)
    columns = None
    is_relabelled = False
    if header is not None and targets is not None:
        columns = _columns_from_targets(items, header, targets)
        # `classes` name the `targets`, so other numbers than those are nameless.
        is_relabelled = columns is None and not isinstance(targets[0], str)
    if columns is None:
        rows = _read_rows(items)
        listed = np.flatnonzero([row is not None for row in rows])
        columns = {header: [row.get(header, "") for row in rows if row is not None] for header in first_row}
        if len(listed) < len(items):
            listing.notes.append(_unreadable_note(items, rows, config))
            listing.images = items.take(listed)

    _add_labels(listing, columns, list(fields), config)
    if listing.label_columns is not None and len(listing.label_columns.headers) == 1 and not is_relabelled:
        (header,) = listing.label_columns.headers
        _name_labels(listing, _class_names(items.dataset, header), are_text=_is_text(fields[header]))
    return listing, listed


def share_class_names(listings: Sequence[Listing], origin: str) -> None:
    """Make the labels of several datasets comparable, in place, where only some of them name their classes.

    The numbers of the others get those names. If there are numbers that have none, all the labels become numbers.
    """
    numbered = [listing for listing in listings if listing.labels and listing.labels_are_indices()]
    named = [listing for listing in listings if listing.labels and listing.classes]
    if not (numbered and named):
        return
    classes = list(named[0].classes)
    if any(list(listing.classes) != classes for listing in named):
        raise LabelError(
            f"Parts of {origin} have different classes, and one has numbers that could index either. "
            "Give that dataset a `classes` attribute, with a name for each number."
        )
    if all(int(label) < len(classes) for listing in numbered for label in listing.distinct_labels()):
        for listing in numbered:
            _name_labels(listing, classes, are_text=False)
        return
    for listing in named:
        listing.rename_labels({name: str(index) for index, name in enumerate(classes)})
        listing.classes = ()


def _add_labels(listing: Listing, columns: dict[str, list[str]], headers: list[str], config: DataConfig) -> None:
    shards.add_labels_and_membership(listing, columns, headers, config, train=None)
    fractions = sorted(filter(_is_fraction, listing.distinct_labels()))
    if fractions and not config.labels_as_written:
        raise LabelError(
            f"The labels of {listing.origin}, such as {fractions[0]}, look like measurements. "
            "Pass a dataset whose labels are class indices or names, or set data.labels_as_written if these are."
        )


def _is_fraction(label: str) -> bool:
    return "." in label and label.removeprefix("-").replace(".", "", 1).isdecimal()


# Items as rows


def _to_fields(item: Any) -> dict[str, Any]:
    """Return an item's values by header. Those of a longer tuple than a pair are headed by their places, from 1."""
    if isinstance(item, Mapping):
        return {str(key): value for key, value in item.items()}
    if not isinstance(item, tuple | list):
        return {"image": item}
    if len(item) == 2:
        return {"image": item[0], _LABEL: item[1]}
    return {str(place): value for place, value in enumerate(item, start=1)}


def _to_row(fields: dict[str, Any]) -> _Row:
    """Return the cells of the values that could be labels, which images, masks and annotations could not."""
    return {header: _to_cell(value) for header, value in fields.items() if not (is_image(value) or _is_nested(value))}


def _is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(entry, Mapping | list | tuple) for entry in value)
    return isinstance(value, Mapping)


def _is_text(value: Any) -> bool:
    entries = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(entry, str) for entry in entries)


def _to_cell(value: Any) -> str:
    """Return a label as text, in the same way for a number of any type. -1 is no label."""
    value = _to_python(value)
    return "" if value == -1 else to_cell(value)


def _to_python(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_python(entry) for entry in value]
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return value


def _read_rows(items: DatasetItems) -> list[_Row | None]:
    """Read every item, and return its row, or None if it cannot be read."""
    rows = []
    chunks = map_chunks(partial(_rows_of, items), len(items), items.workers)
    with progress_bar() as bar:
        task = bar.add_task("Reading the labels", total=len(items), detail="images")
        for chunk in chunks:
            rows += chunk
            bar.advance(task, len(chunk))
    return rows


def _rows_of(items: DatasetItems, indices: Sequence[int]) -> list[_Row | None]:
    rows: list[_Row | None] = []
    for index in indices:
        try:
            rows.append(_to_row(_to_fields(items.item(index))))
        except UnreadableImage:
            rows.append(None)
    return rows


def _unreadable_note(items: DatasetItems, rows: list[_Row | None], config: DataConfig) -> str:
    """Return a note that names the items that cannot be read, or raise if there are too many."""
    names = first_few([items.name(index) for index, row in enumerate(rows) if row is None])
    if rows.count(None) > np.ceil(config.max_unreadable * len(rows)):
        raise UserError(f"More items cannot be read than data.max_unreadable allows: {names}.")
    return f"Left out, since they cannot be read: {names}."


# Labels without a pass over the images


def _only_label_header(row: _Row, config: DataConfig) -> str | None:
    """Return the header of the labels, if one is marked as theirs and nothing else in the items is needed."""
    headers = [header for header in row if is_label_header(header)]
    others = [header for header in row if header not in headers]
    has_membership = any(may_hold_membership(header, row[header], config) for header in others)
    if len(headers) != 1 or has_membership or config.label_column is not None:
        return None
    return headers[0]


def _stated_targets(items: DatasetItems, header: str) -> list[Any] | None:
    """Return the items' labels as the dataset lists them, before any `target_transform`, or None if it does not."""
    dataset = items.dataset
    targets = getattr(dataset, "targets", None)
    if shards.is_hugging_face(dataset) and header in dataset.column_names:
        targets = list(dataset.with_format(None)[header])
    if hasattr(targets, "tolist"):
        targets = _to_python(targets)
    if not isinstance(targets, list | tuple) or len(targets) != len(dataset):
        return None
    return [targets[index] for index in items.indices.tolist()]


def _transformed_cells(dataset: Any, targets: Sequence[Any]) -> list[str]:
    transform = getattr(dataset, "target_transform", None)
    return [_to_cell(target if transform is None else transform(target)) for target in targets]


def _columns_from_targets(items: DatasetItems, header: str, targets: list[Any]) -> dict[str, list[str]] | None:
    """Return the column of labels that the targets give, or None if the items have other labels."""
    try:
        cells = _transformed_cells(items.dataset, targets)
    except Exception:  # The dataset gives its transform something else than its targets.
        return None
    if _overrides_getitem(items.dataset):
        # It may correct a few of the labels that it inherits, which a sample would miss.
        probes = list(range(len(cells)))
        rows = _read_rows(items)
    else:
        index_by_label = {cell: index for index, cell in enumerate(cells)}
        spaced = np.linspace(0, len(cells) - 1, _NUM_SPACED_PROBES, dtype=int).tolist()
        probes = sorted({*spaced, *list(index_by_label.values())[:_MAX_PROBED_LABELS]})
        rows = _rows_of(items, probes)
    for index, row in zip(probes, rows, strict=True):
        if row is not None and row.get(header) != cells[index]:
            return None
    return {header: cells}


def _overrides_getitem(dataset: Any) -> bool:
    """Return whether a dataset replaces the `__getitem__` of a class that makes items itself."""
    # The `__getitem__` of the two abstract bases only raises.
    bases = [base for base in type(dataset).__mro__ if base not in (Dataset, VisionDataset)]
    return sum("__getitem__" in vars(base) for base in bases) > 1


# Class names


def _class_names(dataset: Any, header: str) -> list[str]:
    """Return the name of each label, from 0. There are none unless they are distinct, and hold for the items."""
    names = _stated_names(dataset, header)
    if not names or _renumbers_classes(dataset, len(names)):
        return []
    # ImageNet's classes go by WordNet id, as in its folders.
    names = [normalize_unicode(name) for name in resolve_class_names(len(names), names)[0]]
    return names if len(set(names)) == len(names) else []


def _stated_names(dataset: Any, header: str) -> list[str]:
    if shards.is_hugging_face(dataset):
        return shards.declared_classes(dataset, header) if header in dataset.column_names else []
    # torchvision's ImageNet and Imagenette have ids, beside `classes` that are tuples of synonyms.
    classes = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    class_to_index = getattr(dataset, "class_to_idx", None)
    if hasattr(classes, "tolist"):
        classes = _to_python(classes)
    if not isinstance(classes, list | tuple):
        classes = []

    # The labels follow `class_to_idx`, unless the classes have been renamed since.
    if isinstance(class_to_index, Mapping) and all(name in class_to_index for name in map(str, classes)):
        name_by_index = {index: name for name, index in class_to_index.items()}
        if set(name_by_index) != set(range(len(class_to_index))):
            return []
        classes = [name_by_index[index] for index in range(len(name_by_index))]
    return [", ".join(name) if isinstance(name, list | tuple) else str(name) for name in classes]


def _renumbers_classes(dataset: Any, num_classes: int) -> bool:
    """Return whether a `target_transform` does more than change a label's type, or make it one-hot."""
    if getattr(dataset, "target_transform", None) is None:
        return False
    try:
        cells = _transformed_cells(dataset, range(num_classes))
    except Exception:  # It takes something else than class indices.
        return True
    for index, cell in enumerate(cells):
        if cell in (str(index), str([index])):
            continue
        if cell != str([int(other == index) for other in range(num_classes)]):
            return True
    return False


def _name_labels(listing: Listing, classes: list[str], are_text: bool) -> None:
    """Give a listing its classes, and replace its numbers with their names, in place."""
    if not (classes and listing.labels):
        return
    if are_text:
        if listing.distinct_labels() <= set(classes):
            listing.classes = classes
        return
    name_by_label = {str(index): name for index, name in enumerate(classes)}
    nameless = sorted(listing.distinct_labels() - set(name_by_label))
    if nameless:
        raise LabelError(
            f"{listing.origin} has the label {nameless[0]}, but its {len(classes)} classes are numbered from 0 to "
            f"{len(classes) - 1}. Make its `classes` hold the name of each label, in order."
        )
    listing.classes = classes
    listing.rename_labels(name_by_label)
