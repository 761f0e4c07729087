"""Train Vision Transformers, move them to another resolution, and load them into stock timm.

The names in `__all__` and `vitpe.position` are the public interface; everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vitpe.checkpoints.source import load
    from vitpe.checkpoints.tables import load_table
    from vitpe.position import resize_table
    from vitpe.workflows.export import to_timm

__all__ = ["load", "load_table", "resize_table", "to_timm"]

# Imported on first use, so that `vitpe --help` does not wait for torch.
_HOMES = {
    "load": "vitpe.checkpoints.source",
    "load_table": "vitpe.checkpoints.tables",
    "resize_table": "vitpe.position",
    "to_timm": "vitpe.workflows.export",
}


def __getattr__(name: str) -> Any:
    if name == "position":
        return import_module("vitpe.position")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'vitpe' has no attribute {name!r}")
