"""The classifier of a ViT that is part of somebody's own module, where it may have any name."""

from typing import NamedTuple

from torch import Tensor

from vitpe.checkpoints.renaming import shared_start
from vitpe.checkpoints.weight_sets import TABLE_KEYS, VIT_KEYS, Stored, WeightSet, words_of
from vitpe.errors import UserError, first_few

_OWN = ("head", "heads.head")
_ADDED = ("classifier.", "fc.")
_INSIDE = ("head.", "heads.", *_ADDED)
# Words in the names of tensors that serve only training.
_NO_CLASSIFIER = {
    *("loss", "criterion", "metric", "metrics", "optimizer", "callbacks", "hyper"),
    *("proj", "projection", "projector", "predictor", "decoder", "dino", "ibot"),
}
# Those of counters and of a loss's class weights, which are no layers.
_BOOKKEEPING = {"weight", "weights", "averaged", "decay", "step", "updates", "initted", "tracked", "acc", "accuracy"}


class Head(NamedTuple):
    """A layer, by its name in the file. `own` says that it is where the ViT's library puts its head."""

    name: str
    weight: Tensor
    bias: Tensor | None
    own: bool


class HeadChoice(NamedTuple):
    """The head of a set of weights.

    Attributes:
        notes: What was assumed.
        problem: Why there is no head, although the file has layers that make one.
        doubt: Why the head's outputs may not be those of the module that was saved.
    """

    head: Head | None
    notes: tuple[str, ...] = ()
    problem: str | None = None
    doubt: str | None = None


def linear_heads(weights: WeightSet) -> list[Head]:
    """The layers that could read the ViT's features."""
    state = weights.state
    table = next((state[key] for key in TABLE_KEYS if key in state), None)
    width = next((len(state[key]) for key in VIT_KEYS if key in state), 0) if table is None else table.shape[-1]
    # transformers' DINOv2 classifiers read the class token and the mean patch.
    widths = (width, 2 * width) if any(key.endswith("layer_scale1.lambda1") for key in state) else (width,)
    layers = (layer for layer in _layers(weights) if layer.weight.ndim == 2)
    return [layer for layer in layers if layer.own or layer.weight.shape[1] in widths]


def usual_head(weights: WeightSet, origin: object) -> HeadChoice:
    """Return the head, if the file leaves no doubt about it."""
    layers = _layers(weights)
    linear = linear_heads(weights)
    names = ", ".join(head.name for head in linear)
    if own := next((head for head in linear if head.own), None):
        read = own.weight.shape  # Another layer may take this one's outputs, or take its place.
        rivals = [one.name for one in layers if not one.own and one.weight.ndim == 2 and one.weight.shape[1] in read]
        if rivals:
            raise UserError(
                f"{origin} holds both the ViT's own head, {own.name}, and {first_few(rivals)}, and does not say how "
                f"they are used. To take one linear layer as the head, name it with --model.weights: {names}."
            )
        return HeadChoice(own, doubt=_doubt(weights, own, {own.name}))
    if not layers:
        return HeadChoice(None)
    if len(layers) == len(linear) == 1:
        return named_head(weights, linear[0])._replace(doubt=_doubt(weights, linear[0], {linear[0].name}))
    if len(linear) == 1 and (folded := _fold_batch_norm(weights, linear[0])):
        return folded._replace(doubt=_doubt(weights, linear[0], {layer.name for layer in layers}))
    problem = (
        f"A head must be one linear layer on the features, and this has {first_few([one.name for one in layers])}."
    )
    if linear:
        problem += f" If one of {names} reads the features directly, name it with --model.weights."
    return HeadChoice(None, problem=problem)


def named_head(weights: WeightSet, head: Head) -> HeadChoice:
    """Take a layer as the head, whatever else the module holds, but for a batch norm that is its only other layer."""
    if head.own:
        return HeadChoice(head)
    note = f"Its head is {head.name}. Assumed: that reads the ViT's pooled features directly."
    return _fold_batch_norm(weights, head) or HeadChoice(head, (note,))


