"""What the jobs take: a model or a SOURCE, and a datamodule, a path or `data` settings."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from vitpe.checkpoints.head_classes import describe_head
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.data.config import PREPROCESSING_KEYS, PreprocessingConfig
from vitpe.data.readers.dataset import locate
from vitpe.errors import UserError
from vitpe.model.config import Architecture
from vitpe.model.vit import ViT
from vitpe.settings import Settings, build, plain
from vitpe.sizes import SizeLike, parse_size

ModelLike = nn.Module | str | os.PathLike[str]


def open_source(
    given: ModelLike,
    architecture: Settings | None = None,
    data: Settings | None = None,
    native_size: SizeLike | None = None,
) -> Source:
    """A model in memory is copied, so that the job leaves its device, mode and weights alone.

    `architecture` describes a bare file, and the preprocessing keys of `data` replace the source's own.
    """
    if isinstance(given, str | os.PathLike):
        source = read_source(given, build(Architecture, architecture or {}))
    else:
        source = Source(copy.deepcopy(_vit_of(given)).float().eval().requires_grad_(), in_memory=True)
        describe_head(source, build(Architecture, architecture or {}))
    source.require_own_answers()
    model = source.model
    changes = {key: value for key, value in (data or {}).items() if key in PREPROCESSING_KEYS}
    if model.provenance.knows_preprocessing is False and not (changes.get("mean") and changes.get("std")):
        raise UserError(
            "The model was trained on a loader of your own, so how its images are normalised is not known. Set "
            "model.preprocessing = vitpe.Preprocessing(mean, std), or add --data.mean and --data.std."
        )
    size = model.size if native_size is None else parse_size(native_size)
    model.grid_at(size)
    preprocessing = build(PreprocessingConfig, changes).preprocessing(model.preprocessing)
    model.spec = replace(model.spec, size=size)
    model.preprocessing = preprocessing
    return source


def _vit_of(given: Any) -> ViT:
    """A Classifier stands for its model, and what torch.compile gave for the model inside."""
    model = getattr(given, "_orig_mod", given)
    model = model.model if hasattr(model, "averaged") else model
    if not isinstance(model, ViT):
        raise UserError(
            f"This takes a SOURCE or a model from vitpe.create_model or vitpe.load, not a {type(model).__name__}. "
            "For a timm model, save its state_dict and open that with vitpe.load(file, name=...)."
        )
    return model


def data_settings(data: Any) -> Settings:
    """Checked at once, before any model is downloaded."""
    if isinstance(data, str | os.PathLike):
        data = {"dataset": data}
    elif callable(getattr(data, "settings", None)):
        data = data.settings()
    elif not isinstance(data, Mapping | None):
        raise UserError(
            f"data is a folder, a data set's name or one of vitpe's datamodules, not a {type(data).__name__}. "
            "Each size is cut from the images themselves, which a loader has resized already."
        )
    settings = plain(dict(data or {}))
    if "dataset" in settings:
        locate(settings["dataset"], settings.get("root") or "")
    return settings
