"""Files that other training code wrote: finding the ViT and its head in one, whatever module was around them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.head_classes import name_from_checkpoint
from vitpe.checkpoints.heads import HeadChoice, linear_heads, named_head, usual_head, with_head
from vitpe.checkpoints.lora import MERGE_IT_YOURSELF
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.timm_layout import read_timm_layout
from vitpe.checkpoints.transformers_weights import OWN_PARTS, is_tower, pooler_doubt, read_transformers_weights
from vitpe.checkpoints.weight_sets import (
    OPEN_CLIP_NORM,
    TRANSFORMERS_KERNELS,
    VIT_KEYS,
    WeightSet,
    choice_note,
    find_sets,
    no_such_set,
    stored_tensors,
    usual_set,
    words_of,
)
from vitpe.data.class_map import unnamed
from vitpe.errors import UserError, check_format, first_few
from vitpe.models.config import Architecture
from vitpe.models.param_groups import unwrapped_name
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.models.vit import METADATA_KEY

# Of open_clip's models and of transformers'.
_TEXT_TOWER = (
    *(
        "transformer.",
        "token_embedding.",
        "positional_embedding",
        "ln_final.",
        "text_projection",
        "text.",
        "text_model.",
    ),
    *("logit_scale", "logit_bias"),
)


def read_bare(
    content: Any, path: Path, architecture: Architecture, base: Folder | None, without_blocks: bool
) -> Source:
    """`base` is the folder that `model.base` names."""
    sets = _find_vits(content, path)
    parts = {one: _take_own_parts(one) for one in sets}
    weights, choice = _choose(sets, architecture.weights, path)
    tensors = with_head(weights, choice.head)

    if any(key in weights.state for key in TRANSFORMERS_KERNELS):
        tensors = weights.state | parts[weights]
        if choice.head is None or architecture.weights != choice.head.name:
            choice = choice._replace(doubt=choice.doubt or pooler_doubt(tensors, choice))
        if choice.head and "visual_projection.weight" in tensors:
            choice = _after_a_projection(choice)
        source = read_transformers_weights(
            weights, parts[weights], choice, content, path, architecture, base, without_blocks
        )
    elif base is not None:
        raise UserError(f"{path} does not have transformers' keys, so leave out model.base. --model.name describes it.")
    elif description := _vitpe_description(content, weights):
        source = _read_described(description, tensors, parts[weights], path, without_blocks)
    else:
        projects = (OPEN_CLIP_NORM in tensors and "proj" in tensors) or "head.proj.weight" in parts[weights]
        if projects and choice.head:
            choice = _after_a_projection(choice)
            tensors = with_head(weights, None)
        tensors |= _as_timm_holds(parts[weights], path)
        source = read_timm_layout(tensors, content, path, architecture, projects, without_blocks)

    used = {id(tensor) for tensor in (*tensors.values(), *parts[weights].values(), *(choice.head or ()))}
    source.dropped += [weights.label(one) for one in stored_tensors(content) if id(one.tensor) not in used]
    source.notes[:0] = [*choice_note(weights.name, [one.name for one in sets]), *choice.notes]
    if choice.problem and _is_pretraining(sets):
        source.notes.append(f"{choice.problem} Only features are kept.")
    else:
        source.head_problem = choice.problem or choice.doubt or source.head_problem
    if source.model.classes and architecture.classes is None:
        name_from_checkpoint(source, content, path)
    source.model.provenance = replace(source.model.provenance, weights=weights.role if len(sets) > 1 else None)
    return source


def _find_vits(content: Any, path: Path) -> list[WeightSet]:
    keys = [stored.key for stored in stored_tensors(content)]
    if any(".lora_A." in key for key in keys):
        raise UserError(
            f"{path} holds PEFT's LoRA layers without their settings, so their scale is not known. Give the folder "
            f"that save_pretrained writes. Or: {MERGE_IT_YOURSELF}"
        )
    sets = find_sets(content)
    if not any(set(VIT_KEYS) & set(one.state) for one in sets):
        raise UserError(f"{path} holds no ViT: its keys are {first_few(keys) or 'not tensors'}.")
    return sets


def _take_own_parts(weights: WeightSet) -> dict[str, Tensor]:
    """Take out of `weights.beside` what its library keeps next to a backbone, which is no head of the user's."""
    if is_tower(weights) or OPEN_CLIP_NORM in weights.state:
        weights.take_siblings(*_TEXT_TOWER)
    if any(key in weights.state for key in TRANSFORMERS_KERNELS):
        return weights.take_siblings(*OWN_PARTS)
    if weights.prefix.endswith("visual.trunk."):  # open_clip around a timm model.
        projection = weights.take_siblings("head.")
        clip = replace(weights, prefix=weights.parent)
        clip.take_siblings(*_TEXT_TOWER)
        weights.beside = clip.beside
        return projection
    # A vitpe model.
    return weights.take_siblings("position.", "relative.") if weights.prefix.endswith("backbone.") else {}


