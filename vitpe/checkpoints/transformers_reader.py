"""Hugging Face transformers' ViT, DeiT, BEiT, DINOv2, CLIP and SigLIP, read without transformers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from vitpe.checkpoints import native
from vitpe.checkpoints.assemble import assemble_from_timm_keys, blocks_on_meta
from vitpe.checkpoints.head_classes import drop_regression_head
from vitpe.checkpoints.image_processor import Processor, find_processor_settings, read_image_processor
from vitpe.checkpoints.image_towers import TOWER_RENAMES, TOWER_TYPES, read_tower, tower_config
from vitpe.checkpoints.model_io import with_stored_io
from vitpe.checkpoints.renaming import Converted, mlp_ratio, rename
from vitpe.checkpoints.source import Source
from vitpe.config import migrations
from vitpe.data.class_map import is_unnamed, unnamed
from vitpe.data.class_names import Names, name_outputs
from vitpe.errors import UserError, check_format, first_few
from vitpe.models.backbone import refuse_windowed
from vitpe.models.config import Plain
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_size, parse_size


class VisionType(NamedTuple):
    """A `model_type`: its resampling convention, its image processor's class, and what its published models use."""

    method: str
    processor: str
    preprocessing: Preprocessing


_HALF = (0.5, 0.5, 0.5)
_TOWERS = {
    "clip": VisionType("bicubic", "CLIP", Preprocessing(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)),
    "siglip": VisionType("bicubic", "Siglip", Preprocessing(_HALF, _HALF, 1.0, "squash")),
}
VISION_TYPES = {
    "vit": VisionType("bicubic", "ViT", Preprocessing(_HALF, _HALF, 1.0, "squash", "bilinear")),
    "deit": VisionType("bicubic", "DeiT", Preprocessing(_HALF, _HALF, 0.875, "squash")),
    "beit": VisionType("bicubic", "Beit", Preprocessing(_HALF, _HALF, 1.0, "squash")),
    "dinov2": VisionType("bicubic", "Bit", Preprocessing(crop_pct=0.875)),
    "dinov2_with_registers": VisionType("timm", "Bit", Preprocessing(crop_pct=0.875)),
    **{kind: _TOWERS[family] for kind, family in TOWER_TYPES.items()},
}
_TIMM_NAMES = {
    "vit": "vit_base_patch16_224",
    "beit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_base_patch14_dinov2",
    "dinov2_with_registers": "vit_base_patch14_reg4_dinov2",
}
_SIZE_WORDS = {192: "tiny", 384: "small", 1024: "large"}
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    "gelu_python": "gelu",
    "hardswish": "hard_swish",
    "linear": "identity",
}
# A config that sets one of these describes a model that timm's ViT cannot hold.
_REFUSED_SETTINGS = (
    "use_relative_position_bias",
    "use_shared_relative_position_bias",
    "quantization_config",
    "pruned_heads",
)
# For the keys of transformers 4, which save_pretrained still writes, and those of version 5.
_RENAMES = {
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


def key_renames(config: Mapping[str, Any]) -> Mapping[str, str]:
    """Return the rules that give a layer one name, whichever version of transformers saved it."""
    return TOWER_RENAMES if config["model_type"] in TOWER_TYPES else _RENAMES


def require_vision_type(config: Mapping[str, Any], origin: object) -> None:
    """Refuse a model that vitpe cannot hold, before its weights are fetched."""
    kind = config["model_type"]
    if kind not in VISION_TYPES:
        refuse_windowed(kind)
        raise UserError(
            f"{origin} is a transformers model of type '{kind}', and vitpe reads {', '.join(VISION_TYPES)}. "
            "For another ViT, give timm's name for it. Only inspect reads text models."
        )
    for key in _REFUSED_SETTINGS:
        if config.get(key):
            raise UserError(f"{origin} has {key} in its config.json, which timm's ViT, and so vitpe, cannot hold.")


def read_transformers(
    stored: Mapping[str, Tensor],
    config: Mapping[str, Any],
    homes: Sequence[Path | str],
    origin: object,
    without_blocks: bool,
    timm_name: str | None = None,
) -> Source:
    """Build the model that transformers would.

    Args:
        stored: The tensors, under transformers' keys.
        config: The content of config.json.
        homes: The folders that may hold its image processor, the likeliest first.
        origin: What messages call the model.
        without_blocks: As for `read_source`.
        timm_name: The architecture to build, in place of the one for its `model_type`.
    """
    kind = config["model_type"]
    config = tower_config(config) if kind in TOWER_TYPES else config
    stored, custom_head = _with_linear_classifier(stored)
    converted = read_tower(stored, config) if kind in TOWER_TYPES else _read_vit(stored, config)
    state = blocks_on_meta(converted.state, without_blocks)
    if "pos_embed" not in state:
        raise UserError(f"{origin} holds no position table under the names that transformers uses.")
    _fuse_projections(state)

    channels = state["patch_embed.proj.weight"].shape[1]
    table_size = parse_size(config.get("image_size", 224))
    patch = parse_size(config.get("patch_size", 16))
    outputs = 0 if converted.projects else len(state.get("head.weight", ()))
    processor, notes = _processor(config, homes, table_size, channels)
    size = (processor.size[0] // patch[0] * patch[0], processor.size[1] // patch[1] * patch[1])
    if size != processor.size:  # Such as SigLIP's 384 with a patch of 14.
        notes.append(
            f"Its size, {format_size(processor.size)}, is no multiple of its patch, so {format_size(size)} is used."
        )
    classes, descriptions = _class_names(config, outputs)
    args = _timm_args(config, state, patch) | converted.args
    spec = ModelSpec(
        name=timm_name or converted.name,
        args=args,
        size=size,
        grid=(table_size[0] // patch[0], table_size[1] // patch[1]),
        method=VISION_TYPES[kind].method,
        # The pipeline for classification drops an alpha channel.
        preprocessing=replace(processor.preprocessing, transparency="ignored" if outputs else "white"),
        classes=classes,
        projection=len(state["head.weight"]) if converted.projects else 0,
        descriptions=descriptions,
        norm_eps=config.get("layer_norm_eps", 1e-6 if kind.startswith("dinov2") else 1e-12),
        multi_label=bool(outputs) and config.get("problem_type") == "multi_label_classification",
        concat_mean_patch=bool(outputs)
        and kind.startswith("dinov2")
        and state["head.weight"].shape[1] != args["embed_dim"],
    )
    if ours := config.get(native.KEY):
        check_format(ours, FORMAT, origin)
        spec = _as_exported(spec, ours)
    source = assemble_from_timm_keys(spec, state, origin)
    if ours:
        source.model.provenance = native.stored_provenance(ours)
    source.dropped += [*converted.dropped, *custom_head]
    source.notes += [*converted.notes, *notes]
    source.unfollowed += processor.unfollowed
    if custom_head:
        source.head_problem = f"A head must be one linear layer, and its classifier has {first_few(custom_head)}."
    drop_regression_head(source, config)
    return source


def _with_linear_classifier(stored: Mapping[str, Tensor]) -> tuple[Mapping[str, Tensor], list[str]]:
    """Unwrap a classifier that is one layer inside a module. Of any other, return the keys that were left out."""
    nested = [key for key in stored if key.startswith("classifier.") and key.count(".") > 1]
    layers = {key.rpartition(".")[0] for key in nested}
    if len(layers) == 1 and any(stored[key].ndim == 2 for key in nested):
        return rename(stored, {r"^classifier\..*\.": "classifier."}), []
    return {key: value for key, value in stored.items() if key not in nested}, nested


def _processor(
    config: Mapping[str, Any], homes: Sequence[Path | str], table_size: Size, channels: int
) -> tuple[Processor, list[str]]:
    vision_type = VISION_TYPES[config["model_type"]]
    usual = Processor(table_size, vision_type.preprocessing.with_channels(channels), [])
    settings = find_processor_settings(homes, reads_text_too=config["model_type"] in TOWER_TYPES)
    if settings is None:
        return usual, [f"It has no preprocessor_config.json. Assumed: {usual.preprocessing}."]
    return read_image_processor(settings, vision_type.processor, usual, is_export=native.KEY in config), []


def _class_names(config: Mapping[str, Any], outputs: int) -> Names:
    """The labels of a head of another size are those of the model that training started from."""
    labels = {str(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    if set(labels) != {str(index) for index in range(outputs)}:
        return unnamed(outputs), {}
    names = tuple(labels[str(index)] for index in range(outputs))
    return (names, {}) if is_unnamed(names) else name_outputs(outputs, names)


def _as_exported(spec: ModelSpec, stored: Mapping[str, Any]) -> ModelSpec:
    """Restore what an export stored beside transformers' fields, unless those have been changed since."""
    beside = migrations.upgrade_transformers_metadata(stored) | {"multi_label": spec.multi_label}
    spec = with_stored_io(spec, beside)
    exact = replace(spec.preprocessing, crop_pct=stored.get("crop_pct", spec.preprocessing.crop_pct))
    if max(exact.resized_size(spec.size)) == max(spec.preprocessing.resized_size(spec.size)):
        spec = replace(spec, preprocessing=exact)
    descriptions = stored.get("descriptions") or {}
    classes = tuple(stored.get("classes") or ())
    if descriptions and tuple(descriptions.get(name, name) for name in classes) == spec.classes:
        spec = replace(spec, classes=classes, descriptions=descriptions)
    return spec


def _read_vit(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Converted:
    kind = config["model_type"]
    name = _TIMM_NAMES[kind]
    state = rename(stored, _RENAMES)
    # Every dimension is passed as an argument, so but for giant's SwiGLU, the size in the name is only for people.
    word = "giant" if config.get("use_swiglu_ffn") else _SIZE_WORDS.get(config.get("hidden_size", 768), "base")
    if timm.is_model(sized := name.replace("base", word)):
        name = sized
    args: dict[str, Plain] = {}
    if kind == "beit" and "fc_norm.weight" in state:
        args["global_pool"] = "avg"
    if kind == "beit" and "blocks.0.ls1.gamma" in state:
        args["init_values"] = 1.0
    if kind == "dinov2_with_registers":
        # timm gives prefix tokens no rows when there are registers, so the class token takes its row in.
        state["cls_token"] = state["cls_token"].float() + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    _convert_classifier(state, kind)
    return Converted(name, args, state, projects=False, dropped=[], notes=[])


def _convert_classifier(state: dict[str, Tensor], kind: str) -> None:
    for part in ("weight", "bias"):
        value = state.pop(f"classifier.{part}", None)
        if value is None:
            continue
        state[f"head.{part}"] = value
        if kind == "deit":  # timm's distilled model averages two heads, and this one has a single head.
            state[f"head.{part}"] = 2 * value
            state[f"head_dist.{part}"] = torch.zeros_like(value)
    if kind.startswith("dinov2") and "head.weight" in state:
        # An export's classifier has zeros for the mean patch, and so fits timm.
        width = state["cls_token"].shape[-1]
        if not state["head.weight"][:, width:].any():
            state["head.weight"] = state["head.weight"][:, :width]


def _fuse_projections(state: dict[str, Tensor]) -> None:
    """Join in place the layers that timm holds as one: queries, keys and values, and a SwiGLU's two inputs."""
    for key in [key for key in state if ".attn.query." in key]:
        query = state.pop(key)
        # BEiT's keys have no bias.
        keys = state.pop(key.replace("query", "key"), torch.zeros_like(query) if query.ndim == 1 else None)
        values = state.pop(key.replace("query", "value"), None)
        if keys is not None and values is not None:
            state[key.replace("query", "qkv")] = torch.cat([query, keys, values])
    for key in [key for key in state if ".mlp.gate_proj." in key]:
        parts = [state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))]
        state[key.replace("gate_proj", "fc1")] = torch.cat(parts)


def _timm_args(config: Mapping[str, Any], state: Mapping[str, Tensor], patch: Size) -> dict[str, Plain]:
    hidden, width = state["blocks.0.mlp.fc1.weight"].shape
    args: dict[str, Plain] = {
        "patch_size": as_timm_arg(patch),
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "mlp_ratio": mlp_ratio(hidden, width),
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
    }
    activation = config.get("hidden_act", "gelu")
    # timm's towers differ in their activation, so theirs is always stated.
    if (activation != "gelu" or config["model_type"] in TOWER_TYPES) and not config.get("use_swiglu_ffn"):
        args["act_layer"] = _ACTIVATIONS.get(activation, activation)
    if "reg_token" in state:
        args["reg_tokens"] = state["reg_token"].shape[1]
    return args
