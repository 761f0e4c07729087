"""Read from a timm model's layers the arguments that would build it again.

timm's classes name some arguments differently. Each function reads all the names, and returns those of the model's
class. A value is right wherever the class has such an argument, but an architecture may have layers that no plain
argument chooses, so compare with a stock model before relying on one.
"""

from typing import Any

from timm.layers import GluMlp, RmsNorm, SwiGLU, get_act_layer
from timm.models.eva import EvaBlock
from torch import nn

from vitpe.models.adapters import count_attention_heads, get_prefix_tokens
from vitpe.models.backbone import adapter_for_model
from vitpe.models.config import PlainValue
from vitpe.sizes import as_timm_arg, parse_size

Args = dict[str, PlainValue]

_ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "relu6", "leaky_relu", "silu", "mish", "elu", "hard_swish")
# Any value above zero builds the layer scales. Their weights are loaded afterwards.
_LAYER_SCALE_INIT = 1e-5


def read_args(timm_model: Any) -> Args:
    """Return every argument that the layers show, apart from those of the input and the position embedding."""
    args = _embedding_args(timm_model) | _block_args(timm_model) | {"drop_rate": timm_model.head_drop.p}
    return _accepted(timm_model, args) | read_depth_args(timm_model) | read_pool_args(timm_model)


def read_depth_args(timm_model: Any) -> Args:
    """Return the arguments that change when the last blocks are removed."""
    blocks = timm_model.blocks
    # The rate of stochastic depth grows linearly, up to the last block's.
    drop_path_rates = [layer.drop_prob for layer in blocks[-1].modules() if hasattr(layer, "drop_prob")]
    args: Args = {"depth": len(blocks), "drop_path_rate": max(drop_path_rates, default=0.0)}
    if all(isinstance(block, EvaBlock) and hasattr(block.attn, "num_kv_heads") for block in blocks):
        args["num_kv_heads"] = [block.attn.num_kv_heads for block in blocks]
    return args


def read_pool_args(timm_model: Any) -> Args:
    """Return the arguments that choose the pool, and the norms before and after it."""
    has_norm = _is_present(timm_model.norm)
    has_fc_norm = _is_present(timm_model.fc_norm)
    args: Args = {
        "global_pool": timm_model.global_pool,
        "pool_include_prefix": getattr(timm_model, "pool_include_prefix", False),
        "final_norm": has_norm or has_fc_norm,
        "fc_norm": has_fc_norm,
        "use_post_transformer_norm": has_norm,
        "use_fc_norm": has_fc_norm,
    }
    return _accepted(timm_model, args)


def infer_mlp_ratio(hidden_dim: int, embed_dim: int) -> float:
    """Return the `mlp_ratio` from which timm gets that hidden width."""
    ratio = hidden_dim / embed_dim
    if int(embed_dim * ratio) == hidden_dim:
        return ratio
    # timm truncates the product, which can fall one short.
    return (hidden_dim + 0.5) / embed_dim


def _embedding_args(timm_model: Any) -> Args:
    # A NaFlexVit keeps in `embeds` what the other classes keep in `patch_embed` and in themselves.
    embeds = getattr(timm_model, "embeds", timm_model)
    patch_layer = getattr(embeds, "patch_embed", embeds)
    tokens = get_prefix_tokens(embeds)
    num_registers = tokens["reg_token"].shape[1] if "reg_token" in tokens else 0
    has_pre_norm = _is_present(timm_model.norm_pre)
    rope = getattr(timm_model, "rope", None)
    args: Args = {
        "patch_size": as_timm_arg(parse_size(patch_layer.patch_size)),
        "embed_dim": timm_model.embed_dim,
        "class_token": "cls_token" in tokens,
        "reg_tokens": num_registers,
        "num_reg_tokens": num_registers,
        "no_embed_class": getattr(timm_model, "no_embed_class", False),
        "pos_embed_ar_preserving": getattr(embeds, "pos_embed_ar_preserving", False),
        "use_rot_pos_emb": rope is not None,
        "pre_norm": has_pre_norm,
        "use_pre_transformer_norm": has_pre_norm,
        "pos_drop_rate": embeds.pos_drop.p,
        "patch_drop_rate": getattr(timm_model.patch_drop, "prob", 0.0),
    }
    if getattr(rope, "ref_feat_shape", None):
        args["ref_feat_shape"] = list(timm_model.rope.ref_feat_shape)
    return args


def _block_args(timm_model: Any) -> Args:
    block = timm_model.blocks[0]
    layers = {name: layer for name, layer in block.named_modules() if _is_present(layer)}
    parameters = dict(block.named_parameters()).keys()
    has_layer_scale = bool(parameters & {"ls1.gamma", "gamma_1"})
    args: Args = {
        "num_heads": count_attention_heads(timm_model),
        "qkv_bias": bool(parameters & {"attn.qkv.bias", "attn.q_proj.bias", "attn.q_bias"}),
        "qkv_fused": "attn.qkv" in layers,
        "qk_norm": "attn.q_norm" in layers,
        "proj_bias": "attn.proj.bias" in parameters,
        **dict.fromkeys(("scale_attn_norm", "scale_attn_inner", "scale_attn_inner_norm"), "attn.norm" in layers),
        **dict.fromkeys(("scale_mlp_norm", "scale_mlp"), "mlp.norm" in layers),
        "swiglu_mlp": isinstance(block, EvaBlock) and isinstance(block.mlp, GluMlp | SwiGLU),
        "init_values": _LAYER_SCALE_INIT if has_layer_scale else 0.0,
        "attn_drop_rate": getattr(layers.get("attn.attn_drop"), "p", 0.0),
        "proj_drop_rate": getattr(layers.get("attn.proj_drop"), "p", 0.0),
        "act_layer": _activation_name(layers.get("mlp.act")),
        "norm_layer": _norm_name(layers.get("norm1")),
    }
    # A gate that is packed into the first matrix counts towards the ratio, except in Eva's blocks.
    if "mlp.fc1" in layers and not isinstance(block, EvaBlock):
        args["mlp_ratio"] = infer_mlp_ratio(block.mlp.fc1.weight.shape[0], timm_model.embed_dim)
    elif "mlp.fc2" in layers:
        args["mlp_ratio"] = infer_mlp_ratio(block.mlp.fc2.weight.shape[1], timm_model.embed_dim)
    return args


def _activation_name(layer: nn.Module | None) -> str | None:
    if isinstance(layer, nn.GELU):
        return "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    return next((name for name in _ACTIVATIONS if type(layer) is get_act_layer(name)), None)


def _norm_name(layer: nn.Module | None) -> str | None:
    if isinstance(layer, nn.LayerNorm):
        return "layernorm"
    if isinstance(layer, RmsNorm | nn.RMSNorm):
        return "rmsnorm"
    return None


def _is_present(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Identity)


def _accepted(timm_model: Any, args: Args) -> Args:
    """Return those of `args` that could be read, and that the model's class takes."""
    accepted = adapter_for_model(timm_model).accepted_args()
    return {key: value for key, value in args.items() if key in accepted and value is not None}
