"""Let a dataset that is in memory travel through settings, which are JSON, as a token.

`to_dataset_setting` gives the token, and `find_datasets` gives the dataset back for as long as the user keeps it. The
token has the form of one of `private_paths`, so checkpoints store it as it is, and reports show its name alone.
This module imports torch only when it meets such a dataset.
"""

import os
import secrets
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vitpe.errors import UserError, first_few
from vitpe.utils.private_paths import is_path_token, public_name

_NAME_SUFFIX = " (in memory)"

# For each token, its datasets by the names of their splits.
_registry: dict[str, dict[str, weakref.ref[Any]]] = {}


def to_dataset_setting(data: Any) -> str:
    """Return the value of `data.dataset` for a path, a name, a dataset, or a mapping of splits' names to datasets.

    The same objects always get the same token. The caller has to keep them alive while it uses the token.
    """
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if isinstance(data, Mapping):
        datasets = _check_splits(data)
    else:
        _check_dataset(data)
        datasets = {type(data).__name__: data}

    for token, references in list(_registry.items()):
        if list(references) == list(datasets) and all(references[name]() is datasets[name] for name in datasets):
            return token
    first = next(iter(datasets.values()))
    # At random, so that a token in a checkpoint never comes to stand for another dataset.
    token = f"private:{secrets.token_hex(8)}:{type(first).__name__}{_NAME_SUFFIX}"
    _register(token, datasets)
    return token


def find_datasets(token: str) -> dict[str, Any]:
    """Return the datasets that a token stands for, by the names of their splits."""
    datasets = _live_datasets(token)
    if not datasets:
        raise UserError(
            f"The data was a dataset in Python, {public_name(token)}, which is gone. Pass it again: as data, "
            "or as data.dataset in the settings of vitpe.train and vitpe.finetune."
        )
    return datasets


def is_in_memory(dataset: str | None) -> bool:
    """Return whether a value of `data.dataset` is a token from `to_dataset_setting`."""
    return dataset is not None and is_path_token(dataset) and dataset.endswith(_NAME_SUFFIX)


def dataset_name(dataset: str | None) -> str:
    """Return a value of `data.dataset` as a message shows it."""
    name = dataset or ""
    return public_name(name) if is_in_memory(name) else name


def holds_data(value: Any) -> bool:
    """Return whether a value is a dataset or a loader, or a mapping with one in it, as no other setting can be."""
    if isinstance(value, Mapping):
        return any(map(holds_data, value.values()))
    return not _is_plain_value(value) and (hasattr(value, "__getitem__") or hasattr(value, "__iter__"))


@dataclass(frozen=True, eq=False)
class DatasetHolder:
    """Keeps the datasets of a token alive, and makes the token work in a process that unpickles this."""

    token: str
    datasets: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_holder, (self.token, self.datasets)


def hold_datasets(dataset: str | None) -> DatasetHolder | None:
    """Return a holder for a value of `data.dataset`, or None if that is not in memory."""
    if dataset is None or not is_in_memory(dataset):
        return None
    return DatasetHolder(dataset, find_datasets(dataset))


def _restore_holder(token: str, datasets: dict[str, Any]) -> DatasetHolder:
    if not _live_datasets(token):
        _register(token, datasets)
    return DatasetHolder(token, find_datasets(token))


def _register(token: str, datasets: dict[str, Any]) -> None:
    def forget(_: weakref.ref[Any]) -> None:
        _registry.pop(token, None)

    _registry[token] = {name: weakref.ref(dataset, forget) for name, dataset in datasets.items()}


def _live_datasets(token: str) -> dict[str, Any]:
    return {name: reference() for name, reference in _registry.get(token, {}).items()}


def _check_splits(splits: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the splits of a mapping that are not None, each of which has to be a dataset."""
    datasets = {str(name): dataset for name, dataset in splits.items() if dataset is not None}
    others = [name for name, dataset in datasets.items() if isinstance(dataset, Mapping) or not holds_data(dataset)]
    if others or not datasets:
        raise UserError(
            f"A mapping of splits holds only datasets, and this one has {first_few(others) or 'none'}. "
            "Give {'train': train_set, 'val': val_set}, or beside other settings, {'dataset': splits, 'limit_val': 9}."
        )
    for dataset in datasets.values():
        _check_dataset(dataset)
    return datasets


def _check_dataset(dataset: Any) -> None:
    """Refuse anything but a map-style dataset."""
    from torch.utils.data import DataLoader, IterableDataset

    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise UserError(
            "Pass the DataLoader's dataset, loader.dataset, with no transform. "
            "vitpe makes its own batches, since it cuts each size from the images themselves."
        )
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or (holds_data(dataset) and not is_indexed):
        raise UserError(
            f"{kind} is read from start to end, and vitpe reads images by their index. Pass a map-style Dataset, "
            "with __len__ and __getitem__, or the path of the images or of their shards."
        )
    if not holds_data(dataset):
        raise UserError(
            f"The data cannot be a {kind}. Pass a path, a dataset's name, a torch Dataset of (image, label), "
            "or {'train': train_set, 'val': val_set}."
        )


def _is_plain_value(value: Any) -> bool:
    """Return whether a value is text, a list or an array, which can be indexed without being a dataset."""
    return isinstance(value, str | bytes | os.PathLike | list | tuple | set | range) or hasattr(value, "tolist")
