"""Read map-style datasets that are in memory: torch's, torchvision's and Hugging Face's.

A split is taken apart into the datasets that any `Subset` and `ConcatDataset` wrap. Each such part is listed alone,
with its labels from `item_labels`, and the listings are then joined in the split's order.
"""

import itertools
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets.folder import default_loader, pil_loader

from vitpe.data.config import DataConfig
from vitpe.data.dataset_items import DatasetItems, is_image
from vitpe.data.decode import UnreadableImage
from vitpe.data.in_memory import find_datasets
from vitpe.data.readers import shards
from vitpe.data.readers.assemble import Listing, Listings
from vitpe.data.readers.item_labels import is_dataset_folder, list_folder_labels, list_item_labels, share_class_names
from vitpe.data.readers.label_columns import find_column
from vitpe.data.readers.split_detection import choose_train_and_val, split_role, unused_split_notes
from vitpe.data.storage import ImageFiles, ImageSource
from vitpe.errors import UserError, first_few
from vitpe.utils.private_paths import public_name

# How many images are read twice to find a random transform, and how many if reading them draws random numbers.
_NUM_PROBES = 32
_NUM_PROBES_IF_SUSPECT = 1_024


class _Part(NamedTuple):
    """The items that a split takes from one dataset: their `indices` there, and their `positions` in the split."""

    dataset: Any
    indices: np.ndarray
    positions: np.ndarray


class _ListedPart(NamedTuple):
    """A part's listing. The `part` has only the items that are listed."""

    part: _Part
    listing: Listing


def read_datasets(token: str, config: DataConfig, prefer_test: bool) -> Listings:
    """List the splits of the datasets that a token stands for. A single dataset is read as a single folder is."""
    datasets = find_datasets(token)
    origin = public_name(token)
    names = _choose_splits(list(datasets), prefer_test)
    with isolate_rng(include_cuda=False):
        parts_by_split = {name: _list_parts(name, datasets[name], origin, config) for name in names}
    share_class_names([listed.listing for parts in parts_by_split.values() for listed in parts], origin)

    train, *val = (_join(datasets[name], parts) for name, parts in parts_by_split.items())
    notes = unused_split_notes([name for name in datasets if name not in names], origin)
    if train.labels and train.labels_are_indices():
        notes.append(f"The labels of {origin} have no class names, so they are taken as the indices of the outputs.")
    return Listings(train, val[0] if val else None, notes)


def _choose_splits(names: list[str], prefer_test: bool) -> list[str]:
    """Return the names of the split to train on and the split to score, or of the only one to use."""
    if len(names) == 1:
        return names
    train, val = choose_train_and_val([name for name in names if split_role(name)], prefer_test)
    if not (train and val) and not all(map(split_role, names)):
        raise UserError(f"The splits are called {first_few(names)}. Call them train, and val or test.")
    return [name for name in (train, val) if name]


def _list_parts(name: str, dataset: Any, origin: str, config: DataConfig) -> list[_ListedPart]:
    if len(dataset) == 0:
        raise UserError(f"'{name}' of {origin} is empty. Pass a dataset that has images.")
    everything = np.arange(len(dataset))
    return [_list_part(name, part, origin, config) for part in _unwrap(_Part(dataset, everything, everything))]


def _unwrap(part: _Part) -> Iterator[_Part]:
    """Yield the parts inside any `Subset` and `ConcatDataset`. A subclass that changes their items is left whole."""
    dataset, indices, positions = part
    if type(dataset).__getitem__ is Subset.__getitem__:
        chosen = np.asarray(dataset.indices, np.int64)[indices]
        from_start = np.where(chosen < 0, chosen + len(dataset.dataset), chosen)
        yield from _unwrap(_Part(dataset.dataset, from_start, positions))
    elif type(dataset).__getitem__ is ConcatDataset.__getitem__:
        bounds = itertools.pairwise([0, *dataset.cumulative_sizes])
        for inner, (start, end) in zip(dataset.datasets, bounds, strict=True):
            is_inside = (start <= indices) & (indices < end)
            if is_inside.any():
                yield from _unwrap(_Part(inner, indices[is_inside] - start, positions[is_inside]))
    else:
        yield part


def _list_part(name: str, part: _Part, origin: str, config: DataConfig) -> _ListedPart:
    dataset = part.dataset
    if shards.holds_encoded_images(dataset):
        listing = shards.list_arrow_split(name, dataset, origin, config, train=None, is_on_disk=False)
        return _ListedPart(part, listing.take(part.indices, name))

    location = origin if split_role(name) is None else f"'{name}' of {origin}"
    items = DatasetItems(location, dataset, part.indices, workers=config.workers)
    if not _serves_files_unchanged(dataset):
        items.key = _choose_image_key(items, config)
        _require_repeatable(items)
    if is_dataset_folder(dataset):
        return _ListedPart(part, list_folder_labels(name, items, origin, config))
    listing, listed = list_item_labels(name, items, origin, config)
    return _ListedPart(_Part(dataset, part.indices[listed], part.positions[listed]), listing)


