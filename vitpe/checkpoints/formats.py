"""The formats that a model is exported to."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from vitpe.checkpoints import onnx_writer, timm_writer, transformers_writer
from vitpe.errors import UserError, did_you_mean
from vitpe.model.vit import ViT


class Format(NamedTuple):
    """One format.

    Attributes:
        runner: The library that opens it.
        files: What it may write. The first shows that a folder is whole.
        require: Refuses a model that it cannot hold.
        run: Opens a folder as its user will, and gives its outputs for normalised images.
        example: Python that uses the folder of that name.
    """

    name: str
    runner: str
    files: tuple[str, ...]
    require: Callable[[ViT], None]
    write: Callable[[ViT, Path], None]
    run: Callable[[Path, Tensor], Tensor]
    example: Callable[[ViT, str], str]


TIMM = Format(
    "timm",
    "stock timm",
    timm_writer.FILES,
    timm_writer.require_exportable,
    timm_writer.write_timm_folder,
    timm_writer.run_in_timm,
    timm_writer.timm_example,
)
ONNX = Format(
    "onnx",
    "onnxruntime",
    onnx_writer.FILES,
    onnx_writer.require_onnx,
    onnx_writer.write_onnx,
    onnx_writer.run_in_onnxruntime,
    onnx_writer.onnx_example,
)
TRANSFORMERS = Format(
    "transformers",
    "transformers",
    transformers_writer.FILES,
    transformers_writer.require_transformers,
    transformers_writer.write_transformers_folder,
    transformers_writer.run_in_transformers,
    transformers_writer.transformers_example,
)
_FORMATS = {each.name: each for each in (TIMM, ONNX, TRANSFORMERS)}


def format_named(name: str) -> Format:
    if name not in _FORMATS:
        raise UserError(
            f"vitpe cannot export to '{name}'.{did_you_mean(name, _FORMATS)} It writes {', '.join(_FORMATS)}."
        )
    return _FORMATS[name]
