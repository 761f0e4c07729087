"""Train Vision Transformers, change their resolution, and load them into stock timm.

The names in `__all__` and `vitpe.position` are the public interface; everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitpe.utils.console import configure_logging

if TYPE_CHECKING:
    from vitpe.adaptation.adapt import adapt
    from vitpe.checkpoints.load import from_timm
    from vitpe.checkpoints.pos_embed import load_table
    from vitpe.data.datamodule import ImageDataModule
    from vitpe.data.named_datamodules import CIFAR10DataModule, CIFAR100DataModule, ImageNetDataModule
    from vitpe.evaluation.evaluate import evaluate
    from vitpe.evaluation.load import load
    from vitpe.evaluation.predict import predict
    from vitpe.exporters.export import export, to_timm
    from vitpe.position import resize_table
    from vitpe.preprocessing import Preprocessing
    from vitpe.training.classifier import Classifier
    from vitpe.training.create_model import create_model
    from vitpe.training.train import finetune, train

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
    "from_timm",
    "load",
    "load_table",
    "predict",
    "resize_table",
    "to_timm",
    "train",
]

# Imported on first use, so that `vitpe --help` does not wait for torch.
_MODULES = {
    "CIFAR10DataModule": "data.named_datamodules",
    "CIFAR100DataModule": "data.named_datamodules",
    "Classifier": "training.classifier",
    "ImageDataModule": "data.datamodule",
    "ImageNetDataModule": "data.named_datamodules",
    "Preprocessing": "preprocessing",
    "adapt": "adaptation.adapt",
    "create_model": "training.create_model",
    "evaluate": "evaluation.evaluate",
    "export": "exporters.export",
    "finetune": "training.train",
    "from_timm": "checkpoints.load",
    "load": "evaluation.load",
    "load_table": "checkpoints.pos_embed",
    "predict": "evaluation.predict",
    "resize_table": "position",
    "to_timm": "exporters.export",
    "train": "training.train",
}

configure_logging()


def __getattr__(name: str) -> Any:
    if name == "position":
        return import_module("vitpe.position")
    if name in _MODULES:
        return getattr(import_module(f"vitpe.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'vitpe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "position"]