def _as_timm_holds(parts: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Rename a vitpe model's table, or open_clip's projection, to the keys of timm's model."""
    names = {"position.weight": "pos_embed", "head.proj.weight": "head.weight", "head.proj.bias": "head.bias"}
    if others := [key for key in parts if key not in names]:
        raise UserError(
            f"{path} has {first_few(others)} beside its ViT, and does not describe how they are used. "
            "For a vitpe model, save the module's own state_dict() with torch.save, or call vitpe.export on the model."
        )
    renamed = {names[key]: tensor for key, tensor in parts.items()}
    if "head.weight" in renamed:
        renamed.setdefault("head.bias", renamed["head.weight"].new_zeros(len(renamed["head.weight"])))
    return renamed


def _after_a_projection(choice: HeadChoice) -> HeadChoice:
    assert choice.head is not None
    return HeadChoice(None, problem=f"Its head, {choice.head.name}, may come before or after CLIP's projection.")


def _vitpe_description(content: Any, weights: WeightSet) -> dict[str, Any] | None:
    """Return what a vitpe model wrote of itself into the metadata of the state dict that holds it."""
    for key in filter(None, weights.entry.split(".")):
        content = content.get(key) if isinstance(content, dict) else None
    for module, metadata in getattr(content, "_metadata", {}).items():
        if METADATA_KEY in metadata and unwrapped_name(f"{module}.backbone.".lstrip(".")) == weights.prefix:
            return json.loads(metadata[METADATA_KEY])
    return None


def _read_described(
    description: dict[str, Any], backbone: dict[str, Tensor], parts: dict[str, Tensor], path: Path, without_blocks: bool
) -> Source:
    check_format(description, FORMAT, path)
    spec = ModelSpec.from_dict(description["model"])
    outputs = len(backbone.get("head.weight", ()))
    if outputs != spec.outputs:  # The module has put a head of its own on the features.
        spec = spec.with_new_head(unnamed(outputs))
    state = parts | {f"backbone.{key}": value for key, value in backbone.items()}
    source = assemble(spec, blocks_on_meta(state, without_blocks), path)
    source.model.provenance = replace(source.model.provenance, knows_preprocessing=description["knows_preprocessing"])
    return source


def _choose(sets: list[WeightSet], wanted: str | None, path: Path) -> tuple[WeightSet, HeadChoice]:
    """`wanted` names a set, or a head and so the set that it belongs to."""
    names = [one.name for one in sets]
    if wanted is None or wanted in names:
        weights = usual_set(sets, path) if wanted is None else sets[names.index(wanted)]
        return weights, usual_head(weights, path)
    owners = {one: head for one in sets for head in linear_heads(one) if head.name == wanted}
    if not owners:
        raise no_such_set(wanted, names, path)
    weights = usual_set(list(owners), path)
    return weights, named_head(weights, owners[weights])


def _is_pretraining(sets: list[WeightSet]) -> bool:
    """Return whether the file is from DINO, MoCo or their like, whose heads are no classifiers."""
    return any(words_of(one.path) & {"teacher", "student", "momentum"} for one in sets)
