"""`vitpe.load`: open a SOURCE as a model, and resize it if asked.

It is in this package because the default resizing method, `auto`, runs the model.
"""

import logging
import os
from collections.abc import Sequence

import torch

from vitpe.checkpoints.load import ModelLike, read_source
from vitpe.evaluation.auto import ResizePlanner
from vitpe.models.config import Architecture, PlainValue
from vitpe.models.resize import resize_model
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, format_grid, format_size, parse_size
from vitpe.utils.hardware import Hardware
from vitpe.utils.settings import to_jsonable

logger = logging.getLogger(__name__)


def load(
    source: ModelLike,
    *,
    size: SizeLike | None = None,
    method: str | None = None,
    name: str | None = None,
    args: dict[str, PlainValue] | None = None,
    grid: SizeLike | None = None,
    weights: str | None = None,
    base: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    multi_label: bool | None = None,
) -> ViT:
    """Open a model, on the CPU and in eval mode. It takes normalised NCHW images at any multiple of its patch.

    Args:
        source: A run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id or folder. Or a
            timm model, a vitpe model or a state dict, which is copied.
        size: A new native size, for which the table is resampled once and for all.
        method: With `size`, a resampling convention, "auto" or "patch". By default, "auto".
        name: The timm architecture, for a file of weights that does not describe itself.
        args: timm's arguments for that architecture.
        grid: The grid of that file's table, if it is not square.
        weights: Which of a file's sets of weights to take, such as "last", "ema", "teacher" or "student".
        base: The model that training started from, for a PEFT adapter or a file with transformers' keys.
        classes: The classes of the head, in its order: a list, or a file of them. `[]` drops the head.
        multi_label: Whether each output has a sigmoid of its own, for a source that does not say.
    """
    grid_text = None if grid is None else format_grid(parse_size(grid))
    head_settings = to_jsonable({"base": base, "classes": classes, "multi_label": multi_label})
    architecture = Architecture(name, args or {}, grid_text, weights, **head_settings)
    loaded = read_source(source, architecture)
    loaded.require_same_outputs()
    loaded.model.cpu()
    logger.info(loaded.report())
    if size is None and method is None:
        return loaded.model

    planner = ResizePlanner(loaded.model, Hardware(torch.device("cpu"), torch.float32))
    resize = planner.plan_new_size(size, method)
    logger.info(f"Size {format_size(resize.size)}: {resize}.")
    return resize_model(loaded.model, resize)
