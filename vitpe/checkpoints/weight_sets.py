"""The sets of weights in a training checkpoint, such as an EMA's or a teacher's, and the choice among them."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from vitpe.checkpoints.renaming import shared_start
from vitpe.errors import UserError
from vitpe.models.param_groups import unwrapped_name

TRANSFORMERS_KERNELS = ("embeddings.patch_embeddings.projection.weight", "embeddings.patch_embedding.weight")
OPEN_CLIP_NORM = "ln_post.weight"
# The ends of keys that show where a ViT is. The first axis of each of these tensors is its width.
VIT_KEYS = ("patch_embed.proj.weight", "conv_proj.weight", "embeds.proj.weight", *TRANSFORMERS_KERNELS, OPEN_CLIP_NORM)
TABLE_KEYS = ("pos_embed", "encoder.pos_embedding")
# The entries in which scripts keep the model, the likeliest first.
_USUAL_ENTRIES = ("model.", "state_dict.", "model_state_dict.", "module.", "net.")
_ROLE_WORDS = {"teacher": {"teacher"}, "student": {"student"}, "ema": {"ema", "swa", "averaged", "momentum"}}


class Stored(NamedTuple):
    """A tensor, the entry of the file that holds it, as `state_dict.`, and its key there."""

    entry: str
    key: str
    tensor: Tensor

    @property
    def path(self) -> str:
        return self.entry + self.key


@dataclass(eq=False)
class WeightSet:
    """One ViT in a file.

    Attributes:
        role: last, ema, teacher or student.
        name: What `model.weights` calls it: its role, or where it is if another set has that role too.
        state: Its tensors, by their keys without the prefix.
        beside: Tensors outside it that belong with it, such as a head's.
    """

    entry: str
    prefix: str
    role: str
    name: str = ""
    state: dict[str, Tensor] = field(default_factory=dict)
    beside: list[Stored] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.entry + self.prefix

    @property
    def parent(self) -> str:
        """The prefix of the module that holds this ViT."""
        return re.sub(r"[^.]+\.$", "", self.prefix)

    def take_siblings(self, *starts: str) -> dict[str, Tensor]:
        """Remove from `beside` the parent module's tensors whose keys begin so, and return them by those keys."""
        wanted = tuple(self.parent + start for start in starts)
        taken = [stored for stored in self.beside if stored.entry == self.entry and stored.key.startswith(wanted)]
        paths = {stored.path for stored in taken}
        self.beside = [stored for stored in self.beside if stored.path not in paths]
        return {stored.key.removeprefix(self.parent): stored.tensor for stored in taken}

    def label(self, stored: Stored) -> str:
        return stored.key if stored.entry == self.entry else stored.path


def words_of(path: str) -> set[str]:
    return set(re.split(r"[^a-z]+", path.lower()))


def stored_tensors(content: Any, entry: str = "", parents: tuple[int, ...] = ()) -> Iterator[Stored]:
    """Every tensor, however deep."""
    content = vars(content) if isinstance(content, Namespace) else content
    if isinstance(content, dict | list | tuple) and id(content) not in parents:
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            if isinstance(value, Tensor):
                yield Stored(entry, unwrapped_name(str(key)), value)
            else:
                yield from stored_tensors(value, f"{entry}{key}.", (*parents, id(content)))


def find_sets(content: Any) -> list[WeightSet]:
    def role(path: str) -> str:
        # Lightning's WeightAveraging puts the average in the usual place, and moves the live weights.
        if path.startswith("state_dict.") and "current_model_state" in content:
            return "ema"
        return next((name for name, words in _ROLE_WORDS.items() if words & words_of(path)), "last")

    tensors = list(stored_tensors(content))
    places = _places(tensors, VIT_KEYS) or _places(tensors, TABLE_KEYS)
    sets = [WeightSet(entry, prefix, role(entry + prefix)) for entry, prefix in places]
    for stored in tensors:
        if owners := [one for one in sets if stored.entry == one.entry and stored.key.startswith(one.prefix)]:
            owner = max(owners, key=lambda one: len(one.prefix))
            owner.state[stored.key.removeprefix(owner.prefix)] = stored.tensor
            continue
        nearness = {one: len(shared_start([one.path, stored.path])) for one in sets}
        for one in sets:
            if nearness[one] == max(nearness.values()) and one.role == role(stored.path):
                one.beside.append(stored)
    roles = [one.role for one in sets]
    for one in sets:
        short = one.prefix if len({other.entry for other in sets}) == 1 else one.path
        one.name = one.role if roles.count(one.role) == 1 else short.rstrip(".") or one.role
    return sets


def usual_set(sets: Sequence[WeightSet], origin: object) -> WeightSet:
    """The set that the library that wrote the file would take."""
    if len(sets) == 1:
        return sets[0]
    roles = {role: [one for one in sets if one.role == role] for role in (*_ROLE_WORDS, "last")}
    # timm and Lightning score their average. DeiT's script, which calls it model_ema, and MoCo do not.
    scored = [one for one in roles["ema"] if one.entry == "state_dict_ema."]
    if any(one.entry == "current_model_state." for one in sets):
        scored = roles["ema"]
    if roles["teacher"] and roles["student"]:
        # DINO's teacher is the average of its student. One of another shape is what the student was distilled from.
        likely = roles["teacher"] if _shapes(roles["teacher"][0]) == _shapes(roles["student"][0]) else []
    else:
        likely = scored or roles["last"]
    for entry in _USUAL_ENTRIES:
        likely = [one for one in likely if one.entry == entry] or likely
    # A module that has two names is stored under both.
    if len({tuple(tensor.data_ptr() for tensor in one.state.values()) for one in likely}) != 1:
        raise UserError(
            f"{origin} holds several sets of weights, and does not say which is the model. "
            f"Choose with --model.weights: {', '.join(one.name for one in sets)}."
        )
    return min(likely, key=lambda one: len(one.path))


def no_such_set(wanted: str, names: Sequence[str], origin: object) -> UserError:
    return UserError(f"model.weights is '{wanted}', but {origin} holds only these sets of weights: {', '.join(names)}.")


def choice_note(taken: str, names: Sequence[str]) -> list[str]:
    others = ", ".join(f"'{name}'" for name in names if name != taken)
    return [f"Took the weights '{taken}'. It also holds {others}; --model.weights chooses."] if others else []


def _places(tensors: list[Stored], anchors: tuple[str, ...]) -> list[tuple[str, str]]:
    ends = ((stored, anchor) for stored in tensors for anchor in anchors if f".{stored.key}".endswith(f".{anchor}"))
    return list(dict.fromkeys((stored.entry, stored.key.removesuffix(anchor)) for stored, anchor in ends))


def _shapes(one: WeightSet) -> dict[str, Any]:
    return {key: tensor.shape for key, tensor in one.state.items() if not key.startswith("head")}