def with_head(weights: WeightSet, head: Head | None) -> dict[str, Tensor]:
    """The ViT's tensors, with that head alone."""
    if head is not None and head.own:
        state = {key: value for key, value in weights.state.items() if not key.startswith(_ADDED)}
        return state | ({"head.bias": bias_of(head)} if "head.weight" in state else {})
    state = {key: value for key, value in weights.state.items() if not key.startswith((*_INSIDE, "head_dist."))}
    if head is not None:
        # A distilled DeiT's features are the mean of two tokens, and its output is the mean of two heads.
        for name in ("head", "head_dist") if "dist_token" in state else ("head",):
            state |= {f"{name}.weight": head.weight, f"{name}.bias": bias_of(head)}
    return state


def bias_of(head: Head) -> Tensor:
    return head.weight.new_zeros(len(head.weight)) if head.bias is None else head.bias


def _fold_batch_norm(weights: WeightSet, linear: Head) -> HeadChoice | None:
    """Return one linear layer for a batch norm on the features and the layer after it, as in a linear probe."""
    tensors = {weights.label(stored): stored.tensor for stored in _around_the_vit(weights)}
    norm = next((key.removesuffix(".running_mean") for key in tensors if key.endswith(".running_mean")), None)
    outputs, width = linear.weight.shape
    if len(_layers(weights)) != 2:
        return None
    # With as many outputs as features, the norm could be on either side.
    if norm is None or len(tensors[f"{norm}.running_mean"]) != width or outputs == width:
        return None
    is_maes = norm == f"{weights.prefix}head.0" and f"{norm}.weight" not in tensors
    eps = 1e-6 if is_maes else 1e-5
    scale = tensors.get(f"{norm}.weight", 1) / (tensors[f"{norm}.running_var"].float() + eps).sqrt()
    shift = tensors.get(f"{norm}.bias", 0) - tensors[f"{norm}.running_mean"] * scale
    weight = linear.weight.float()
    folded = Head(linear.name, weight * scale, bias_of(linear) + weight @ shift, own=False)
    note = f"Its head is {linear.name}, with the batch norm {norm} folded in. Assumed: an epsilon of {eps:g}."
    return HeadChoice(folded, (note,))


def _doubt(weights: WeightSet, head: Head, used: set[str]) -> str | None:
    """Return a sentence on the module's further layers and tensors, such as a temperature, if it has any."""
    others = [layer.name for layer in _layers(weights) if layer.name not in used]
    for stored in _around_the_vit(weights):
        label = weights.label(stored)
        is_of_a_layer = label.rpartition(".")[0] in (*used, *others)
        if stored.entry == weights.entry and not is_of_a_layer and not _BOOKKEEPING & words_of(label):
            others.append(label)
    if not others:
        return None
    return (
        f"It also has {first_few(others)}, and does not say how its module uses that. If the answers are those of "
        f"the ViT and its head alone, add --model.weights {head.name}."
    )


def _around_the_vit(weights: WeightSet) -> list[Stored]:
    inside = [
        Stored(weights.entry, weights.prefix + key, tensor)
        for key, tensor in weights.state.items()
        # transformers' SigLIP calls its attention pool the head.
        if key.startswith(_INSIDE) and "head.probe" not in weights.state
    ]
    return inside + [stored for stored in weights.beside if not _serves_only_training(stored, weights)]


def _layers(weights: WeightSet) -> list[Head]:
    tensors = {weights.label(stored): stored.tensor for stored in _around_the_vit(weights)}
    own = [weights.prefix + name for name in _OWN]
    layers = []
    for key, tensor in tensors.items():
        name, _, leaf = key.rpartition(".")
        # A vector with no bias is no layer: a loss keeps its class weights so.
        if "weight" in leaf and (tensor.ndim > 1 or f"{name}.bias" in tensors or "norm" in name):
            layers.append(Head(name if leaf == "weight" else key, tensor, tensors.get(f"{name}.bias"), name in own))
        elif leaf == "running_mean" and f"{name}.weight" not in tensors:
            layers.append(Head(name, tensor, None, own=False))
    return layers


def _serves_only_training(stored: Stored, weights: WeightSet) -> bool:
    own_part = stored.path.split(".")[len(shared_start([stored.path, weights.path])) :]
    return bool(_NO_CLASSIFIER & words_of(".".join(own_part)))
