"""Convert the weights of a transformers vision model to timm's keys, and find the timm architecture that holds them.

transformers has two layouts: one for ViT, DeiT, BEiT and DINOv2, and one for the image towers of CLIP and SigLIP.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
from torch import Tensor

from vitpe.checkpoints import native
from vitpe.checkpoints.convert import StateDict, rename_keys
from vitpe.checkpoints.source import blocks_to_meta
from vitpe.errors import UserError
from vitpe.models.config import PlainValue
from vitpe.models.timm_args import infer_mlp_ratio
from vitpe.sizes import Size, as_timm_arg, parse_size

# The `model_type`s that have an image tower, each with the word for it in timm's names.
TOWER_FAMILIES = {"clip": "clip", "clip_vision_model": "clip", "siglip": "siglip", "siglip_vision_model": "siglip"}
# The name for a user's head on a tower's pooled output. "classifier" would mean a head on the mean patch.
POOLED_HEAD = "pooled_head"

_DEFAULT_HIDDEN_SIZE = 768
# transformers' activations that timm calls by another name.
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python": "gelu",
    "hardswish": "hard_swish",
    "linear": "identity",
}


@dataclass
class ConvertedModel:
    """A transformers model in timm's terms.

    Attributes:
        name: The timm architecture.
        args: Its arguments.
        state: The tensors, under timm's keys.
        is_projection: The head gives features, and not classes.
        dropped: The keys of the tensors that the image model does not use.
        custom_head_keys: The keys of a classifier that was left out, because it is not one linear layer.
        notes: What had to be assumed.
    """

    name: str
    args: dict[str, PlainValue]
    state: StateDict
    is_projection: bool = False
    dropped: list[str] = field(default_factory=list)
    custom_head_keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def patch(self) -> Size:
        """The patch size."""
        patch_size: Any = self.args["patch_size"]
        return parse_size(patch_size)


def convert_to_timm(
    state: Mapping[str, Tensor], config: Mapping[str, Any], *, origin: object, without_blocks: bool
) -> ConvertedModel:
    """Convert a transformers model.

    Args:
        state: The tensors, under transformers' keys.
        config: The content of config.json, or for CLIP and SigLIP what `image_tower_config` makes of it.
        origin: What messages call the model.
        without_blocks: As for `read_source`.
    """
    state, custom_head_keys = _unwrap_classifier(state)
    convert = _convert_tower if config["model_type"] in TOWER_FAMILIES else _convert_vit
    converted = convert(state, config)
    converted.custom_head_keys = custom_head_keys
    if "pos_embed" not in converted.state:
        raise UserError(f"{origin} holds no position embedding under the names that transformers uses.")
    if without_blocks:  # Before the layers are fused, which would read them.
        converted.state = blocks_to_meta(converted.state)
    _fuse_qkv(converted.state)
    _fuse_swiglu(converted.state)
    converted.args = _timm_args(config, converted.state) | converted.args
    return converted


def rename_rules(config: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the rules that give a layer one name, whichever version of transformers saved it."""
    return _TOWER_RENAMES if config["model_type"] in TOWER_FAMILIES else _VIT_RENAMES


def _unwrap_classifier(state: Mapping[str, Tensor]) -> tuple[StateDict, list[str]]:
    """Unwrap a classifier that is one linear layer inside a module. Leave any other out, and return its keys too."""
    nested_keys = [key for key in state if key.startswith("classifier.") and key.count(".") > 1]
    layers = {key.rpartition(".")[0] for key in nested_keys}
    if len(layers) == 1 and any(state[key].ndim == 2 for key in nested_keys):
        return rename_keys(state, {r"^classifier\..*\.": "classifier."}), []
    return {key: tensor for key, tensor in state.items() if key not in nested_keys}, nested_keys


def _fuse_qkv(state: StateDict) -> None:
    """Join each block's query, key and value layers into timm's `qkv`, in place."""
    for name in [name for name in state if ".attn.query." in name]:
        query = state.pop(name)
        key = state.pop(name.replace("query", "key"), None)
        value = state.pop(name.replace("query", "value"), None)
        if key is None and query.ndim == 1:  # BEiT's keys have no bias.
            key = torch.zeros_like(query)
        if key is not None and value is not None:
            state[name.replace("query", "qkv")] = torch.cat([query, key, value])


