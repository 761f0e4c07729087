"""Find the sets of weights in a training checkpoint, such as an EMA's or a teacher's, and choose among them."""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitpe.checkpoints.convert import StateDict, common_prefix
from vitpe.errors import UserError
from vitpe.models.param_groups import unwrapped_name

# The keys by which each library's ViT is recognised.
TIMM_PATCH_KERNEL = "patch_embed.proj.weight"
TORCHVISION_PATCH_KERNEL = "conv_proj.weight"
OPEN_CLIP_NORM = "ln_post.weight"
_NAFLEX_PATCH_KERNEL = "embeds.proj.weight"
_TRANSFORMERS_TOWER_KERNEL = "embeddings.patch_embedding.weight"
TRANSFORMERS_PATCH_KERNELS = ("embeddings.patch_embeddings.projection.weight", _TRANSFORMERS_TOWER_KERNEL)
# The first axis of each of these tensors is the ViT's width.
_VIT_KEYS = (
    TIMM_PATCH_KERNEL,
    TORCHVISION_PATCH_KERNEL,
    _NAFLEX_PATCH_KERNEL,
    *TRANSFORMERS_PATCH_KERNELS,
    OPEN_CLIP_NORM,
)
# timm's and torchvision's.
_TABLE_KEYS = ("pos_embed", "encoder.pos_embedding")

# What transformers' own classes keep beside the backbone. These need no choice of a head.
_TRANSFORMERS_PARTS = ("cls_classifier.", "distillation_classifier.", "visual_projection.")
# Of open_clip's models and of transformers'.
_TEXT_TOWER_PARTS = (
    "transformer.",
    "token_embedding.",
    "positional_embedding",
    "ln_final.",
    "text_projection",
    "text.",
    "text_model.",
    "logit_scale",
    "logit_bias",
)

# The entries in which scripts keep the model, the likeliest first.
_MODEL_ENTRIES = ("model.", "state_dict.", "model_state_dict.", "module.", "net.")
_ROLE_WORDS = {"teacher": {"teacher"}, "student": {"student"}, "ema": {"ema", "swa", "averaged", "momentum"}}


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint.

    Attributes:
        entry: The dotted path of the dictionary that holds it, such as `state_dict.`. Empty at the top of the file.
        key: Its key there, without the prefixes that DDP and compilation add.
        tensor: The tensor.
    """

    entry: str
    key: str
    tensor: Tensor

    @property
    def path(self) -> str:
        """Where the tensor is in the file."""
        return self.entry + self.key


@dataclass(eq=False)
class WeightSet:
    """One ViT in a checkpoint.

    Attributes:
        entry: The dotted path of the dictionary that holds it, as for a `StoredTensor`.
        prefix: What its keys there begin with, such as `model.backbone.`.
        role: last, ema, teacher or student.
        name: What `model.weights` calls it: its role, or where it is if another set has that role too.
        state: Its tensors, by their keys without the prefix.
        library_parts: The tensors that its library keeps beside a backbone, such as CLIP's projection or a vitpe
            model's table, by their keys in the parent module.
        outside: The other tensors outside it that belong with it, such as those of the user's head.
    """

    entry: str
    prefix: str
    role: str
    name: str = ""
    state: StateDict = field(default_factory=dict)
    library_parts: StateDict = field(default_factory=dict)
    outside: list[StoredTensor] = field(default_factory=list)

    @property
    def path(self) -> str:
        """Where the ViT is in the file."""
        return self.entry + self.prefix

    @property
    def parent_prefix(self) -> str:
        """The prefix of the module that holds the ViT."""
        return _parent_prefix(self.prefix)

    @property
    def is_vit(self) -> bool:
        """Whether this is more than a table, which `load_table` also takes."""
        return any(key in self.state for key in _VIT_KEYS)

    @property
    def is_transformers(self) -> bool:
        """Whether the keys are transformers'."""
        return any(key in self.state for key in TRANSFORMERS_PATCH_KERNELS)

    @property
    def is_transformers_tower(self) -> bool:
        """Whether the keys are those of transformers' CLIP or SigLIP."""
        return _TRANSFORMERS_TOWER_KERNEL in self.state

    @property
    def has_projection(self) -> bool:
        """Whether CLIP's projection follows the ViT: transformers', open_clip's, or open_clip's on a timm model."""
        if self.is_transformers:
            return "visual_projection.weight" in self.state | self.library_parts
        return (OPEN_CLIP_NORM in self.state and "proj" in self.state) or "head.proj.weight" in self.library_parts

    @property
    def embed_dim(self) -> int:
        """The ViT's width, or 0 if no tensor shows it."""
        table = find_table(self.state)
        if table is not None:
            return table.shape[-1]
        for key in _VIT_KEYS:
            if key in self.state:
                return len(self.state[key])
        return 0

    def name_of(self, stored: StoredTensor) -> str:
        """Return what messages and `model.weights` call a tensor: its key, or its whole path if in another entry."""
        return stored.key if stored.entry == self.entry else stored.path


