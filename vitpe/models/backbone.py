"""A timm model, built from a name and plain arguments."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.models import split_model_name_tag

from vitpe.errors import UserError, did_you_mean, first_line, require_range
from vitpe.models.adapter import Adapter
from vitpe.models.adapters import ADAPTERS, VisionTransformerAdapter
from vitpe.sizes import Size, parse_size

_WINDOWED = ("swin", "sam", "hiera", "win", "maxvit", "maxxvit", "davit", "gcvit", "cswin", "tiny_vit")
MAX_DEPTH = 1_024
# Arguments of timm's that vitpe sets itself, each with the cure.
_RESERVED_ARGS = {
    "img_size": "Set size instead.",
    "num_classes": "The classes come from the data.",
    "pos_embed": "Set model.position instead.",
    "in_chans": "Set data.channels instead.",
    "dynamic_img_size": "Every vitpe model takes any multiple of its patch.",
    "dynamic_img_pad": "Sizes must be multiples of the patch.",
    "device": "The device is chosen when the model runs.",
    "dtype": "The precision is chosen when the model runs.",
}


def is_windowed(name: str) -> bool:
    """Whether a timm model or class name belongs to a family that attends within windows."""
    return any(word.startswith(_WINDOWED) for word in (name.lower(), *name.lower().split("_")))


def refuse_windowed(name: str) -> None:
    if is_windowed(name):
        raise UserError(
            f"{name} attends within windows. Stretching its position table breaks the table's periodic pattern, "
            "so vitpe takes only models with global attention, such as vit_small_patch16_224."
        )


def adapter_for(name: str) -> type[Adapter]:
    architecture = split_model_name_tag(name)[0]
    for adapter in ADAPTERS:
        if timm.models.is_model_in_modules(architecture, adapter.modules):
            return adapter
    if not timm.is_model(architecture):
        known = timm.list_models(module=[module for adapter in ADAPTERS for module in adapter.modules])
        raise UserError(
            f"timm has no model '{name}'.{did_you_mean(architecture, known)} timm.list_models('vit_*') lists them."
        )
    refuse_windowed(architecture)
    classes = ", ".join(adapter.timm_class.__name__ for adapter in ADAPTERS[:-1])
    raise UserError(
        f"{name} is not a timm {classes} or {ADAPTERS[-1].timm_class.__name__}. "
        "Choose one, such as vit_small_patch16_224."
    )


def reserved_args(name: str) -> dict[str, str]:
    return {**_RESERVED_ARGS, **adapter_for(name).reserved_args}


def check_architecture(name: str, args: Mapping[str, Any]) -> None:
    reserved, accepted = reserved_args(name), adapter_for(name).accepted_args()
    if isinstance(depth := args.get("depth"), int):
        require_range("model.args.depth", depth, 1, MAX_DEPTH)
    if isinstance(heads := args.get("num_heads"), int) and (heads < 1 or heads is True):
        raise UserError(f"model.args.num_heads is {heads}, but must be a number from 1 up.")
    if args.get("patch_size") is not None:
        parse_size(args["patch_size"])
    for key in args:
        if key in reserved:
            raise UserError(f"model.args.{key} cannot be set. {reserved[key]}")
        if key not in accepted:
            raise UserError(f"Unknown key model.args.{key}.{did_you_mean(key, accepted)}")


def check_class(name: str, built: object) -> None:
    if not isinstance(built, adapter_for(name).timm_class):
        raise UserError(f"timm built {name} as a {type(built).__name__}, which it is not. Unset TIMM_USE_NAFLEX.")


def create_backbone(name: str, args: Mapping[str, Any], size: Size, classes: int, **extra: Any) -> Any:
    check_architecture(name, args)
    if not adapter_for(name).can_skip_init:
        extra.pop("weight_init", None)
    # timm reads a list as one value, where it would unpack a tuple.
    kwargs = {key: tuple(value) if isinstance(value, list) else value for key, value in {**args, **extra}.items()}
    try:
        built = timm.create_model(name, img_size=size, num_classes=classes, **kwargs)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} with model.args {dict(args)}: {first_line(error)}") from error
    check_class(name, built)
    return built


def usual_scheme(name: str | None) -> dict[str, Any]:
    """The settings of a new model's table that make it timm's architecture. DINOv3, for one, has none."""
    if name is None or adapter_for(name) is VisionTransformerAdapter:
        return {}
    with torch.device("meta"):
        layout = adapter_for(name).layout_of(create_backbone(name, {}, (224, 224), 0))
    return {"position": layout.position, "combine": layout.combine}
