"""The classifier of a ViT that is part of somebody's own module, where it may have any name."""

from typing import NamedTuple

from torch import Tensor

from vitpe.checkpoints.renaming import shared_start
from vitpe.checkpoints.weight_sets import KERNELS, Stored, WeightSet, words_of
from vitpe.errors import UserError, first_few

_OWN = ("head", "heads.head")
_ADDED = ("classifier.", "fc.")
_INSIDE = ("head.", "heads.", *_ADDED)
# Words in the names of layers that serve only training.
_NO_CLASSIFIER = {
    *("loss", "criterion", "metric", "metrics", "optimizer", "callbacks", "hyper"),
    *("proj", "projection", "projector", "predictor", "decoder", "dino", "ibot"),
}


class Head(NamedTuple):
    """A layer, by its name in the file. `own` says that it is where the ViT's library puts its head."""

    name: str
    weight: Tensor
    bias: Tensor | None
    own: bool


def linear_heads(weights: WeightSet) -> list[Head]:
    """The layers that could read the ViT's features."""
    state = weights.state
    table = state.get("pos_embed", state.get("encoder.pos_embedding"))
    width = next((len(state[key]) for key in KERNELS if key in state), None) if table is None else table.shape[-1]
    return [layer for layer in _layers(weights) if layer.weight.ndim == 2 and layer.weight.shape[1] == width]


def usual_head(weights: WeightSet, origin: object) -> tuple[Head | None, list[str]]:
    """The head, if the file leaves no doubt about it, and notes for the user."""
    layers, linear = _layers(weights), linear_heads(weights)
    names = ", ".join(head.name for head in linear)
    if own := next((head for head in linear if head.own), None):
        read = own.weight.shape  # Another layer may take this one's outputs, or take its place.
        rivals = [one.name for one in layers if not one.own and one.weight.ndim == 2 and one.weight.shape[1] in read]
        if rivals:
            raise UserError(
                f"{origin} holds both the ViT's own head, {own.name}, and {first_few(rivals)}, and does not say how "
                f"they are used. To take one linear layer as the head, name it with --model.weights: {names}."
            )
        others = first_few([layer.name for layer in layers if not layer.own])
        return own, [f"It also has {others}. If your module runs those, its outputs differ."] if others else []
    if len(layers) == len(linear) == 1:
        return linear[0], []
    if not layers:
        return None, []
    cure = f" If one of {names} reads the features directly, name it with --model.weights." if linear else ""
    found = first_few([layer.name for layer in layers])
    return None, [
        f"A head must be one linear layer on the features, and this has {found}. Only features are kept.{cure}"
    ]


def with_head(weights: WeightSet, head: Head | None) -> dict[str, Tensor]:
    """The ViT's tensors, with that head alone."""
    if head is not None and head.own:
        return {key: value for key, value in weights.state.items() if not key.startswith(_ADDED)}
    state = {key: value for key, value in weights.state.items() if not key.startswith((*_INSIDE, "head_dist."))}
    if head is not None:
        bias = head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias
        # A distilled DeiT's features are the mean of two tokens, and its output is the mean of two heads.
        for name in ("head", "head_dist") if "dist_token" in state else ("head",):
            state |= {f"{name}.weight": head.weight, f"{name}.bias": bias}
    return state


def _layers(weights: WeightSet) -> list[Head]:
    inside = [
        Stored(weights.entry, weights.prefix + key, tensor)
        for key, tensor in weights.state.items()
        if key.startswith(_INSIDE)
    ]
    beside = [stored for stored in weights.beside if not _serves_only_training(stored, weights)]
    tensors = {weights.label(stored): stored.tensor for stored in (*inside, *beside)}
    own = [weights.prefix + name for name in _OWN]
    layers = []
    for key, tensor in tensors.items():
        name, _, leaf = key.rpartition(".")
        # A vector with no bias is no layer: a loss keeps its class weights so.
        if "weight" in leaf and (tensor.ndim > 1 or f"{name}.bias" in tensors or "norm" in name):
            layers.append(Head(name if leaf == "weight" else key, tensor, tensors.get(f"{name}.bias"), name in own))
    return layers


def _serves_only_training(stored: Stored, weights: WeightSet) -> bool:
    own_part = stored.path.split(".")[len(shared_start([stored.path, weights.path])) :]
    return bool(_NO_CLASSIFIER & words_of(".".join(own_part)))