def _fuse_swiglu(state: StateDict) -> None:
    """Join each SwiGLU's two input layers into timm's `fc1`, in place."""
    for name in [name for name in state if ".mlp.gate_proj." in name]:
        gate = state.pop(name)
        up = state.pop(name.replace("gate_proj", "up_proj"))
        state[name.replace("gate_proj", "fc1")] = torch.cat([gate, up])


def _timm_args(config: Mapping[str, Any], state: StateDict) -> dict[str, PlainValue]:
    """Return the arguments that every family takes: the dimensions and the activation."""
    hidden_dim, embed_dim = state["blocks.0.mlp.fc1.weight"].shape
    args: dict[str, PlainValue] = {
        "patch_size": as_timm_arg(parse_size(config.get("patch_size", 16))),
        "embed_dim": embed_dim,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "mlp_ratio": infer_mlp_ratio(hidden_dim, embed_dim),
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
    }
    activation = config.get("hidden_act", "gelu")
    # timm's towers differ in their activation, so theirs is always stated.
    needs_activation = activation != "gelu" or config["model_type"] in TOWER_FAMILIES
    if needs_activation and not config.get("use_swiglu_ffn"):
        args["act_layer"] = _ACTIVATIONS.get(activation, activation)
    if "reg_token" in state:
        args["reg_tokens"] = state["reg_token"].shape[1]
    return args


# ViT, DeiT, BEiT and DINOv2

_VIT_TIMM_NAMES = {
    "vit": "vit_base_patch16_224",
    "beit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_base_patch14_dinov2",
    "dinov2_with_registers": "vit_base_patch14_reg4_dinov2",
}
_VIT_SIZE_NAMES = {192: "tiny", 384: "small", 1024: "large"}
# For the keys of transformers 4, which save_pretrained still writes, and those of version 5.
_VIT_RENAMES = {
    r"^(vit|deit|beit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.distillation_token": "dist_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"attention\.(attention\.query|q_proj)": "attn.query",
    r"attention\.(attention\.key|k_proj)": "attn.key",
    r"attention\.(attention\.value|v_proj)": "attn.value",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out|mlp\.down_proj": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"lambda_(\d)": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"^pooler\.layernorm": "fc_norm",
    r"^cls_classifier": "head",
    r"^distillation_classifier": "head_dist",
}


