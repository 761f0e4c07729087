"""`vitpe.create_model`: the model that training starts from, new or from a SOURCE. Runs make theirs here too."""

import logging
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_pretrained_cfg

from vitpe.checkpoints.load import ModelLike, read_source
from vitpe.checkpoints.source import Source
from vitpe.config.resolve import model_settings
from vitpe.data.classes import placeholder_names
from vitpe.data.config import PreprocessingConfig
from vitpe.data.split import Split
from vitpe.errors import UserError, require_range
from vitpe.evaluation.auto import ResizePlanner
from vitpe.models.backbone import check_architecture, default_position_settings
from vitpe.models.config import SCHEME_KEYS, TRAINING_ARGS, Architecture, ModelConfig
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.resize import ResizeSpec, resize_model, set_patch_size, with_preprocessing
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, SizeLike, format_grid, format_size, parse_size
from vitpe.utils.hardware import Hardware
from vitpe.utils.settings import Settings, build_config, deep_merge

logger = logging.getLogger(__name__)

# The keywords of `create_model` that belong to a config's `model` section. All others go to timm.
_MODEL_KEYS = {field.name for field in fields(ModelConfig)} - {"name", "args", "grid"}
# Those of them that say how to read a SOURCE.
_SOURCE_KEYS = ("weights", "base", "classes", "multi_label")


def create_model(
    name: ModelLike,
    pretrained: bool = False,
    *,
    size: SizeLike | None = None,
    num_classes: int | None = None,
    method: str | None = None,
    **keys: Any,
) -> ViT:
    """Create a model to train, on the CPU and in training mode.

    Args:
        name: A timm ViT's name. With `pretrained`, any SOURCE, or a model, which is copied.
        pretrained: Start from the SOURCE's weights.
        size: 224, "224x320" or (224, 320). By default, the architecture's or the SOURCE's own.
        num_classes: Outputs of the head, or 0 for features. A SOURCE with another count gets a new head.
        method: How a SOURCE's table is resized for `size`. By default, auto.
        keys: Keys of a config's `model` section, such as `position="learned_2d"`. Others go to timm.
    """
    require_range("num_classes", num_classes, 0)
    channels = build_config(PreprocessingConfig, {"channels": keys.pop("in_chans", None)})
    overrides = {key: value for key, value in keys.items() if key in _MODEL_KEYS}
    overrides["args"] = {key: value for key, value in keys.items() if key not in _MODEL_KEYS}
    if pretrained:
        return _create_pretrained(name, size, num_classes, method, channels, overrides)
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"To start from the weights of a {type(name).__name__}, add pretrained=True.")
    name = os.fspath(name)
    if method or "/" in name or (Path(name).exists() and not timm.is_model(name)):
        raise UserError(f"To start from the weights of {name}, add pretrained=True.")

    config = build_config(ModelConfig, default_position_settings(name) | overrides | {"name": name})
    check_architecture(name, config.args)
    timm_cfg = get_pretrained_cfg(name)
    if num_classes is None:
        num_classes = timm_cfg.num_classes
    spec = new_spec(config, parse_size(size or timm_cfg.input_size[1:]), channels.preprocessing(Preprocessing()))
    model = new_model(replace(spec, classes=placeholder_names(num_classes)), config)
    model.provenance = replace(model.provenance, knows_preprocessing=None)
    return model


def _create_pretrained(
    name: ModelLike,
    size: SizeLike | None,
    num_classes: int | None,
    method: str | None,
    channels: PreprocessingConfig,
    overrides: Settings,
) -> ViT:
    architecture = build_config(Architecture, {key: overrides[key] for key in _SOURCE_KEYS if key in overrides})
    source = read_source(name, architecture)
    spec = source.model.spec
    new_classes = None
    if num_classes is None or num_classes == len(spec.classes) == spec.outputs > 0:
        source.require_same_outputs()
    else:
        new_classes = placeholder_names(num_classes)
        source.model.spec = replace(spec, preprocessing=spec.preprocessing.with_default_decoding())

    config = build_config(ModelConfig, deep_merge(model_settings(spec), overrides))
    new_size = prepare_source(source, config, size, method, channels.preprocessing(source.model.preprocessing))
    cpu = Hardware(torch.device("cpu"), torch.float32)
    model, _ = model_from_source(source, config, new_size, method, new_classes, cpu)
    if new_classes is not None and (num_classes or spec.outputs):
        source.reinitialized.append(f"the head ({num_classes} classes)")
    logger.info(source.report())
    return model.train()


