"""Build a model from weights with transformers' keys and no config.json, as in a Lightning checkpoint of one."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.class_names import inherited_classes_notes
from vitpe.checkpoints.convert import PROBE_SIZE, StateDict, infer_grid
from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.state_dict.heads import ADDED_HEAD_PREFIXES, HeadChoice, Layer
from vitpe.checkpoints.state_dict.hyperparameters import find_setting, with_stored_normalization
from vitpe.checkpoints.state_dict.timm_layout import assumed_num_heads_note
from vitpe.checkpoints.state_dict.weight_sets import TRANSFORMERS_PATCH_KERNELS, WeightSet
from vitpe.checkpoints.transformers import read_transformers, require_supported_model
from vitpe.checkpoints.transformers_keys import POOLED_HEAD
from vitpe.errors import UserError
from vitpe.models.adapters import count_attention_heads
from vitpe.models.backbone import create_backbone
from vitpe.models.config import Architecture

# By the end of a key that only this `model_type` has. The first that matches counts.
_MODEL_TYPE_BY_KEY = {
    "embeddings.class_embedding": "clip_vision_model",
    "embeddings.patch_embedding.weight": "siglip_vision_model",
    "embeddings.register_tokens": "dinov2_with_registers",
    "embeddings.distillation_token": "deit",
    "layer_scale1.lambda1": "dinov2",
    "lambda_1": "beit",
    "pooler.layernorm.weight": "beit",
}
# The other types have one prefix row, the class token's.
_NUM_PREFIX_ROWS = {"siglip_vision_model": 0, "deit": 2}


def read_transformers_layout(
    weights: WeightSet,
    head: Layer | None,
    content: Any,
    path: Path,
    architecture: Architecture,
    *,
    base: Folder | None,
    without_blocks: bool,
) -> Source:
    """Build the model from its base's config, from one that the file stores, or from its tensors and `model.name`.

    Args:
        weights: The ViT.
        head: The classifier that was chosen for it.
        content: The whole file, for the settings that it stores.
        path: The file.
        architecture: What the user says of the model.
        base: The folder that `model.base` names.
        without_blocks: As for `read_source`.
    """
    state = _transformers_state_dict(weights, head, content)
    config = find_setting(content, "config") if base is None else base.config
    has_config = isinstance(config, dict) and "model_type" in config
    notes: list[str] = []
    timm_name = None
    if not has_config:
        config, notes = _infer_config(state, architecture, path)
        timm_name = str(architecture.name).partition(".")[0]
    require_supported_model(config, path)

    # The file's own head decides which class this is.
    config = {key: value for key, value in config.items() if key != "architectures"}
    source = read_transformers(
        state,
        config,
        origin=path,
        processor_folders=[] if base is None else [base.location],
        without_blocks=without_blocks,
        timm_name=timm_name,
    )

    model = source.model
    if not has_config and "num_heads" not in architecture.args:
        notes.append(assumed_num_heads_note(source))
    if base is None:
        model.spec = replace(model.spec, preprocessing=with_stored_normalization(model.preprocessing, content))
    elif model.classes:
        notes += inherited_classes_notes(source)
    source.notes += notes
    return source


def flag_pooler_ambiguity(weights: WeightSet, choice: HeadChoice, architecture: Architecture) -> HeadChoice:
    """Mark a head that could read the output of `ViTModel`'s pooler as well as the class token.

    The user settles that by naming the head with `model.weights`.
    """
    head = choice.head
    if head is None or choice.ambiguity or architecture.weights == head.name:
        return choice
    if "pooler.dense.weight" not in weights.state:
        return choice
    ambiguity = (
        f"Its head, {head.name}, may read the class token or pooler_output, and timm has no such pooler. "
        f"If it reads the class token, add --model.weights {head.name}."
    )
    return choice._replace(ambiguity=ambiguity)


def _transformers_state_dict(weights: WeightSet, head: Layer | None, content: Any) -> StateDict:
    """Return one state dict for `read_transformers`: a ViT, its library's parts, and this head in place of others."""
    state = {key: tensor for key, tensor in weights.state.items() if not key.startswith(ADDED_HEAD_PREFIXES)}
    state |= weights.library_parts
    if head is not None:
        reads_pooled_output = weights.is_transformers_tower and not _is_transformers_classifier(weights, head, content)
        name = POOLED_HEAD if reads_pooled_output else "classifier"
        state[f"{name}.weight"] = head.weight
        state[f"{name}.bias"] = head.bias_or_zeros()
    return state


def _is_transformers_classifier(weights: WeightSet, head: Layer, content: Any) -> bool:
    """Return whether a tower and its head are laid out as in transformers' classifiers, and not by the user."""
    parent_is_lightning_module = "pytorch-lightning_version" in content and not weights.parent_prefix
    if parent_is_lightning_module:
        return False
    return weights.prefix.endswith("vision_model.") and head.name == f"{weights.parent_prefix}classifier"


def _infer_config(state: StateDict, architecture: Architecture, path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a config.json for these tensors, and what had to be assumed.

    `model.name` gives the number of attention heads, which the tensors do not show.
    """
    if architecture.name is None:
        raise UserError(
            f"{path} holds a transformers model without its config. Name the model that training started from, as in "
            "--model.base google/vit-base-patch16-224, or timm's architecture, as in --model.name vit_base_patch16_224."
        )
    model_type = _infer_model_type(state)
    kernel = next(state[key] for key in TRANSFORMERS_PATCH_KERNELS if key in state)
    embed_dim = len(kernel)
    patch = tuple(kernel.shape[2:])
    with torch.device("meta"):
        probe = create_backbone(architecture.name, architecture.args, PROBE_SIZE, 0)
    if probe.embed_dim != embed_dim:
        raise UserError(
            f"{path} has a width of {embed_dim}, and {architecture.name} one of {probe.embed_dim}. "
            "Give the architecture that made it, with --model.name and --model.args."
        )

    table = state.get("embeddings.position_embeddings", state.get("embeddings.position_embedding.weight"))
    if table is None:
        raise UserError(f"{path} holds no position embedding under the names that transformers uses.")
    num_patches = table.shape[-2] - _NUM_PREFIX_ROWS.get(model_type, 1)
    grid, notes = infer_grid(num_patches, architecture.grid, path)
    block_matches = [re.match(r"(?:encoder\.)?layers?\.(\d+)\.", key) for key in state]
    config = {
        "model_type": model_type,
        "hidden_size": embed_dim,
        "num_hidden_layers": len({match[1] for match in block_matches if match}),
        "num_attention_heads": count_attention_heads(probe),
        "patch_size": patch,
        "image_size": (grid[0] * patch[0], grid[1] * patch[1]),
        "use_swiglu_ffn": any(".weights_in." in key or ".gate_proj." in key for key in state),
        "vision_use_head": "head.probe" in state,
    }
    if "act_layer" in architecture.args:
        config["hidden_act"] = architecture.args["act_layer"]
    elif model_type == "clip_vision_model":
        notes.append("Assumed: quick_gelu, as in OpenAI's weights. For LAION's, add --model.args.act_layer gelu.")
    return config, notes


def _infer_model_type(state: StateDict) -> str:
    for ending, model_type in _MODEL_TYPE_BY_KEY.items():
        if any(key.endswith(ending) for key in state):
            return model_type
    return "vit"