def _convert_vit(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> ConvertedModel:
    """Convert all but the layers that have to be fused."""
    model_type = config["model_type"]
    state = rename_keys(stored, _VIT_RENAMES)
    args: dict[str, PlainValue] = {}
    if model_type == "beit" and "fc_norm.weight" in state:
        args["global_pool"] = "avg"
    if model_type == "beit" and "blocks.0.ls1.gamma" in state:
        args["init_values"] = 1.0
    if model_type == "dinov2_with_registers":
        # timm gives prefix tokens no rows when there are registers, so the class token's row is added to that token.
        state["cls_token"] = state["cls_token"].float() + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    _convert_classifier(state, model_type)
    return ConvertedModel(_vit_timm_name(config), args, state)


def _vit_timm_name(config: Mapping[str, Any]) -> str:
    """Return the timm architecture for a config.

    Every dimension is passed as an argument, so but for giant's SwiGLU, the size in the name is only for people.
    """
    if config.get("use_swiglu_ffn"):
        size_name = "giant"
    else:
        size_name = _VIT_SIZE_NAMES.get(config.get("hidden_size", _DEFAULT_HIDDEN_SIZE), "base")
    base_name = _VIT_TIMM_NAMES[config["model_type"]]
    sized_name = base_name.replace("base", size_name)
    return sized_name if timm.is_model(sized_name) else base_name


def _convert_classifier(state: StateDict, model_type: str) -> None:
    """Make transformers' `classifier` timm's `head`, in place."""
    for parameter in ("weight", "bias"):
        tensor = state.pop(f"classifier.{parameter}", None)
        if tensor is None:
            continue
        if model_type == "deit":  # timm's distilled model averages two heads, and this one has a single head.
            state[f"head.{parameter}"] = 2 * tensor
            state[f"head_dist.{parameter}"] = torch.zeros_like(tensor)
        else:
            state[f"head.{parameter}"] = tensor
    if model_type.startswith("dinov2") and "head.weight" in state:
        # It reads the class token and the mean patch. An export's has zeros for the mean patch, and so fits timm.
        embed_dim = state["cls_token"].shape[-1]
        if not state["head.weight"][:, embed_dim:].any():
            state["head.weight"] = state["head.weight"][:, :embed_dim]


# The image towers of CLIP and SigLIP

# A config.json may leave out what has its default value.
_TOWER_DEFAULTS = {
    "clip": {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip": {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
_WHOLE_MODEL_SETTINGS = ("model_type", "architectures", "id2label", "problem_type", native.KEY)
_TOWER_SIZE_NAMES = {1024: "large", 1152: "so400m", 1280: "huge"}
_TOWER_UNUSED_KEYS = r"text_model\.|text_projection\.|logit_scale|logit_bias|.*position_ids"
# transformers' classifiers read the mean patch: CLIP's before the last norm, and SigLIP's without the attention pool.
_MEAN_POOL_UNUSED_KEYS = {"clip": r"(vision_model\.)?post_layernorm\.", "siglip": r"(vision_model\.)?head\."}
_MEAN_POOL_ARGS: dict[str, dict[str, PlainValue]] = {
    "clip": {"global_pool": "avg", "final_norm": False},
    "siglip": {"global_pool": "avg", "fc_norm": False},
}
_TOWER_RENAMES = {
    r"^vision_model\.": "",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.class_embedding": "cls_token",
    r"^pre_layrnorm": "norm_pre",
    r"^encoder\.layers\.": "blocks.",
    r"self_attn\.q_proj": "attn.query",
    r"self_attn\.k_proj": "attn.key",
    r"self_attn\.v_proj": "attn.value",
    r"self_attn\.out_proj": "attn.proj",
    r"layer_norm(\d)": r"norm\1",
    r"^post_layernorm": "norm",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.": "attn_pool.",
    rf"^(visual_projection|classifier|{POOLED_HEAD})": "head",
}


def image_tower_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a CLIP's or a SigLIP's image tower, with the whole model's type and class names."""
    model_type = config["model_type"]
    tower_config = config
    if not model_type.endswith("_vision_model"):
        tower_config = config.get("vision_config_dict") or config.get("vision_config") or {}
    whole_model = {key: config[key] for key in _WHOLE_MODEL_SETTINGS if key in config}
    return _TOWER_DEFAULTS[TOWER_FAMILIES[model_type]] | dict(tower_config) | whole_model


def _convert_tower(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> ConvertedModel:
    """Convert all but the layers that have to be fused, and drop the text tower."""
    family = TOWER_FAMILIES[config["model_type"]]
    is_classifier = "classifier.weight" in stored or "ForImageClassification" in str(config.get("architectures"))
    lacks_attention_pool = family == "siglip" and not is_classifier and not config.get("vision_use_head", True)

    args: dict[str, PlainValue] = {}
    unused_keys = _TOWER_UNUSED_KEYS
    if is_classifier or lacks_attention_pool:
        args = _MEAN_POOL_ARGS[family]
        unused_keys = f"{_TOWER_UNUSED_KEYS}|{_MEAN_POOL_UNUSED_KEYS[family]}"
    dropped = [key for key in stored if re.match(unused_keys, key)]
    state = rename_keys({key: tensor for key, tensor in stored.items() if key not in dropped}, _TOWER_RENAMES)

    for key in ("pos_embed", "cls_token"):
        if key in state:
            state[key] = state[key].reshape(1, -1, state[key].shape[-1])
    for parameter in ("weight", "bias"):
        qkv = state.pop(f"attn_pool.attention.in_proj_{parameter}", None)
        if qkv is not None:
            query, key_value = qkv.tensor_split([len(qkv) // 3])
            state[f"attn_pool.q.{parameter}"] = query
            state[f"attn_pool.kv.{parameter}"] = key_value
    is_projection = "visual_projection.weight" in stored
    if is_projection:
        state["head.bias"] = state["head.weight"].new_zeros(len(state["head.weight"]))

    converted = ConvertedModel(_tower_timm_name(family, config), args, state, is_projection, dropped)
    if lacks_attention_pool:
        converted.notes.append("It has no attention pool, so its output is the mean patch.")
    return converted


def _tower_timm_name(family: str, config: Mapping[str, Any]) -> str:
    """Return the timm architecture for a tower.

    The family brings the layer norms' epsilon, which no argument can. The size in the name is only for people.
    """
    size_name = _TOWER_SIZE_NAMES.get(config.get("hidden_size", _DEFAULT_HIDDEN_SIZE), "base")
    names = timm.list_models(f"vit_{size_name}_patch{config['patch_size']}_{family}_[0-9][0-9][0-9]")
    return names[0] if names else f"vit_base_patch16_{family}_224"
