"""Hugging Face transformers' ViT, DeiT, DINOv2, CLIP and SigLIP, read without transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from vitpe.checkpoints import native
from vitpe.checkpoints.assemble import assemble_from_timm_keys, blocks_on_meta
from vitpe.checkpoints.files import read_folder_tensors
from vitpe.checkpoints.image_processor import read_image_processor
from vitpe.checkpoints.image_towers import TOWER_TYPES, read_tower, tower_config
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.renaming import Converted, rename
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError, check_format
from vitpe.model.backbone import refuse_windowed
from vitpe.model.config import Plain
from vitpe.model.spec import ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_size, parse_size

_HALF = (0.5, 0.5, 0.5)
_CLIP, _SIGLIP = Preprocessing(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD), Preprocessing(_HALF, _HALF, 1.0, "squash")
# Per model type: the resampling convention, and its image processor's defaults.
VISION_TYPES = {
    "vit": ("bicubic", Preprocessing(_HALF, _HALF, 1.0, "squash", "bilinear")),
    "deit": ("bicubic", Preprocessing(_HALF, _HALF, 0.875, "squash")),
    "dinov2": ("bicubic", Preprocessing(crop_pct=0.875)),
    "dinov2_with_registers": ("timm", Preprocessing(crop_pct=0.875)),
    **{kind: ("bicubic", _CLIP if family == "clip" else _SIGLIP) for kind, family in TOWER_TYPES.items()},
}
_TIMM_NAMES = {
    "vit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_base_patch14_dinov2",
    "dinov2_with_registers": "vit_base_patch14_reg4_dinov2",
}
_SIZE_WORDS = {192: "tiny", 384: "small", 1024: "large"}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_RENAMES = {
    r"^(vit|deit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.distillation_token": "dist_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    r"^cls_classifier": "head",
    r"^distillation_classifier": "head_dist",
}


def read_transformers(home: Path | str, config: Mapping[str, Any], without_blocks: bool) -> Source:
    kind = config["model_type"]
    if kind not in VISION_TYPES:
        refuse_windowed(kind)
        raise UserError(
            f"{home} is a transformers model of type '{kind}', and vitpe reads {', '.join(VISION_TYPES)}. "
            "For another ViT, give timm's name for it. Only inspect reads text models."
        )
    method, defaults = VISION_TYPES[kind]
    config = tower_config(config) if kind in TOWER_TYPES else config
    converted = (read_tower if kind in TOWER_TYPES else _read_vit)(read_folder_tensors(home), config)
    state, notes = blocks_on_meta(converted.state, without_blocks), converted.notes
    for key in [key for key in state if ".attn.query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    if "pos_embed" not in state:
        raise UserError(f"{home} holds no position table under the names that transformers uses.")

    stored_size, patch = parse_size(config.get("image_size", 224)), parse_size(config.get("patch_size", 16))
    processor = read_image_processor(home, defaults, stored_size, reads_text_too=kind in TOWER_TYPES)
    size, preprocessing = processor or (stored_size, defaults)
    if processor is None:
        notes.append(f"It has no preprocessor_config.json. Assumed: {defaults}.")
    if size[0] % patch[0] or size[1] % patch[1]:  # Such as SigLIP's 384 with a patch of 14.
        stated, size = size, (size[0] - size[0] % patch[0], size[1] - size[1] % patch[1])
        notes.append(f"Its size, {format_size(stated)}, is no multiple of its patch, so {format_size(size)} is used.")
    outputs = 0 if converted.projects else len(state.get("head.weight", ()))
    labels = config.get("id2label") or {}
    classes, descriptions = name_outputs(
        outputs, [labels.get(str(index), f"LABEL_{index}") for index in range(outputs)]
    )
    spec = ModelSpec(
        name=converted.name,
        args=_timm_args(config, state, patch) | converted.args,
        size=size,
        grid=(stored_size[0] // patch[0], stored_size[1] // patch[1]),
        method=method,
        preprocessing=preprocessing.with_channels(state["patch_embed.proj.weight"].shape[1]),
        classes=classes,
        projection=len(state["head.weight"]) if converted.projects else 0,
        descriptions=descriptions,
        norm_eps=config.get("layer_norm_eps", 1e-6 if kind.startswith("dinov2") else 1e-12),
    )
    source = assemble_from_timm_keys(spec, state, home)
    if ours := config.get(native.KEY):
        check_format(ours, native.FORMAT, home)
        source.model.provenance = native.stored_provenance(ours)
    source.dropped += converted.dropped
    source.notes += notes
    return source


def _read_vit(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Converted:
    name, state = _TIMM_NAMES[config["model_type"]], rename(stored, _RENAMES)
    # Every dimension is passed as an argument, so but for giant's SwiGLU, the size in the name is only for people.
    word = "giant" if config.get("use_swiglu_ffn") else _SIZE_WORDS.get(config.get("hidden_size", 768), "base")
    if timm.is_model(sized := name.replace("base", word)):
        name = sized
    notes = _to_timm_layout(state, config["model_type"])
    return Converted(name, {}, state, projects=False, dropped=[], notes=notes)


def _to_timm_layout(state: dict[str, Tensor], kind: str) -> list[str]:
    """Rearrange in place what differs by more than its name. Gives notes for the user."""
    if kind == "dinov2_with_registers":
        # timm gives prefix tokens no rows when there are registers, so the class token takes its row in.
        state["cls_token"] = state["cls_token"].float() + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    if "classifier.weight" in state and kind.startswith("dinov2"):
        return ["Its classifier reads the class token and the mean patch, which timm cannot; only features are kept."]
    for key in [key for key in state if key.startswith("classifier.")]:
        value = state.pop(key)
        # timm's distilled model averages two heads, and this one has a single head.
        state[key.replace("classifier", "head")] = 2 * value if kind == "deit" else value
        if kind == "deit":
            state[key.replace("classifier", "head_dist")] = torch.zeros_like(value)
    return []


def _timm_args(config: Mapping[str, Any], state: Mapping[str, Tensor], patch: Size) -> dict[str, Plain]:
    hidden, width = state["blocks.0.mlp.fc1.weight"].shape
    args: dict[str, Plain] = {
        "patch_size": as_timm_arg(patch),
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        # timm truncates width * ratio, which can fall one short.
        "mlp_ratio": hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width,
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
    }
    activation = config.get("hidden_act", "gelu")
    # timm's towers differ in their activation, so theirs is always stated.
    if (activation != "gelu" or config["model_type"] in TOWER_TYPES) and not config.get("use_swiglu_ffn"):
        args["act_layer"] = _ACTIVATIONS.get(activation, activation)
    if "reg_token" in state:
        args["reg_tokens"] = state["reg_token"].shape[1]
    return args