def _join(dataset: Any, parts: list[_ListedPart]) -> Listing:
    """Join the listings of a split's parts into one, in the split's order."""
    listings = [listed.listing for listed in parts]
    positions = np.concatenate([listed.part.positions for listed in parts])
    labels: list[tuple[str, ...]] = []
    for listing in listings:
        labels += listing.labels or [()] * len(listing.images)
    membership = {
        kind: [cell for listing in listings for cell in listing.membership.get(kind, [""] * len(listing.images))]
        for kind in {kind for listing in listings for kind in listing.membership}
    }
    joined = replace(
        listings[0],
        images=_join_images(dataset, parts, positions),
        labels=labels,
        multi_label=any(listing.multi_label for listing in listings),
        classes=_join_classes(listings),
        membership=membership,
        notes=[note for listing in listings for note in listing.notes],
    )
    return joined.take(np.argsort(positions), joined.name)


def _join_classes(listings: list[Listing]) -> list[str]:
    """Return the classes that the parts state: in their order if they agree, and else sorted."""
    stated = {tuple(listing.classes) for listing in listings if listing.labels}
    if len(stated) == 1:
        return list(stated.pop())
    used = {label for listing in listings for label in listing.distinct_labels()}
    return sorted(used.union(*stated))


def _join_images(dataset: Any, parts: list[_ListedPart], positions: np.ndarray) -> ImageSource:
    """Return the images of the parts, one part after another. Files that no transform changes are read directly."""
    files = _list_files([listed.part for listed in parts])
    if files is not None and all(_serves_files_unchanged(listed.part.dataset) for listed in parts):
        return files
    first = parts[0].listing.images
    if isinstance(first, DatasetItems):
        location = first.location if files is None else files.location
        return replace(first, location=location, dataset=dataset, indices=positions, files=files)
    if len(parts) == 1:
        return first
    return DatasetItems(first.location, dataset, positions, key=getattr(first, "column", None))


# torchvision's folders


def _serves_files_unchanged(dataset: Any) -> bool:
    return is_dataset_folder(dataset) and dataset.transform is None and dataset.loader in (default_loader, pil_loader)


def _list_files(parts: list[_Part]) -> ImageFiles | None:
    """Return the parts' files, named as the reader of their folder names them, or None unless all parts have files."""
    if not all(is_dataset_folder(part.dataset) for part in parts):
        return None
    # pathlib would be slow for a million paths, and `resolve` would follow a link out of its class's folder.
    absolute = os.path.abspath
    folder = os.path.commonpath([absolute(part.dataset.root) for part in parts])
    paths = []
    for dataset, indices, _ in parts:
        if not Path(dataset.samples[indices[0]][0]).is_file():
            return None
        paths += [absolute(dataset.samples[index][0]).removeprefix(folder + os.sep) for index in indices.tolist()]
    return ImageFiles.from_paths(folder, paths)


# Checking the items


def _choose_image_key(items: DatasetItems, config: DataConfig) -> str | None:
    """Return the key under which the items hold their images, or None if they are not dictionaries."""
    item = items.first_item()
    if not isinstance(item, Mapping):
        return None
    keys = list(map(str, item))
    if config.file_column is not None:
        return find_column(config.file_column, keys, "file_column", items.location)
    candidates = [key for key, value in item.items() if is_image(value)]
    if not candidates:
        raise UserError(
            f"The items of {items.location} have no PIL image or uint8 tensor. Their keys are {first_few(keys, 12)}."
        )
    if len(candidates) > 1:
        raise UserError(f"{items.location} has images in {first_few(candidates)}. Choose with data.file_column.")
    return candidates[0]


def _require_repeatable(items: DatasetItems) -> None:
    """Refuse a dataset that gives other pixels at each read, since no hash would then recognise a trained image."""
    state = _global_rng_state()
    _compare_reads(items, _NUM_PROBES)
    # A transform that seldom applies draws a number all the same. So may one that never changes an image.
    if _global_rng_state() != state:
        _compare_reads(items, _NUM_PROBES_IF_SUSPECT)


def _compare_reads(items: DatasetItems, count: int) -> None:
    for index in np.linspace(0, len(items) - 1, count, dtype=int).tolist():
        with suppress(UnreadableImage):
            # A copy, since the dataset may return the same buffer each time.
            first_read = items.stored_pixels(index).copy()
            if not np.array_equal(first_read, items.stored_pixels(index)):
                raise UserError(
                    f"{items.location} gives other pixels each time that an image is read, so trained images could "
                    "not be kept out of a score. Pass it without its random transform. To train with that, give it "
                    "to ImageDataModule as transform=."
                )


def _global_rng_state() -> tuple[Any, ...]:
    _, numpy_keys, *numpy_position = np.random.get_state()
    return random.getstate(), bytes(np.asarray(numpy_keys)), numpy_position, torch.get_rng_state().tolist()
