"""Plain timm models: building one from a name and arguments, and finding the position embedding in one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import timm
import torch
from timm.models import split_model_name_tag
from timm.models.naflexvit import NaFlexVit
from torch import Tensor, nn

from vitpe.errors import UserError, did_you_mean, first_line, require_range
from vitpe.models.adapters import PREFIX_TOKENS, Adapter, EvaAdapter, VisionTransformerAdapter
from vitpe.models.naflex import NaFlexAdapter
from vitpe.sizes import Size, parse_size

ADAPTERS: tuple[type[Adapter], ...] = (VisionTransformerAdapter, EvaAdapter, NaFlexAdapter)
MAX_DEPTH = 1_024

# How the names of timm's families with windowed attention begin.
_WINDOWED_FAMILIES = ("swin", "sam", "hiera", "win", "maxvit", "maxxvit", "davit", "gcvit", "cswin", "tiny_vit")
# timm's arguments that vitpe sets itself, each with a hint on what to do instead.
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


def create_backbone(name: str, args: Mapping[str, Any], size: Size, num_classes: int, **extra_args: Any) -> Any:
    """Build a timm model with random weights, and report whatever timm refuses as a `UserError`.

    Args:
        name: A timm architecture that has an adapter.
        args: The user's `model.args`, which are checked.
        size: The image size.
        num_classes: The outputs of the head, or 0 for no head.
        extra_args: Arguments that vitpe sets, which override `args` and are not checked. `weight_init` is dropped
            for a class that cannot skip its initialisation.
    """
    check_architecture(name, args)
    if not adapter_for(name).can_skip_init:
        extra_args.pop("weight_init", None)
    # timm reads a list as one value, where it would unpack a tuple.
    kwargs = {key: tuple(value) if isinstance(value, list) else value for key, value in {**args, **extra_args}.items()}
    try:
        backbone = timm.create_model(name, img_size=size, num_classes=num_classes, **kwargs)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"timm cannot build {name} with model.args {dict(args)}: {first_line(error)}") from error
    check_timm_class(name, backbone)
    return backbone


def adapter_for(name: str) -> type[Adapter]:
    """Return the adapter class for a timm model name, or refuse a model that has none."""
    architecture, _ = split_model_name_tag(name)
    for adapter in ADAPTERS:
        if timm.models.is_model_in_modules(architecture, adapter.timm_modules):
            return adapter
    if not timm.is_model(architecture):
        supported = timm.list_models(module=[module for adapter in ADAPTERS for module in adapter.timm_modules])
        raise UserError(
            f"timm has no model '{name}'.{did_you_mean(architecture, supported)} timm.list_models('vit_*') lists them."
        )
    refuse_windowed(architecture)
    raise _unsupported_model_error(name)


def adapter_for_model(timm_model: nn.Module) -> type[Adapter]:
    """Return the adapter class for a timm model, or refuse a module that has none."""
    for adapter in ADAPTERS:
        if isinstance(timm_model, adapter.timm_class):
            return adapter
    name = timm_model_name(timm_model)
    refuse_windowed(name)
    class_name = type(timm_model).__name__
    raise _unsupported_model_error(name if name == class_name else f"This {class_name} ({name})")


def _unsupported_model_error(name: str) -> UserError:
    class_names = [adapter.timm_class.__name__ for adapter in ADAPTERS]
    return UserError(
        f"{name} is not a timm {', '.join(class_names[:-1])} or {class_names[-1]}. "
        "Choose one, such as vit_small_patch16_224."
    )


def reserved_args(name: str) -> dict[str, str]:
    """Return the architecture's arguments that vitpe sets itself, each with a hint on what to do instead."""
    return {**_RESERVED_ARGS, **adapter_for(name).reserved_args}


def default_position_settings(name: str | None) -> dict[str, Any]:
    """Return the `model` settings that give a new model the table of timm's architecture. DINOv3, for one, has none."""
    if name is None or adapter_for(name) is VisionTransformerAdapter:
        return {}
    with torch.device("meta"):
        stock = create_backbone(name, {}, size=(224, 224), num_classes=0)
        layout = adapter_for(name).read_layout(stock)
    return {"position": layout.position, "combine": layout.combine}


def check_architecture(name: str, args: Mapping[str, Any]) -> None:
    """Refuse an unsupported model name, and `model.args` that are out of range, reserved or unknown."""
    reserved = reserved_args(name)
    accepted = adapter_for(name).accepted_args()
    depth = args.get("depth")
    if isinstance(depth, int):
        require_range("model.args.depth", depth, 1, MAX_DEPTH)
    num_heads = args.get("num_heads")
    if isinstance(num_heads, int) and (num_heads < 1 or num_heads is True):
        raise UserError(f"model.args.num_heads is {num_heads}, but must be a number from 1 up.")
    if args.get("patch_size") is not None:
        parse_size(args["patch_size"])
    for key in args:
        if key in reserved:
            raise UserError(f"model.args.{key} cannot be set. {reserved[key]}")
        if key not in accepted:
            raise UserError(f"Unknown key model.args.{key}.{did_you_mean(key, accepted)}")


def check_timm_class(name: str, timm_model: object) -> None:
    """Refuse a model that timm built as another class than its name's, as it does if TIMM_USE_NAFLEX is set."""
    if not isinstance(timm_model, adapter_for(name).timm_class):
        raise UserError(f"timm built {name} as a {type(timm_model).__name__}, which it is not. Unset TIMM_USE_NAFLEX.")


def refuse_windowed(name: str) -> None:
    """Refuse a model name or class name that belongs to a family with windowed attention."""
    candidates = [name.lower(), *name.lower().split("_")]
    if any(candidate.startswith(_WINDOWED_FAMILIES) for candidate in candidates):
        raise UserError(
            f"{name} attends within windows. Stretching its position embedding breaks its periodic pattern, "
            "so vitpe takes only models with global attention, such as vit_small_patch16_224."
        )


class PosEmbedTable(NamedTuple):
    """A position embedding in timm's layout, with what `load_table` needs to resample it.

    Attributes:
        rows: `[1, num_prefix_rows + H*W, D]`.
        grid: `(H, W)`.
        prefix_names: The token that each prefix row belongs to, as `prefix_row_names` names it.
        method: The resampling convention.
    """

    rows: Tensor
    grid: Size
    prefix_names: list[str]
    method: str


def get_pos_embed_table(timm_model: Any) -> PosEmbedTable:
    """Return the table of any timm model with global attention, even one of a class that has no adapter."""
    table = get_pos_embed_parameter(timm_model).detach()
    if isinstance(timm_model, NaFlexVit):
        # It stores [1, H, W, D], with no prefix rows.
        method = NaFlexAdapter.read_layout(timm_model).method
        return PosEmbedTable(table.flatten(1, 2), (table.shape[1], table.shape[2]), [], method)

    patch_embed = getattr(timm_model, "patch_embed", None)
    grid = getattr(patch_embed, "grid_size", None)
    token_names = prefix_row_names(dict(timm_model.named_parameters(recurse=False)))
    if table.ndim == 3 and grid is not None:
        num_prefix_rows = table.shape[1] - grid[0] * grid[1]
        if 0 <= num_prefix_rows <= len(token_names):
            return PosEmbedTable(table, parse_size(grid), token_names[:num_prefix_rows], "timm")
    raise UserError(
        f"{timm_model_name(timm_model)} does not keep one table on its patch grid, so there is nowhere to load one."
    )


def get_pos_embed_parameter(timm_model: Any) -> nn.Parameter:
    """Return a timm model's `pos_embed` parameter, or refuse a model that has none or has windowed attention."""
    refuse_windowed(timm_model_name(timm_model))
    module = getattr(timm_model, "embeds", timm_model)
    parameter = getattr(module, "pos_embed", None)
    if not isinstance(parameter, nn.Parameter):
        raise UserError(f"{timm_model_name(timm_model)} has no learned absolute position embedding (pos_embed).")
    return parameter


def prefix_row_names(tensors: dict[str, Any]) -> list[str]:
    """Name each prefix token in a state dict, in order: "cls_token 0", "reg_token 0", "reg_token 1" and so on.

    Exported tables store these names.
    """
    return [f"{name} {index}" for name in PREFIX_TOKENS if name in tensors for index in range(tensors[name].shape[1])]


def timm_model_name(timm_model: nn.Module) -> str:
    """Return a timm model's architecture name or, if it has none, the name of its class."""
    return getattr(timm_model, "pretrained_cfg", {}).get("architecture") or type(timm_model).__name__