def new_spec(config: ModelConfig, size: Size, preprocessing: Preprocessing) -> ModelSpec:
    """Return the spec of a model with random weights and no classes yet."""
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
    """Build a model with random weights, initialised as the config says."""
    model = ViT(
        spec, table_init=config.table_init, table_scale=config.table_scale, relative_scale=config.relative_scale
    )
    if config.mlp_init == "fan_in":
        model.adapter.init_mlp_fan_in()
    return model


def prepare_source(
    source: Source, config: ModelConfig, size: SizeLike | None, method: str | None, preprocessing: Preprocessing
) -> Size:
    """Give a source's model its new channels and patch size, in place, and check the rest of the config against it.

    Returns:
        The size to fine-tune at.
    """
    if preprocessing.channels != source.model.channels:
        source.resized.append(f"the first kernel ({source.model.channels} channels to {preprocessing.channels})")
    model = with_preprocessing(source.model, preprocessing)
    source.model = model
    _require_same_architecture(config, model.spec)
    new_size = model.size if size is None else parse_size(size)

    # A hybrid's patch_size counts its stem's cells, so the argument is compared as well as the patch.
    patch_size: Any = config.args.get("patch_size")
    if patch_size not in (None, model.spec.args.get("patch_size")) and parse_size(patch_size) != model.patch:
        patch = parse_size(patch_size)
        source.resized.append(f"the patch kernel ({format_size(model.patch)} to {format_size(patch)})")
        set_patch_size(model, patch)
    model.grid_at(new_size)
    if method in ("patch", "rescale"):
        raise UserError(f"A fine-tune cannot start by '{method}'. For a new patch, set model.args.patch_size.")
    return new_size


def model_from_source(
    source: Source,
    config: ModelConfig,
    size: Size,
    method: str | None,
    new_classes: tuple[str, ...] | None,
    hardware: Hardware,
    calibration: Split | None = None,
) -> tuple[ViT, ResizeSpec]:
    """Copy a source's model for fine-tuning, with timm's norm epsilon so that it exports exactly.

    Args:
        source: From `prepare_source`. What is resized is added to its report.
        config: Its dropout rates are used.
        size: The copy's native size.
        method: How the table is resized. None is auto.
        new_classes: The classes of a new head, which starts at zero. None keeps the source's head.
        hardware: Where auto calibrates, and where the copy is.
        calibration: The images on which auto calibrates.

    Returns:
        The copy, and how it was resized.
    """
    original = source.model.to(hardware.device)
    resize = ResizePlanner(original, hardware, calibration).plan(size, method)
    resized = resize_model(original, resize)
    if original.position and resized.position and original.position.grid != resized.position.grid:
        grids = f"{format_grid(original.position.grid)} to {format_grid(resized.position.grid)}"
        source.resized.append(f"the table ({grids}, {resize})")

    dropout = {key: value for key, value in config.timm_args().items() if key in TRAINING_ARGS}
    spec = replace(resized.spec, args=resized.spec.args | dropout, norm_eps=None)
    if new_classes is not None:
        spec = spec.with_new_head(new_classes)
    model = ViT(spec, weight_init="skip")
    state_dict = resized.state_dict()
    if new_classes is not None:
        # At zero, a new head sends the features no noise while it finds its first direction.
        head_ids = {id(parameter) for parameter, role in parameters_with_roles(model) if role.in_head}
        for name, parameter in model.named_parameters():
            if id(parameter) in head_ids:
                state_dict[name] = torch.zeros_like(parameter)
        state_dict = {name: state_dict[name] for name in model.state_dict()}
    model.load_state_dict(state_dict)
    model.provenance = original.provenance
    return model.to(resized.device).eval(), resize


def _require_same_architecture(config: ModelConfig, spec: ModelSpec) -> None:
    """Refuse a `model` section that differs from the source in anything but the patch size and dropout."""
    comparisons: list[tuple[str, Any, Any]] = [
        ("name", (config.name or spec.name).partition(".")[0], spec.name.partition(".")[0])
    ]
    comparisons += [(key, getattr(config, key), getattr(spec, key)) for key in SCHEME_KEYS]
    for key, value in config.args.items():
        if key not in ("patch_size", *TRAINING_ARGS):
            comparisons.append((f"args.{key}", value, spec.args.get(key)))
    for key, requested, actual in comparisons:
        if requested != actual:
            raise UserError(
                f"model.{key} is {requested}, but the source's is {'the default' if actual is None else actual}. "
                "A fine-tune keeps the source's architecture, apart from the patch size and dropout, so leave that "
                "key out."
            )
