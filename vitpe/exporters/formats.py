"""The formats that a model is exported to."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vitpe.checkpoints.lora import ADAPTER_CONFIG
from vitpe.errors import UserError, did_you_mean
from vitpe.exporters import onnx_writer, timm_writer, transformers_writer
from vitpe.models.vit import ViT


class Format(NamedTuple):
    """One format.

    Attributes:
        runner: The library that opens it.
        files: What it may write. The first shows that a folder is whole.
        require: Refuses a model that it cannot hold.
        takes_images: Its input is a decoded image of any size, and its output is probabilities.
    """

    name: str
    runner: str
    files: tuple[str, ...]
    require: Callable[[ViT], None]
    write: Callable[[ViT, Path], None]
    takes_images: bool = False


TIMM = Format("timm", "stock timm", timm_writer.FILES, timm_writer.require_exportable, timm_writer.write_timm_folder)
ONNX = Format("onnx", "onnxruntime", onnx_writer.FILES, onnx_writer.require_onnx, onnx_writer.write_onnx)
TRANSFORMERS = Format(
    "transformers",
    "transformers",
    transformers_writer.FILES,
    transformers_writer.require_transformers,
    transformers_writer.write_transformers_folder,
)
_ONNX_WITH_PREPROCESSING = ONNX._replace(
    require=onnx_writer.require_onnx_with_preprocessing,
    write=onnx_writer.write_onnx_with_preprocessing,
    takes_images=True,
)
_FORMATS = {each.name: each for each in (TIMM, ONNX, TRANSFORMERS)}
# A folder has one model card, so it may hold no other model, in any format.
MODEL_FILES = (*dict.fromkeys(name for each in _FORMATS.values() for name in each.files), ADAPTER_CONFIG)


def format_named(name: str, with_preprocessing: bool = False) -> Format:
    if name not in _FORMATS:
        raise UserError(
            f"vitpe cannot export to '{name}'.{did_you_mean(name, _FORMATS)} It writes {', '.join(_FORMATS)}."
        )
    if with_preprocessing and name != ONNX.name:
        raise UserError("--with_preprocessing puts the resizing into an ONNX graph. Add --format onnx.")
    return _ONNX_WITH_PREPROCESSING if with_preprocessing else _FORMATS[name]
