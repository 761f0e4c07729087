"""The export formats: which files each one has, and which functions check and write it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vitpe.checkpoints.folder import ADAPTER_CONFIG
from vitpe.errors import UserError, did_you_mean
from vitpe.exporters import onnx, timm, transformers
from vitpe.models.vit import ViT
from vitpe.utils.run_folder import LAST


class ExportFormat(NamedTuple):
    """A format that `export` can write.

    Attributes:
        name: The value of `--format`.
        runtime: The library that runs the export, as messages name it.
        files: The files that it may write. The first reaches the folder last, and so marks a complete export.
        check_support: Raises a `UserError` for a model that the format cannot hold.
        write: Writes a supported model into a folder.
        includes_preprocessing: Whether the export takes a decoded image of any size, and gives probabilities.
    """

    name: str
    runtime: str
    files: tuple[str, ...]
    check_support: Callable[[ViT], None]
    write: Callable[[ViT, Path], None]
    includes_preprocessing: bool = False


TIMM = ExportFormat(
    name="timm",
    runtime="stock timm",
    files=timm.TIMM_FILES,
    check_support=timm.check_timm_support,
    write=timm.write_timm,
)
ONNX = ExportFormat(
    name="onnx",
    runtime="onnxruntime",
    files=onnx.ONNX_FILES,
    check_support=onnx.check_onnx_support,
    write=onnx.write_onnx,
)
ONNX_WITH_PREPROCESSING = ONNX._replace(
    check_support=onnx.check_onnx_preprocessing_support,
    write=onnx.write_onnx_with_preprocessing,
    includes_preprocessing=True,
)
TRANSFORMERS = ExportFormat(
    name="transformers",
    runtime="transformers",
    files=transformers.TRANSFORMERS_FILES,
    check_support=transformers.check_transformers_support,
    write=transformers.write_transformers,
)
_FORMATS = {export_format.name: export_format for export_format in (TIMM, ONNX, TRANSFORMERS)}

# The files that show a folder to hold a model. It has one model card, so it may hold no second model, in any format.
# A run's checkpoint is one of them, since it would be loaded in place of an export beside it.
MODEL_FILES = tuple(dict.fromkeys([*TIMM.files, *ONNX.files, *TRANSFORMERS.files, ADAPTER_CONFIG, LAST]))


def get_format(name: str, with_preprocessing: bool = False) -> ExportFormat:
    """Return the format that `--format` and `--with_preprocessing` select."""
    if name not in _FORMATS:
        raise UserError(
            f"vitpe cannot export to '{name}'.{did_you_mean(name, _FORMATS)} It writes {', '.join(_FORMATS)}."
        )
    if not with_preprocessing:
        return _FORMATS[name]
    if name != ONNX.name:
        raise UserError("--with_preprocessing puts the resizing into an ONNX graph. Add --format onnx.")
    return ONNX_WITH_PREPROCESSING
