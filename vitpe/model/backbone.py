"""timm's VisionTransformer, built from a name and plain arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

import timm
from timm.models import VisionTransformer, split_model_name_tag

from vitpe.errors import UserError, did_you_mean, first_line, require_range
from vitpe.sizes import Size

_FAMILIES = ["vision_transformer", "vision_transformer_hybrid", "deit", "vitamin"]
_WINDOWED = ("swin", "sam", "hiera", "win", "maxvit", "maxxvit", "davit", "gcvit", "cswin", "tiny_vit")
MAX_DEPTH = 1_024
# Arguments of timm's that vitpe sets itself, each with the cure.
RESERVED_ARGS = {
    "img_size": "Set size instead.",
    "num_classes": "The classes come from the data.",
    "pos_embed": "Set model.position instead.",
    "in_chans": "Every image is read as RGB.",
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


def check_architecture(name: str, args: Mapping[str, Any]) -> None:
    architecture = split_model_name_tag(name)[0]
    known = timm.list_models(module=_FAMILIES)
    if architecture not in known:
        if not timm.is_model(architecture):
            raise UserError(
                f"timm has no model '{name}'.{did_you_mean(architecture, known)} timm.list_models('vit_*') lists them."
            )
        refuse_windowed(architecture)
        raise UserError(f"{name} is not a timm VisionTransformer. Choose one, such as vit_small_patch16_224.")
    if isinstance(depth := args.get("depth"), int):
        require_range("model.args.depth", depth, 1, MAX_DEPTH)
    accepted = inspect.signature(VisionTransformer).parameters
    for key in args:
        if key in RESERVED_ARGS:
            raise UserError(f"model.args.{key} cannot be set. {RESERVED_ARGS[key]}")
        if key not in accepted:
            raise UserError(f"Unknown key model.args.{key}.{did_you_mean(key, accepted)}")


def create_backbone(name: str, args: Mapping[str, Any], size: Size, classes: int, **extra: Any) -> VisionTransformer:
    check_architecture(name, args)
    # timm reads a list as one value, where it would unpack a tuple.
    kwargs = {key: tuple(value) if isinstance(value, list) else value for key, value in args.items()}
    try:
        return timm.create_model(name, img_size=size, num_classes=classes, **kwargs | extra)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} with model.args {dict(args)}: {first_line(error)}") from error
