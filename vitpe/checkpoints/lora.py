"""PEFT's LoRA adapters, merged into the weights of their base model."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.checkpoints.files import find_file, read_weights_file
from vitpe.checkpoints.renaming import rename, rename_key
from vitpe.errors import UserError, first_few

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_IT_YOURSELF = "Load it with PEFT, and save model.merge_and_unload()."
# What the merge follows, or the tensors show, or what matters only in training. Any other setting must be unset.
KNOWN_SETTINGS = (
    *(
        "peft_type",
        "peft_version",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "task_type",
        "inference_mode",
    ),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("lora_dropout", "init_lora_weights", "eva_config", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
    *("ensure_weight_tying", "runtime_config"),
)
# The others, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_WRAPPERS = {r"^base_model\.model\.": "", r"\.base_layer\.": ".", r"(lora_magnitude_vector)\.weight$": r"\1"}


def require_plain_lora(config: Mapping[str, Any], home: Path | str) -> None:
    """Refuse an adapter that `merge_lora` would get wrong."""
    unknown = [key for key, value in config.items() if value and key not in KNOWN_SETTINGS]
    if config["peft_type"] != "LORA":
        unknown = ["peft_type"]
    elif config.get("init_lora_weights", True) not in _PLAIN_INITS:
        unknown = ["init_lora_weights"]
    if unknown:
        raise UserError(
            f"{home} is a PEFT adapter with {unknown[0]} {config[unknown[0]]}, which vitpe does not follow. "
            f"{MERGE_IT_YOURSELF}"
        )


def read_adapter_tensors(home: Path | str) -> dict[str, Tensor]:
    """Return the adapter's tensors, under the names that their layers have in the base model."""
    for name in ADAPTER_FILES:
        if path := find_file(home, name):
            return rename(read_weights_file(path), _WRAPPERS)
    raise UserError(f"{home} has an {ADAPTER_CONFIG} but no {ADAPTER_FILES[0]}.")


def merge_lora(
    base: Mapping[str, Tensor],
    adapter: Mapping[str, Tensor],
    config: Mapping[str, Any],
    renames: Mapping[str, str],
    origin: object,
) -> dict[str, Tensor]:
    """Return the base model's tensors with the low-rank updates added, and the modules that were saved whole put in.

    Args:
        base: The base model's tensors. The result has their keys.
        adapter: What `read_adapter_tensors` gives.
        config: The content of adapter_config.json.
        renames: Rules that give a key of either the same name as its counterpart in the other.
        origin: What messages call the adapter.
    """
    base_keys = {rename_key(key, renames): key for key in base}
    merged = dict(base)
    for key, tensor in adapter.items():
        if ".lora_" not in key:
            merged[base_keys.get(rename_key(key, renames), key)] = tensor

    unused = {key for key in adapter if ".lora_" in key}
    for layer in [key.removesuffix(".lora_A.weight") for key in adapter if key.endswith(".lora_A.weight")]:
        weight_key = base_keys.get(rename_key(f"{layer}.weight", renames))
        down = adapter[f"{layer}.lora_A.weight"].float()
        up = adapter[f"{layer}.lora_B.weight"].float()
        if weight_key is None or merged[weight_key].shape != (len(up), *down.shape[1:]):
            raise UserError(
                f"{origin} adapts {layer}, and its base model has no such layer. Name the right one with --model.base."
            )
        scale = _scale(config, layer, rank=len(down))
        weight = merged[weight_key].float()
        weight = weight + scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
        if (magnitude := adapter.get(f"{layer}.lora_magnitude_vector")) is not None:  # DoRA
            rows = weight.flatten(1)
            weight = (rows * (magnitude.float().flatten() / rows.norm(dim=1))[:, None]).view_as(weight)
        merged[weight_key] = weight
        if (bias := adapter.get(f"{layer}.lora_B.bias")) is not None:
            bias_key = weight_key.removesuffix("weight") + "bias"
            merged[bias_key] = merged[bias_key].float() + scale * bias.float()
        unused -= {f"{layer}.lora_{part}" for part in ("A.weight", "B.weight", "B.bias", "magnitude_vector")}
    if unused:
        raise UserError(f"{origin} has {first_few(sorted(unused))}, which vitpe cannot merge. {MERGE_IT_YOURSELF}")
    return merged


def _scale(config: Mapping[str, Any], layer: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", layer))
    alpha = next(matching, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
