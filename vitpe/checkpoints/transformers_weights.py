"""A set of weights with transformers' keys and no config.json, as in a Lightning checkpoint around such a model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.head_classes import base_classes_note
from vitpe.checkpoints.heads import Head, HeadChoice, bias_of
from vitpe.checkpoints.image_towers import POOLED_HEAD
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.stated import stated_value, with_stated_normalization
from vitpe.checkpoints.stored_grid import table_grid
from vitpe.checkpoints.timm_layout import assumed_heads_note
from vitpe.checkpoints.transformers_reader import read_transformers, require_vision_type
from vitpe.checkpoints.weight_sets import TRANSFORMERS_KERNELS, WeightSet
from vitpe.errors import UserError
from vitpe.models.adapter import attention_heads
from vitpe.models.backbone import create_backbone
from vitpe.models.config import Architecture

# The tensors beside the backbone that are parts of transformers' own classes, and need no choice of a head.
OWN_PARTS = ("cls_classifier.", "distillation_classifier.", "visual_projection.")
# By the end of a key that only this `model_type` has. The first that matches counts.
_MODEL_TYPES = {
    "embeddings.class_embedding": "clip_vision_model",
    "embeddings.patch_embedding.weight": "siglip_vision_model",
    "embeddings.register_tokens": "dinov2_with_registers",
    "embeddings.distillation_token": "deit",
    "layer_scale1.lambda1": "dinov2",
    "lambda_1": "beit",
    "pooler.layernorm.weight": "beit",
}


def read_transformers_weights(
    weights: WeightSet,
    parts: Mapping[str, Tensor],
    choice: HeadChoice,
    content: Any,
    path: Path,
    architecture: Architecture,
    base: Folder | None,
    without_blocks: bool,
) -> Source:
    """Build the model from its base's config, from one that the file stores, or from its tensors and `model.name`.

    Args:
        parts: The tensors of `OWN_PARTS`.
        choice: The classifier that was found beside them.
        content: The whole file.
        base: The folder that `model.base` names.
    """
    stored = {key: value for key, value in weights.state.items() if not key.startswith(("classifier.", "fc."))}
    stored |= parts
    if choice.head is not None:
        is_pooled = is_tower(weights) and not _is_transformers_classifier(weights, choice.head, content)
        name = POOLED_HEAD if is_pooled else "classifier"
        stored |= {f"{name}.weight": choice.head.weight, f"{name}.bias": bias_of(choice.head)}
    config = stated_value(content, "config") if base is None else base.config
    is_described = isinstance(config, dict) and "model_type" in config
    notes = list[str]()
    if not is_described:
        config, notes = _config_from_tensors(stored, architecture, path)
    require_vision_type(config, path)
    # Its own head decides which class this is.
    config = {key: value for key, value in config.items() if key != "architectures"}
    homes = [] if base is None else [base.home]
    timm_name = None if is_described else str(architecture.name).partition(".")[0]
    source = read_transformers(stored, config, homes, path, without_blocks, timm_name)
    if not is_described and "num_heads" not in architecture.args:
        notes.append(assumed_heads_note(source))
    model = source.model
    if base is None:
        model.spec = replace(model.spec, preprocessing=with_stated_normalization(model.preprocessing, content))
    elif model.classes:
        notes += base_classes_note(source)
    source.notes += notes
    return source


def is_tower(weights: WeightSet) -> bool:
    """Return whether these are the weights of transformers' CLIP or SigLIP."""
    return "embeddings.patch_embedding.weight" in weights.state


def _is_transformers_classifier(weights: WeightSet, head: Head, content: Any) -> bool:
    """Return whether a tower and its head are laid out as in transformers' classifiers, and not by the user."""
    is_lightning_module = "pytorch-lightning_version" in content and not weights.parent
    has_its_names = weights.prefix.endswith("vision_model.") and head.name == f"{weights.parent}classifier"
    return has_its_names and not is_lightning_module


def pooler_doubt(tensors: Mapping[str, Tensor], choice: HeadChoice) -> str | None:
    """Return a sentence if the head could read the output of `ViTModel`'s pooler as well as the class token."""
    if choice.head is None or "pooler.dense.weight" not in tensors:
        return None
    return (
        f"Its head, {choice.head.name}, may read the class token or pooler_output, and timm has no such pooler. "
        f"If it reads the class token, add --model.weights {choice.head.name}."
    )


def _config_from_tensors(
    tensors: Mapping[str, Tensor], architecture: Architecture, path: Path
) -> tuple[dict[str, Any], list[str]]:
    if architecture.name is None:
        raise UserError(
            f"{path} holds a transformers model without its config. Name the model that training started from, as in "
            "--model.base google/vit-base-patch16-224, or timm's architecture, as in --model.name vit_base_patch16_224."
        )
    kind = next((kind for end, kind in _MODEL_TYPES.items() if any(key.endswith(end) for key in tensors)), "vit")
    kernel = next(tensors[key] for key in TRANSFORMERS_KERNELS if key in tensors)
    with torch.device("meta"):
        outline = create_backbone(architecture.name, architecture.args, (224, 224), 0)
    if outline.embed_dim != len(kernel):
        raise UserError(
            f"{path} has a width of {len(kernel)}, and {architecture.name} one of {outline.embed_dim}. "
            "Give the architecture that made it, with --model.name and --model.args."
        )
    table = tensors.get("embeddings.position_embeddings", tensors.get("embeddings.position_embedding.weight"))
    if table is None:
        raise UserError(f"{path} holds no position table under the names that transformers uses.")
    prefix_rows = {"siglip_vision_model": 0, "deit": 2}.get(kind, 1)
    grid, notes = table_grid(table.shape[-2] - prefix_rows, architecture.grid, path, "--model.grid")
    blocks = {found[1] for key in tensors if (found := re.match(r"(?:encoder\.)?layers?\.(\d+)\.", key))}
    config = {
        "model_type": kind,
        "hidden_size": len(kernel),
        "num_hidden_layers": len(blocks),
        "num_attention_heads": attention_heads(outline),
        "patch_size": tuple(kernel.shape[2:]),
        "image_size": (grid[0] * kernel.shape[2], grid[1] * kernel.shape[3]),
        "use_swiglu_ffn": any(".weights_in." in key or ".gate_proj." in key for key in tensors),
        "vision_use_head": "head.probe" in tensors,
    }
    if "act_layer" in architecture.args:
        config["hidden_act"] = architecture.args["act_layer"]
    elif kind == "clip_vision_model":
        notes.append("Assumed: quick_gelu, as in OpenAI's weights. For LAION's, add --model.args.act_layer gelu.")
    return config, notes