def find_weight_sets(content: Any) -> list[WeightSet]:
    """Return the ViTs in a checkpoint, or if it has none, whatever has a position embedding."""
    tensors = list(iter_tensors(content))
    locations = _find_modules(tensors, _VIT_KEYS) or _find_modules(tensors, _TABLE_KEYS)
    weight_sets = [WeightSet(entry, prefix, role=_role(entry + prefix, content)) for entry, prefix in locations]
    for stored in tensors:
        _assign_tensor(stored, weight_sets, content)
    for weights in weight_sets:
        weights.name = _set_name(weights, weight_sets)
        _separate_library_parts(weights)
    return weight_sets


def default_weight_set(weight_sets: Sequence[WeightSet], origin: object) -> WeightSet:
    """Return the set that the library that wrote the file would take, and refuse a file that leaves that open."""
    if len(weight_sets) == 1:
        return weight_sets[0]
    candidates = _candidates_by_role(weight_sets)
    for entry in _MODEL_ENTRIES:
        in_entry = [weights for weights in candidates if weights.entry == entry]
        if in_entry:
            candidates = in_entry
            break
    # A module that has two names is stored under both, and counts once.
    distinct_storages = {tuple(tensor.data_ptr() for tensor in weights.state.values()) for weights in candidates}
    if len(distinct_storages) != 1:
        raise UserError(
            f"{origin} holds several sets of weights, and does not say which is the model. "
            f"Choose with --model.weights: {', '.join(weights.name for weights in weight_sets)}."
        )
    return min(candidates, key=lambda weights: len(weights.path))


def iter_tensors(content: Any, entry: str = "", ancestor_ids: tuple[int, ...] = ()) -> Iterator[StoredTensor]:
    """Yield every tensor in a checkpoint, however deep. A container that holds itself is entered once."""
    if isinstance(content, Namespace):
        content = vars(content)
    if not isinstance(content, dict | list | tuple) or id(content) in ancestor_ids:
        return
    items = content.items() if isinstance(content, dict) else enumerate(content)
    for key, value in items:
        if isinstance(value, Tensor):
            yield StoredTensor(entry, unwrapped_name(str(key)), value)
        else:
            yield from iter_tensors(value, f"{entry}{key}.", (*ancestor_ids, id(content)))


def find_table(state: Mapping[str, Tensor]) -> Tensor | None:
    """Return the position embedding of a state dict with timm's or torchvision's keys, if it has one."""
    for key in _TABLE_KEYS:
        if key in state:
            return state[key]
    return None


def split_words(path: str) -> set[str]:
    """Return the lower-case words in a key or a path."""
    return set(re.split(r"[^a-z]+", path.lower()))


def unknown_weights_error(requested: str, available: Sequence[str], origin: object) -> UserError:
    """Return the error for a `model.weights` that names none of a file's sets."""
    return UserError(
        f"model.weights is '{requested}', but {origin} holds only these sets of weights: {', '.join(available)}."
    )


def weights_choice_notes(chosen: str, available: Sequence[str]) -> list[str]:
    """Return a note that says which set was taken, if the file has others."""
    others = ", ".join(f"'{name}'" for name in available if name != chosen)
    if not others:
        return []
    return [f"Took the weights '{chosen}'. It also holds {others}; --model.weights chooses."]


