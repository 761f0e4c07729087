"""Build a model from a weights file that other training code saved."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitpe.checkpoints.convert import StateDict, fit_spec_to_head
from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.lora import MERGE_HINT
from vitpe.checkpoints.source import Source, blocks_to_meta, build_source
from vitpe.checkpoints.state_dict.heads import (
    HeadChoice,
    choose_default_head,
    choose_head,
    find_linear_heads,
    state_with_head,
)
from vitpe.checkpoints.state_dict.hyperparameters import apply_stored_class_names
from vitpe.checkpoints.state_dict.timm_layout import read_timm_layout, timm_state_dict
from vitpe.checkpoints.state_dict.transformers_layout import flag_pooler_ambiguity, read_transformers_layout
from vitpe.checkpoints.state_dict.weight_sets import (
    WeightSet,
    default_weight_set,
    find_weight_sets,
    iter_tensors,
    split_words,
    unknown_weights_error,
    weights_choice_notes,
)
from vitpe.errors import UserError, check_format, first_few
from vitpe.models.config import Architecture
from vitpe.models.param_groups import unwrapped_name
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.models.vit import METADATA_KEY

_SELF_SUPERVISED_WORDS = {"teacher", "student", "momentum"}


def read_state_dict(
    content: Any, path: Path, architecture: Architecture, *, base: Folder | None, without_blocks: bool
) -> Source:
    """Find a ViT and its head in a file, and build them.

    Args:
        content: The file's content: a state dict, or a training checkpoint that has one at any depth.
        path: The file.
        architecture: What the file does not say of the model, and which of its weights to take.
        base: The transformers folder that `model.base` names.
        without_blocks: As for `read_source`.
    """
    weight_sets = _find_vits(content, path)
    weights, choice = _choose_weights_and_head(weight_sets, architecture.weights, path)
    metadata = _find_vitpe_metadata(content, weights)
    if choice.head is not None and weights.has_projection:
        problem = f"Its head, {choice.head.name}, may come before or after CLIP's projection."
        choice = HeadChoice(None, problem=problem)

    if weights.is_transformers:
        choice = flag_pooler_ambiguity(weights, choice, architecture)
        state = weights.state
        source = read_transformers_layout(
            weights, choice.head, content, path, architecture, base=base, without_blocks=without_blocks
        )
    elif base is not None:
        raise UserError(f"{path} does not have transformers' keys, so leave out model.base. --model.name describes it.")
    elif metadata:
        state = state_with_head(weights, choice.head)
        source = _read_vitpe_layout(state, weights.library_parts, metadata, path, without_blocks)
    else:
        state = timm_state_dict(weights, choice.head, path)
        source = read_timm_layout(
            state, content, path, architecture, is_projection=weights.has_projection, without_blocks=without_blocks
        )

    source.dropped += _unused_keys(content, weights, state, choice)
    set_names = [weight_set.name for weight_set in weight_sets]
    source.notes = [*weights_choice_notes(weights.name, set_names), *choice.notes, *source.notes]
    if choice.problem and _is_self_supervised(weight_sets):
        source.notes.append(f"{choice.problem} Only features are kept.")
    else:
        source.head_problem = choice.problem or choice.ambiguity or source.head_problem
    if source.model.classes and architecture.classes is None:
        apply_stored_class_names(source, content, path)
    role = weights.role if len(weight_sets) > 1 else None
    source.model.provenance = replace(source.model.provenance, weights=role)
    return source


def _find_vits(content: Any, path: Path) -> list[WeightSet]:
    """Return a file's sets of weights, and refuse a file that has no ViT or has unmerged LoRA layers."""
    keys = [stored.key for stored in iter_tensors(content)]
    if any(".lora_A." in key for key in keys):
        raise UserError(
            f"{path} holds PEFT's LoRA layers without their settings, so their scale is not known. Give the folder "
            f"that save_pretrained writes. Or: {MERGE_HINT}"
        )
    weight_sets = find_weight_sets(content)
    if not any(weights.is_vit for weights in weight_sets):
        raise UserError(f"{path} holds no ViT: its keys are {first_few(keys) or 'not tensors'}.")
    return weight_sets


def _choose_weights_and_head(
    weight_sets: list[WeightSet], requested: str | None, path: Path
) -> tuple[WeightSet, HeadChoice]:
    """Apply `model.weights`, which names a set of weights, or a head and so the set that it belongs to."""
    if requested is None:
        weights = default_weight_set(weight_sets, path)
        return weights, choose_default_head(weights, path)
    for weights in weight_sets:
        if weights.name == requested:
            return weights, choose_default_head(weights, path)

    head_by_set = {
        weights: head for weights in weight_sets for head in find_linear_heads(weights) if head.name == requested
    }
    if not head_by_set:
        raise unknown_weights_error(requested, [weights.name for weights in weight_sets], path)
    weights = default_weight_set(list(head_by_set), path)
    return weights, choose_head(weights, head_by_set[weights])


def _find_vitpe_metadata(content: Any, weights: WeightSet) -> dict[str, Any] | None:
    """Return what a vitpe model wrote about itself into the `_metadata` of the state dict that holds it."""
    state_dict = content
    for key in filter(None, weights.entry.split(".")):
        if not isinstance(state_dict, dict):
            return None
        state_dict = state_dict.get(key)
    for module_name, metadata in getattr(state_dict, "_metadata", {}).items():
        backbone_prefix = unwrapped_name(f"{module_name}.backbone.".lstrip("."))
        if METADATA_KEY in metadata and backbone_prefix == weights.prefix:
            return json.loads(metadata[METADATA_KEY])
    return None


def _read_vitpe_layout(
    backbone: StateDict, position: StateDict, metadata: dict[str, Any], path: Path, without_blocks: bool
) -> Source:
    """Build a vitpe model that was part of the user's own module, which may have put another head on it."""
    check_format(metadata, FORMAT, path)
    state = position | {f"backbone.{key}": tensor for key, tensor in backbone.items()}
    if without_blocks:
        state = blocks_to_meta(state)
    spec = fit_spec_to_head(ModelSpec.from_dict(metadata["model"]), state)
    source = build_source(spec, state, path)
    source.model.provenance = replace(source.model.provenance, knows_preprocessing=metadata["knows_preprocessing"])
    return source


def _unused_keys(content: Any, weights: WeightSet, state: StateDict, choice: HeadChoice) -> list[str]:
    """Return the keys of the file's tensors that are in neither the state that was built nor its head."""
    used = {id(tensor) for tensor in (*state.values(), *weights.library_parts.values())}
    if choice.head is not None:
        used |= {id(choice.head.weight), id(choice.head.bias)}
    return [weights.name_of(stored) for stored in iter_tensors(content) if id(stored.tensor) not in used]


def _is_self_supervised(weight_sets: list[WeightSet]) -> bool:
    """Return whether the file is from DINO, MoCo or their like, whose heads are no classifiers."""
    return any(split_words(weights.path) & _SELF_SUPERVISED_WORDS for weights in weight_sets)
