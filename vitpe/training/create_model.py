"""`vitpe.create_model`: the model that training starts from, new or moved from a SOURCE. Runs make theirs here too."""

import logging
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg

from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.source import Source
from vitpe.config.resolve import model_settings
from vitpe.data.class_map import unnamed
from vitpe.data.config import PreprocessingConfig
from vitpe.data.split import Split
from vitpe.errors import UserError, require_range
from vitpe.evaluation.auto import ResizePlanner
from vitpe.models.backbone import check_architecture, usual_scheme
from vitpe.models.config import SCHEME_KEYS, TRAINING_ARGS, Architecture, ModelConfig
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.resize import ResizeSpec, change_patch, resize_model, with_preprocessing
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, SizeLike, format_grid, format_size, parse_size
from vitpe.utils.hardware import Hardware
from vitpe.utils.settings import build_config, deep_merge

logger = logging.getLogger(__name__)

_MODEL_KEYS = {field.name for field in fields(ModelConfig)} - {"name", "args", "grid"}
_SOURCE_KEYS = ("weights", "base", "classes", "multi_label")


def create_model(
    name: str | os.PathLike[str],
    pretrained: bool = False,
    *,
    size: SizeLike | None = None,
    num_classes: int | None = None,
    method: str | None = None,
    **keys: Any,
) -> ViT:
    """A model to train, on the CPU and in training mode.

    Args:
        name: A timm ViT's name. With `pretrained`, any SOURCE.
        pretrained: Start from the SOURCE's weights.
        size: 224, "224x320" or (224, 320). By default, the architecture's or the SOURCE's own.
        num_classes: Outputs of the head, or 0 for features. A SOURCE with another count gets a new head.
        method: How a SOURCE's table is moved to `size`. By default, auto.
        keys: Keys of a config's `model` section, such as `position="learned_2d"`. Others go to timm.
    """
    name = os.fspath(name)
    require_range("num_classes", num_classes, 0)
    reading = build_config(PreprocessingConfig, {"channels": keys.pop("in_chans", None)})
    said = {key: value for key, value in keys.items() if key in _MODEL_KEYS}
    said["args"] = {key: value for key, value in keys.items() if key not in _MODEL_KEYS}
    if not pretrained:
        if method or "/" in name or (Path(name).exists() and not timm.is_model(name)):
            raise UserError(f"To start from the weights of {name}, add pretrained=True.")
        config = build_config(ModelConfig, usual_scheme(name) | said | {"name": name})
        check_architecture(name, config.args)
        usual = get_pretrained_cfg(name)
        spec = new_spec(config, parse_size(size or usual.input_size[1:]), reading.preprocessing(Preprocessing()))
        model = new_model(
            replace(spec, classes=unnamed(usual.num_classes if num_classes is None else num_classes)), config
        )
        model.provenance = replace(model.provenance, knows_preprocessing=None)
        return model

    source = read_source(name, build_config(Architecture, {key: keys[key] for key in _SOURCE_KEYS if key in keys}))
    old = source.model
    keeps_head = num_classes is None or (num_classes == old.num_classes == old.spec.outputs > 0)
    if keeps_head:
        source.require_own_answers()
    else:
        old.spec = replace(old.spec, preprocessing=old.preprocessing.with_default_decoding())
    config = build_config(ModelConfig, deep_merge(model_settings(source.model.spec), said))
    new_size = check_move(source, config, size, method, reading.preprocessing(source.model.preprocessing))
    hardware = Hardware(torch.device("cpu"), torch.float32)
    model, _ = moved_model(
        source, config, new_size, method, None if keeps_head else unnamed(num_classes or 0), hardware
    )
    if not keeps_head and (num_classes or old.spec.outputs):
        source.reinitialised.append(f"the head ({num_classes} classes)")
    logger.info(source.report())
    return model.train()


def new_spec(config: ModelConfig, size: Size, preprocessing: Preprocessing) -> ModelSpec:
    if config.weights is not None:
        raise UserError(
            "model.weights chooses among a SOURCE's weights. To start from one, use finetune or pretrained."
        )
    for key in _SOURCE_KEYS:
        if getattr(config, key) is not None:
            raise UserError(
                f"model.{key} describes a SOURCE. A new model takes its classes from the data, so leave it out."
            )
    scheme = {key: getattr(config, key) for key in SCHEME_KEYS}
    return ModelSpec(config.name or "", size, config.timm_args(), preprocessing=preprocessing, **scheme)


def new_model(spec: ModelSpec, config: ModelConfig) -> ViT:
    model = ViT(
        spec, table_init=config.table_init, table_scale=config.table_scale, relative_scale=config.relative_scale
    )
    if config.mlp_init == "fan_in":
        model.adapter.start_mlps_at_unit_gain()
    return model


def check_move(
    source: Source, config: ModelConfig, size: SizeLike | None, method: str | None, preprocessing: Preprocessing
) -> Size:
    """Give the source its new preprocessing and patch, and find mistakes before any data is read. Gives the size."""
    if preprocessing.channels != source.model.channels:
        source.resized.append(f"the first kernel ({source.model.channels} channels to {preprocessing.channels})")
    model = source.model = with_preprocessing(source.model, preprocessing)
    _check_same_architecture(config, model.spec)
    new_size = model.size if size is None else parse_size(size)
    wanted: Any = config.args.get("patch_size")
    # A hybrid's patch_size counts its stem's cells, so the argument is compared as well as the patch.
    if wanted not in (None, model.spec.args.get("patch_size")) and parse_size(wanted) != model.patch:
        source.resized.append(f"the patch kernel ({format_size(model.patch)} to {format_size(parse_size(wanted))})")
        change_patch(model, parse_size(wanted))
    model.grid_at(new_size)
    if method in ("patch", "rescale"):
        raise UserError(f"A fine-tune cannot start by '{method}'. For a new patch, set model.args.patch_size.")
    return new_size


def moved_model(
    source: Source,
    config: ModelConfig,
    size: Size,
    method: str | None,
    new_classes: tuple[str, ...] | None,
    hardware: Hardware,
    calibration: Split | None = None,
) -> tuple[ViT, ResizeSpec]:
    """A copy at `size`, with the config's dropout, and with timm's norm epsilon so that it exports exactly."""
    old = source.model.to(hardware.device)
    move = ResizePlanner(old, hardware, calibration).plan(size, method)
    moved = resize_model(old, move)
    if old.position and moved.position and old.position.grid != moved.position.grid:
        source.resized.append(
            f"the table ({format_grid(old.position.grid)} to {format_grid(moved.position.grid)}, {move})"
        )
    dropout = {key: value for key, value in config.timm_args().items() if key in TRAINING_ARGS}
    spec = replace(moved.spec, args=moved.spec.args | dropout, norm_eps=None)
    if new_classes is not None:
        spec = spec.with_new_head(new_classes)
    model, state = ViT(spec, weight_init="skip"), moved.state_dict()
    if new_classes is not None:
        # At zero, a new head sends the features no noise while it finds its first direction.
        head = {id(parameter) for parameter, role in parameters_with_roles(model) if role.in_head}
        zeros = {key: torch.zeros_like(value) for key, value in model.named_parameters() if id(value) in head}
        state = {key: zeros[key] if key in zeros else state[key] for key in model.state_dict()}
    model.load_state_dict(state)
    model.provenance = old.provenance
    return model.to(moved.device).eval(), move


def _check_same_architecture(config: ModelConfig, spec: ModelSpec) -> None:
    asked: dict[str, Any] = {"name": (config.name or spec.name).partition(".")[0]}
    asked |= {key: getattr(config, key) for key in SCHEME_KEYS}
    asked |= {f"args.{key}": value for key, value in config.args.items() if key not in ("patch_size", *TRAINING_ARGS)}
    own: dict[str, Any] = {"name": spec.name.partition(".")[0]} | {key: getattr(spec, key) for key in SCHEME_KEYS}
    own |= {f"args.{key}": value for key, value in spec.args.items()}
    for key, value in asked.items():
        if value != own.get(key):
            raise UserError(
                f"model.{key} is {value}, but the source's is {own.get(key, 'the default')}. A fine-tune keeps the "
                "source's architecture, apart from the patch size and dropout, so leave that key out."
            )
