"""Which of the transformers library's classes computes what a model does, and the model in that class's terms."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models import VisionTransformer
from torch import Tensor, nn

from vitpe.checkpoints.renaming import rename
from vitpe.errors import UserError
from vitpe.exporters.timm_writer import bake_any_head
from vitpe.models.attention import is_standard
from vitpe.models.vit import ViT
from vitpe.sizes import as_timm_arg

_ACTIVATIONS = {
    "GELU": "gelu",
    "GELUTanh": "gelu_pytorch_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
_CLASSES = {
    "vit": "ViT",
    "deit": "DeiT",
    "beit": "Beit",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
}
_SHARED_RENAMES = {
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^cls_token": "embeddings.cls_token",
    r"^dist_token": "embeddings.distillation_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^blocks\.": "encoder.layer.",
    r"attn\.proj": "attention.output.dense",
    r"attn\.": "attention.attention.",
    r"^norm\.": "layernorm.",
    r"^fc_norm": "pooler.layernorm",
}
_VIT_RENAMES = {
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
}


class Translated(NamedTuple):
    config: dict[str, Any]
    state: dict[str, Tensor]


def require_transformers_class(model: ViT) -> None:
    if model.relative is not None:
        raise _refusal(model, f"'{model.spec.relative}' in attention")
    if model.adapter.has_rotary:
        raise _refusal(model, "rotary positions")
    _kind_of(model, bake_any_head(model))


def translate(model: ViT) -> Translated:
    stock: Any = bake_any_head(model)
    kind, block, width = _kind_of(model, stock), stock.blocks[0], model.embed_dim
    state = {key: value.detach() for key, value in stock.state_dict().items()}
    heads = {key: state.pop(key) for key in list(state) if key.startswith("head")}
    state.setdefault("patch_embed.proj.bias", torch.zeros(width))
    rows, columns = model.grid_at(model.size)
    table = state.get("pos_embed", torch.zeros(1, rows * columns, width))
    state["pos_embed"] = F.pad(table, (0, 0, model.adapter.prefix + rows * columns - table.shape[1], 0))
    for number in range(len(stock.blocks)):
        _translate_block(state, f"blocks.{number}", kind)

    hidden = block.mlp.fc1.out_features
    config: dict[str, Any] = {
        "model_type": kind,
        "hidden_size": width,
        "num_hidden_layers": len(stock.blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": _ACTIVATIONS[type(block.mlp.act).__name__],
        "layer_norm_eps": block.norm1.eps,
        "num_channels": model.channels,
        "image_size": as_timm_arg(model.size),
        "patch_size": as_timm_arg(model.patch),
        "intermediate_size": hidden,
    }
    if kind == "beit":
        config |= {"use_absolute_position_embeddings": True, "use_mean_pooling": True, "layer_scale_init_value": 0.0}
    if kind == "dinov2_with_registers":
        # It gives registers no rows of the table.
        registers = model.adapter.prefix - 1
        state["reg_token"] = state["reg_token"] + state["pos_embed"][:, 1 : 1 + registers]
        state["pos_embed"] = torch.cat([state["pos_embed"][:, :1], state["pos_embed"][:, 1 + registers :]], dim=1)
        config["num_register_tokens"] = registers
    if kind.startswith("dinov2"):
        state["embeddings.mask_token"] = torch.zeros(1, width)
        config["mlp_ratio"] = config.pop("intermediate_size") // width
        if heads and not model.spec.concat_mean_patch:  # Its classifier also reads the mean patch.
            heads["head.weight"] = F.pad(heads["head.weight"], (0, width))
    state = rename(state, _SHARED_RENAMES | ({} if kind.startswith("dinov2") else _VIT_RENAMES))

    if not heads:
        return Translated(config | {"architectures": [f"{_CLASSES[kind]}Model"]}, state)
    names = {r"^head_dist": "distillation_classifier", r"^head": "cls_classifier" if kind == "deit" else "classifier"}
    task = "ForImageClassificationWithTeacher" if kind == "deit" else "ForImageClassification"
    state = {f"{kind}.{key}": value for key, value in state.items()} | rename(heads, names)
    return Translated(config | {"architectures": [_CLASSES[kind] + task]}, state)


def _translate_block(state: dict[str, Tensor], block: str, kind: str) -> None:
    for scale, layer in (("ls1", "attn.proj"), ("ls2", "mlp.fc2")):
        width = len(state[f"{block}.{layer}.weight"])
        gamma = state.pop(f"{block}.{scale}.gamma", torch.ones(width))
        state[f"{block}.{layer}.weight"] = state[f"{block}.{layer}.weight"] * gamma[:, None]
        state[f"{block}.{layer}.bias"] = state.get(f"{block}.{layer}.bias", torch.zeros(width)) * gamma
        if kind.startswith("dinov2"):
            state[f"{block}.layer_scale{scale[-1]}.lambda1"] = torch.ones(width)
    state.setdefault(f"{block}.mlp.fc1.bias", torch.zeros(len(state[f"{block}.mlp.fc1.weight"])))
    joint = {"weight": (weight := state.pop(f"{block}.attn.qkv.weight"))}
    joint["bias"] = state.pop(f"{block}.attn.qkv.bias", torch.zeros(len(weight)))
    for part, values in joint.items():
        for name, own in zip(("query", "key", "value"), values.chunk(3), strict=True):
            state[f"{block}.attn.{name}.{part}"] = own
    if kind == "beit":  # It has none, and a key's bias adds the same to every logit.
        del state[f"{block}.attn.key.bias"]


def _kind_of(model: ViT, stock: Any) -> str:
    if not isinstance(stock, VisionTransformer):
        raise _refusal(model, f"timm's {type(stock).__name__} layers")
    if not all(is_standard(block) and type(block.mlp) is Mlp for block in stock.blocks):
        raise _refusal(model, "gated, parallel or post-norm blocks")
    block, registers, by_mean = stock.blocks[0], stock.reg_token is not None, stock.global_pool == "avg"
    last_norm = stock.fc_norm if by_mean else stock.norm
    inner_norms = (block.attn.q_norm, block.attn.norm, block.mlp.norm, stock.norm_pre)
    obstacles = {
        "a convolutional stem": not model.adapter.has_plain_patches,
        "a pool that is neither the class token nor the mean patch": stock.global_pool not in ("token", "avg"),
        "no class token": stock.cls_token is None,
        "a projection in place of a classifier": model.spec.projection,
        "a norm before its blocks, or within their attention or MLP": any(map(_is_there, inner_norms)),
        "norms other than layer norms": not isinstance(block.norm1, nn.LayerNorm),
        f"the activation {type(block.mlp.act).__name__}": type(block.mlp.act).__name__ not in _ACTIVATIONS,
        "its last norm on the other side of the pool": not _is_there(last_norm),
        "a mean that includes the class token": by_mean and stock.pool_include_prefix,
        "a mean pool and a size that is not square": by_mean and len({*model.size}) + len({*model.patch}) > 2,
        "registers and a mean pool": registers and by_mean,
        "registers and a grid or patch that is not square": registers and len({*model.size}) + len({*model.patch}) > 2,
        "DINOv2's classifier and a grid that is not square": model.spec.concat_mean_patch and len({*model.size}) > 1,
        "registers and an MLP ratio that is not whole": registers and block.mlp.fc1.out_features % model.embed_dim,
    }
    if found := [words for words, stands in obstacles.items() if stands]:
        raise _refusal(model, found[0])
    if hasattr(stock, "dist_token"):
        return "deit"
    if registers:
        return "dinov2_with_registers"
    if model.spec.concat_mean_patch:
        return "dinov2"
    return "beit" if by_mean else "vit"


def _is_there(module: nn.Module) -> bool:
    return not isinstance(module, nn.Identity)


def _refusal(model: ViT, part: str) -> UserError:
    return UserError(
        f"This {model.spec.name} has {part}, which transformers' ViT, DeiT, BEiT and DINOv2 cannot hold. "
        "Export it with --format onnx."
    )
