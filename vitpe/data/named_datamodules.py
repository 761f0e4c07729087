"""Datamodules for the datasets that most people start with. Each takes `ImageDataModule`'s keywords too."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitpe.data.config import DataConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.readers.named import DOWNLOADS


class CIFAR10DataModule(ImageDataModule):
    """CIFAR-10, at 32 pixels unless a model or `size` says otherwise.

    It has no validation split, so the test split serves as both. To tune or stop early, add `holdout=0.1`.

    Args:
        root: Where torchvision's copy is, or is downloaded to. Or a copy as class folders, under train/ and test/.
    """

    default_size = 32
    _name = "cifar10"

    def __init__(self, root: str | os.PathLike[str] = DataConfig.root, **keys: Any) -> None:
        folder = Path(root).expanduser().absolute()
        is_local_copy = folder.name == DOWNLOADS[self._name].folder or (folder / "train").is_dir()
        super().__init__(folder if is_local_copy else self._name, root=folder, **keys)


class CIFAR100DataModule(CIFAR10DataModule):
    """CIFAR-100, with `CIFAR10DataModule`'s arguments."""

    _name = "cifar100"


class ImageNetDataModule(ImageDataModule):
    """A copy of ImageNet, which cannot be downloaded without an account.

    Args:
        root: The folder, in torchvision's layout, Kaggle's, or any other that `data.dataset` takes.
        classes: Keep only some: a count, which is drawn by `seed`, a list of WordNet ids, or a file of them.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        classes: int | Sequence[str] | str | os.PathLike[str] | None = None,
        **keys: Any,
    ) -> None:
        super().__init__(Path(root).expanduser().absolute(), classes=classes, **keys)