def _find_modules(tensors: list[StoredTensor], keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the entry and the prefix of each module that has one of these keys."""
    locations = []
    for stored in tensors:
        for key in keys:
            if stored.key == key or stored.key.endswith(f".{key}"):
                locations.append((stored.entry, stored.key.removesuffix(key)))
    return list(dict.fromkeys(locations))


def _role(path: str, content: Any) -> str:
    """Return the role of the weights at a path in a checkpoint: last, ema, teacher or student."""
    # Lightning's WeightAveraging puts the average in the usual place, and the live weights in another entry.
    if path.startswith("state_dict.") and "current_model_state" in content:
        return "ema"
    words = split_words(path)
    for role, role_words in _ROLE_WORDS.items():
        if words & role_words:
            return role
    return "last"


def _assign_tensor(stored: StoredTensor, weight_sets: list[WeightSet], content: Any) -> None:
    """Add a tensor to the innermost set that contains it, or else to the `outside` of the nearest with its role."""
    containing = [
        weights for weights in weight_sets if stored.entry == weights.entry and stored.key.startswith(weights.prefix)
    ]
    if containing:
        innermost = max(containing, key=lambda weights: len(weights.prefix))
        innermost.state[stored.key.removeprefix(innermost.prefix)] = stored.tensor
        return
    shared_depths = [len(common_prefix([weights.path, stored.path])) for weights in weight_sets]
    for weights, depth in zip(weight_sets, shared_depths, strict=True):
        if depth == max(shared_depths) and weights.role == _role(stored.path, content):
            weights.outside.append(stored)


def _set_name(weights: WeightSet, weight_sets: list[WeightSet]) -> str:
    """Return a set's role if no other has it, and else as much of its path as tells it from the others."""
    if [other.role for other in weight_sets].count(weights.role) == 1:
        return weights.role
    all_in_one_entry = all(other.entry == weights.entry for other in weight_sets)
    path = weights.prefix if all_in_one_entry else weights.path
    return path.rstrip(".") or weights.role


def _separate_library_parts(weights: WeightSet) -> None:
    """Take out of `outside` what the ViT's library keeps there, so that none of it passes for the user's head."""
    parent = weights.parent_prefix
    if weights.is_transformers_tower or OPEN_CLIP_NORM in weights.state:
        _pop_outside(weights, parent, _TEXT_TOWER_PARTS)
    if weights.is_transformers:
        weights.library_parts = _pop_outside(weights, parent, _TRANSFORMERS_PARTS)
    elif weights.prefix.endswith("visual.trunk."):  # open_clip around a timm model.
        weights.library_parts = _pop_outside(weights, parent, ("head.",))
        _pop_outside(weights, _parent_prefix(parent), _TEXT_TOWER_PARTS)
    elif weights.prefix.endswith("backbone."):  # A vitpe model.
        weights.library_parts = _pop_outside(weights, parent, ("position.", "relative."))


def _pop_outside(weights: WeightSet, module_prefix: str, parts: tuple[str, ...]) -> StateDict:
    """Remove these parts of a module from a set's `outside`, and return their tensors by their keys in the module."""
    prefixes = tuple(module_prefix + part for part in parts)
    removed = [
        stored for stored in weights.outside if stored.entry == weights.entry and stored.key.startswith(prefixes)
    ]
    removed_paths = {stored.path for stored in removed}
    weights.outside = [stored for stored in weights.outside if stored.path not in removed_paths]
    return {stored.key.removeprefix(module_prefix): stored.tensor for stored in removed}


def _parent_prefix(prefix: str) -> str:
    return re.sub(r"[^.]+\.$", "", prefix)


def _candidates_by_role(weight_sets: Sequence[WeightSet]) -> list[WeightSet]:
    """Return the sets whose role the library that wrote the file would score."""

    def with_role(role: str) -> list[WeightSet]:
        return [weights for weights in weight_sets if weights.role == role]

    teachers = with_role("teacher")
    students = with_role("student")
    if teachers and students:
        # DINO's teacher is the average of its student. One of another shape is what the student was distilled from.
        is_average = _backbone_shapes(teachers[0]) == _backbone_shapes(students[0])
        return teachers if is_average else []

    # timm and Lightning score their average. DeiT's script, which calls it model_ema, and MoCo do not.
    averages = with_role("ema")
    is_lightning_average = any(weights.entry == "current_model_state." for weights in weight_sets)
    if not is_lightning_average:
        averages = [weights for weights in averages if weights.entry == "state_dict_ema."]
    return averages or with_role("last")


def _backbone_shapes(weights: WeightSet) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in weights.state.items() if not key.startswith("head")}
