"""Train Vision Transformers, move them to another resolution, and load them into stock timm.

The names in `__all__` and `vitpe.position` are the public interface; everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitpe.checkpoints.tables import load_table
    from vitpe.data.datamodule import ImageDataModule
    from vitpe.data.named_datamodules import CIFAR10DataModule, CIFAR100DataModule, ImageNetDataModule
    from vitpe.position import resize_table
    from vitpe.preprocessing import Preprocessing
    from vitpe.training.classifier import Classifier
    from vitpe.workflows.adapt import adapt
    from vitpe.workflows.create import create_model
    from vitpe.workflows.evaluate import evaluate
    from vitpe.workflows.export import export, to_timm
    from vitpe.workflows.load import load
    from vitpe.workflows.train import finetune, train

__all__ = [
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "Classifier",
    "ImageDataModule",
    "ImageNetDataModule",
    "Preprocessing",
    "adapt",
    "create_model",
    "evaluate",
    "export",
    "finetune",
    "load",
    "load_table",
    "resize_table",
    "to_timm",
    "train",
]

# Imported on first use, so that `vitpe --help` does not wait for torch.
_HOMES = {
    "checkpoints.tables": ["load_table"],
    "data.datamodule": ["ImageDataModule"],
    "data.named_datamodules": ["CIFAR10DataModule", "CIFAR100DataModule", "ImageNetDataModule"],
    "position": ["resize_table"],
    "preprocessing": ["Preprocessing"],
    "training.classifier": ["Classifier"],
    "workflows.adapt": ["adapt"],
    "workflows.create": ["create_model"],
    "workflows.evaluate": ["evaluate"],
    "workflows.export": ["export", "to_timm"],
    "workflows.load": ["load"],
    "workflows.train": ["finetune", "train"],
}


def __getattr__(name: str) -> Any:
    if name == "position":
        return import_module("vitpe.position")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"vitpe.{home}"), name)
    raise AttributeError(f"module 'vitpe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "position"]
