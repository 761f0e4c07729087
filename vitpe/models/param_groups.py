"""The role of each parameter, from which optimisers build their groups and fine-tunes choose what to train."""

import re
from typing import Any, Literal, NamedTuple

from timm.models import group_parameters
from torch import Tensor, nn

from vitpe.models.adapters import PREFIX_TOKENS, get_classifiers
from vitpe.models.vit import ViT

ParamKind = Literal["position", "token", "norm", "layer_scale", "vector", "matrix", "undecayed"]

_PATCH_EMBED_WEIGHTS = ("patch_embed.proj.weight", "embeds.proj.weight")
_LAYER_SCALE_NAMES = ("gamma", "gamma_1", "gamma_2")
_WRAPPER_PREFIX = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class ParamRole(NamedTuple):
    """What an optimiser needs to know about a parameter.

    Attributes:
        kind: What the parameter is. Only a "matrix" gets weight decay.
        depth: Its number of layers below the head, for layer-wise learning rate decay. The embeddings are deepest.
        in_head: Whether it belongs to the classifier.
        num_hidden_matrices: How many hidden matrices it stacks, for Muon: 3 for queries, keys and values,
            and 0 for a parameter that is no such matrix.
    """

    kind: ParamKind
    depth: int = 0
    in_head: bool = False
    num_hidden_matrices: int = 0


def parameter_roles(model: nn.Module) -> dict[str, ParamRole]:
    """Return the role of each parameter of any model, by name. Without timm's `group_matcher`, all have depth 0."""
    if not isinstance(model, ViT):
        group_matcher = getattr(model, "group_matcher", None)
        return _module_roles(model, group_matcher() if group_matcher else None)

    backbone_roles = _module_roles(model.backbone, model.adapter.group_matcher())
    position_role = ParamRole("position", depth=max(role.depth for role in backbone_roles.values()))
    roles = {}
    for name, _ in model.named_parameters():
        backbone_name = name.removeprefix("backbone.")
        # Whatever is outside the backbone encodes position, and so do timm's learned rotary frequencies.
        if backbone_name not in backbone_roles or backbone_name.startswith("rope."):
            roles[name] = position_role
        else:
            roles[name] = backbone_roles[backbone_name]
    return roles


def parameters_with_roles(model: nn.Module) -> list[tuple[Tensor, ParamRole]]:
    """Return each parameter of a model together with its role."""
    return [(model.get_parameter(name), role) for name, role in parameter_roles(model).items()]


def unwrapped_name(name: str) -> str:
    """Return a parameter's name without the prefixes that torch.compile, FSDP and activation checkpointing add."""
    return _WRAPPER_PREFIX.sub("", name)


def _module_roles(module: Any, group_matcher: Any) -> dict[str, ParamRole]:
    """Return the roles of a module's parameters, using whatever parts of timm's model interface it has."""
    layer_ids = group_parameters(module, group_matcher, reverse=True) if group_matcher else {}
    head_layer_id = max(layer_ids.values(), default=0)
    no_weight_decay = module.no_weight_decay() if hasattr(module, "no_weight_decay") else ()
    heads = get_classifiers(module) if hasattr(module, "get_classifier") else ()
    head_parameter_ids = {id(parameter) for head in heads for parameter in head.parameters()}

    roles = {}
    for name, parameter in module.named_parameters():
        layer_id = layer_ids.get(name, head_layer_id)
        roles[name] = ParamRole(
            kind=_parameter_kind(name, parameter, skips_decay=name in no_weight_decay),
            depth=head_layer_id - layer_id,
            in_head=id(parameter) in head_parameter_ids,
            num_hidden_matrices=_count_hidden_matrices(name, parameter, in_block=0 < layer_id < head_layer_id),
        )
    return roles


def _parameter_kind(name: str, parameter: Tensor, skips_decay: bool) -> ParamKind:
    if name.removeprefix("embeds.") in PREFIX_TOKENS:
        return "token"
    if parameter.ndim > 1:
        # An attention pool's query is a token in all but name, and timm's `no_weight_decay` leaves it out.
        if skips_decay or name.endswith("latent"):
            return "undecayed"
        return "matrix"
    module_name = name.rpartition(".")[0]
    if "norm" in module_name:
        return "norm"
    if name.endswith(_LAYER_SCALE_NAMES):
        return "layer_scale"
    return "vector"


def _count_hidden_matrices(name: str, parameter: Tensor, in_block: bool) -> int:
    # The patch projection's inputs are strongly correlated, so it gains from Muon as the blocks' matrices do.
    is_hidden = (in_block and parameter.ndim == 2) or name in _PATCH_EMBED_WEIGHTS
    if not is_hidden:
        return 0
    if name.endswith("qkv.weight") and len(parameter) % 3 == 0:
        return 3
    return 1


def has_default_init(weight: Tensor) -> bool:
    """Return whether a weight is as `nn.Linear` makes it: uniform, up to one over the root of its input width."""
    magnitudes = weight.abs() * weight.shape[1] ** 0.5
    return bool(magnitudes.max() < 1.01 and (magnitudes.mean() - 0.5).abs() < 0.02)
