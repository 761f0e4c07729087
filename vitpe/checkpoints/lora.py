"""Merge a PEFT LoRA adapter into its base model, which may be transformers' or any other SOURCE."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.checkpoints.class_names import inherited_classes_notes
from vitpe.checkpoints.convert import StateDict, fit_spec_to_head, rename_key, rename_keys
from vitpe.checkpoints.folder import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    MODEL_CONFIG,
    Folder,
    find_file,
    has_weights,
    read_folder_tensors,
    read_json,
)
from vitpe.checkpoints.source import Source, build_source
from vitpe.checkpoints.transformers import read_transformers, require_supported_model
from vitpe.checkpoints.transformers_keys import rename_rules
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.errors import UserError, first_few

MERGE_HINT = "Load it with PEFT, and save model.merge_and_unload()."
# An adapter that sets any other field of PEFT's `LoraConfig` is refused.
KNOWN_SETTINGS = (
    # What the adapter is, and what it was trained on.
    "peft_type",
    "peft_version",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "task_type",
    # What the merge follows.
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    # What the tensors show.
    "r",
    "rank_pattern",
    "use_dora",
    "lora_bias",
    "bias",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    # What matters only in training.
    "inference_mode",
    "lora_dropout",
    "init_lora_weights",
    "eva_config",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "ensure_weight_tying",
    "runtime_config",
)
# The other values of `init_lora_weights`, such as PiSSA, also change the base model's weights.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULT_LORA_ALPHA = 8
_LORA_TENSORS = ("lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector")
# From PEFT's keys to those that the layers have in the base model.
_PEFT_RENAMES = {
    r"^base_model\.model\.": "",
    r"\.base_layer\.": ".",
    r"(lora_magnitude_vector)\.weight$": r"\1",
}
# From the keys of a timm model, also inside transformers' wrapper, to vitpe's. vitpe's own keys stay as they are.
_VITPE_RENAMES = {
    r"^timm_model\.": "",
    r"^(?!backbone\.|position\.)": "backbone.",
    r"^backbone\.pos_embed$": "position.weight",
}


def merge_into_transformers(adapter: Folder, base: Folder, without_blocks: bool) -> Source:
    """Load a transformers model with an adapter merged in.

    Args:
        adapter: The adapter's folder. A config.json or an image processor there comes before the base model's.
        base: The base model's folder.
        without_blocks: As for `read_source`.
    """
    config_path = find_file(adapter.location, MODEL_CONFIG)
    config = read_json(config_path) if config_path else base.config
    require_supported_model(config, base.location)
    adapter_state = _read_adapter_tensors(adapter)
    merged = _merge_lora(read_folder_tensors(base.location), adapter_state, adapter, renames=rename_rules(config))
    source = read_transformers(
        merged,
        config,
        origin=adapter.location,
        processor_folders=[adapter.location, base.location],
        without_blocks=without_blocks,
    )

    if config_path is None and "classifier.weight" in adapter_state:
        source.notes += inherited_classes_notes(source)
    trained_class = str((adapter.config.get("auto_mapping") or {}).get("base_model_class"))
    if "ForImageClassification" in trained_class and not source.model.classes and not source.head_problem:
        source.head_problem = "Its classifier was not saved with it: modules_to_save does not name that."
    return source


def merge_into_source(adapter: Folder, base: Source) -> Source:
    """Merge an adapter that was trained on a timm model, or on a vitpe model, into a copy of that model."""
    adapter_state = rename_keys(_read_adapter_tensors(adapter), _VITPE_RENAMES)
    merged = _merge_lora(base.model.state_dict(), adapter_state, adapter, renames={})
    source = build_source(fit_spec_to_head(base.model.spec, merged), merged, adapter.location)

    source.model.provenance = replace(base.model.provenance, scores=())
    source.notes += base.notes
    if "backbone.head.weight" in adapter_state:
        source.notes += inherited_classes_notes(source)
    source.unsupported += base.unsupported
    return source


def require_plain_lora(adapter: Folder) -> None:
    """Refuse an adapter that the merge would get wrong."""
    config = adapter.config
    if config["peft_type"] != "LORA":
        unsupported = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _SUPPORTED_INITS:
        unsupported = ["init_lora_weights"]
    else:
        unsupported = [key for key, value in config.items() if value and key not in KNOWN_SETTINGS]
    if unsupported:
        key = unsupported[0]
        raise UserError(
            f"{adapter.location} is a PEFT adapter with {key} {config[key]}, which vitpe does not follow. {MERGE_HINT}"
        )


def model_beside_adapter(adapter: Folder) -> Folder | None:
    """Return the whole model in an adapter's folder, if there is one."""
    config_path = find_file(adapter.location, MODEL_CONFIG)
    if config_path and has_weights(adapter.location):
        return Folder(adapter.location, read_json(config_path))
    return None


