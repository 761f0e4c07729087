"""What torch.compile, FSDP and activation checkpointing add to a weight's name."""

import re
from typing import Any, Literal, NamedTuple

from timm.models import group_parameters
from torch import Tensor, nn

from vitpe.models.adapter import PREFIX_TOKENS, classifiers
from vitpe.models.vit import ViT

_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


Kind = Literal["position", "token", "norm", "layer_scale", "vector", "matrix", "undecayed"]
_PATCH_KERNELS = ("patch_embed.proj.weight", "embeds.proj.weight")
_LAYER_SCALES = ("gamma", "gamma_1", "gamma_2")


class Role(NamedTuple):
    """Only a `matrix` gets weight decay.

    Attributes:
        depth: Levels below the head, which is at 0. The embeddings are deepest.
        hidden_matrices: How many matrices between hidden layers it stacks: three for queries, keys and values.
    """

    kind: Kind
    depth: int = 0
    in_head: bool = False
    hidden_matrices: int = 0


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """By name, for a vitpe model or any other. One that is not timm's has a single level."""
    if not isinstance(model, ViT):
        return _roles(model, model.group_matcher() if hasattr(model, "group_matcher") else None)  # type: ignore[operator]
    inner = _roles(model.backbone, model.adapter.levels())
    position = Role("position", max(role.depth for role in inner.values()))
    # Learned rotary frequencies are position too.
    inner = {name: role for name, role in inner.items() if not name.startswith("rope.")}
    return {name: inner.get(name.removeprefix("backbone."), position) for name, _ in model.named_parameters()}


def parameters_with_roles(model: nn.Module) -> list[tuple[Tensor, Role]]:
    return [(model.get_parameter(name), role) for name, role in parameter_roles(model).items()]


def _roles(model: Any, matcher: Any) -> dict[str, Role]:
    levels = group_parameters(model, matcher, reverse=True) if matcher else {}
    top = max(levels.values(), default=0)
    undecayed = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    heads = classifiers(model) if hasattr(model, "get_classifier") else ()
    in_head = {id(parameter) for head in heads for parameter in head.parameters()}
    roles = {}
    for name, parameter in model.named_parameters():
        level = levels.get(name, top)
        # The patch kernel's inputs are strongly correlated, so it gains as the hidden matrices do.
        hidden = (0 < level < top and parameter.ndim == 2) or name in _PATCH_KERNELS
        stacked = 3 if name.endswith("qkv.weight") and len(parameter) % 3 == 0 else 1
        kind = _kind(name, parameter, name in undecayed)
        roles[name] = Role(kind, top - level, id(parameter) in in_head, stacked * hidden)
    return roles


def _kind(name: str, parameter: Tensor, undecayed: bool) -> Kind:
    if name.removeprefix("embeds.") in PREFIX_TOKENS:
        return "token"
    if parameter.ndim > 1:
        # An attention pool's query is a token in all but name, and timm's list leaves it out.
        return "undecayed" if undecayed or name.endswith("latent") else "matrix"
    return "norm" if "norm" in name.rpartition(".")[0] else "layer_scale" if name.endswith(_LAYER_SCALES) else "vector"