def base_model_name(adapter: Folder) -> str:
    """Return the SOURCE that an adapter names as its base."""
    name = adapter.config.get("base_model_name_or_path")
    if not name:
        raise UserError(
            f"{adapter.location} is a PEFT adapter that does not name its base model. Add --model.base SOURCE."
        )
    revision = adapter.config.get("revision")
    if revision and not Path(name).exists():
        return f"{name}@{revision}"
    return name


def _read_adapter_tensors(adapter: Folder) -> StateDict:
    """Return an adapter's tensors, under the names that their layers have in the base model."""
    for name in ADAPTER_FILES:
        path = find_file(adapter.location, name)
        if path:
            return rename_keys(read_weights_file(path), _PEFT_RENAMES)
    raise UserError(f"{adapter.location} has an {ADAPTER_CONFIG} but no {ADAPTER_FILES[0]}.")


def _merge_lora(
    base_state: Mapping[str, Tensor], adapter_state: Mapping[str, Tensor], adapter: Folder, renames: Mapping[str, str]
) -> StateDict:
    """Return the base model's tensors with the low-rank updates added, and the modules that were saved whole put in.

    Args:
        base_state: The base model's tensors. The result has their keys.
        adapter_state: What `_read_adapter_tensors` gives.
        adapter: The adapter's folder, with its settings.
        renames: Rules that give a layer the same name in both state dicts.
    """
    base_keys = {rename_key(key, renames): key for key in base_state}
    merged = dict(base_state)
    for key, tensor in adapter_state.items():
        if ".lora_" not in key:
            base_key = base_keys.get(rename_key(key, renames), key)
            merged[base_key] = tensor

    unmerged = {key for key in adapter_state if ".lora_" in key}
    layers = [key.removesuffix(".lora_A.weight") for key in adapter_state if key.endswith(".lora_A.weight")]
    for layer in layers:
        weight_key = base_keys.get(rename_key(f"{layer}.weight", renames))
        lora_a = adapter_state[f"{layer}.lora_A.weight"].float()  # [rank, in, ...]
        lora_b = adapter_state[f"{layer}.lora_B.weight"].float()  # [out, rank, ...]
        if weight_key is None or merged[weight_key].shape != (len(lora_b), *lora_a.shape[1:]):
            raise UserError(
                f"{adapter.location} adapts {layer}, and its base model has no such layer. "
                "Name the right one with --model.base."
            )

        scale = _lora_scale(adapter.config, layer, rank=len(lora_a))
        weight = merged[weight_key].float()
        weight = weight + scale * (lora_b.flatten(1) @ lora_a.flatten(1)).view_as(weight)
        magnitude = adapter_state.get(f"{layer}.lora_magnitude_vector")
        if magnitude is not None:  # DoRA learns the norm of each row.
            rows = weight.flatten(1)
            row_scale = magnitude.float().flatten() / rows.norm(dim=1)
            weight = (rows * row_scale[:, None]).view_as(weight)
        merged[weight_key] = weight

        bias = adapter_state.get(f"{layer}.lora_B.bias")
        if bias is not None:
            bias_key = weight_key.removesuffix("weight") + "bias"
            merged[bias_key] = merged[bias_key].float() + scale * bias.float()
        unmerged -= {f"{layer}.{name}" for name in _LORA_TENSORS}
    if unmerged:
        raise UserError(f"{adapter.location} has {first_few(sorted(unmerged))}, which vitpe cannot merge. {MERGE_HINT}")
    return merged


def _lora_scale(config: Mapping[str, Any], layer: str, rank: int) -> float:
    """Return the factor by which PEFT multiplies a layer's update."""
    alpha = config.get("lora_alpha", _DEFAULT_LORA_ALPHA)
    for pattern, layer_alpha in (config.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", layer):
            alpha = layer_alpha
            break
    if config.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank
