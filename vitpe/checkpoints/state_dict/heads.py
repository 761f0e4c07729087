"""Find the classifier of a ViT that was part of the user's own module, where it may have any name."""

from typing import NamedTuple

from torch import Tensor

from vitpe.checkpoints.convert import StateDict, common_prefix
from vitpe.checkpoints.state_dict.weight_sets import StoredTensor, WeightSet, split_words
from vitpe.errors import UserError, first_few

# Where timm and torchvision put a ViT's head.
_BUILTIN_HEADS = ("head", "heads.head")
# Where users add a head to the ViT's own module.
ADDED_HEAD_PREFIXES = ("classifier.", "fc.")
_HEAD_PREFIXES = ("head.", "heads.", *ADDED_HEAD_PREFIXES)
# Words in the names of tensors that serve only training.
_TRAINING_STATE_WORDS = {"loss", "criterion", "metric", "metrics", "optimizer", "callbacks", "hyper"}
_PRETRAINING_HEAD_WORDS = {"proj", "projection", "projector", "predictor", "decoder", "dino", "ibot"}
# Words in the names of counters and of a loss's class weights, which are no layers.
_COUNTER_WORDS = {"weight", "weights", "averaged", "decay", "step", "updates", "initted", "tracked", "acc", "accuracy"}
_TORCH_BATCH_NORM_EPS = 1e-5
_MAE_BATCH_NORM_EPS = 1e-6


class Layer(NamedTuple):
    """A layer that may be a head, or part of one.

    Attributes:
        name: Its name in the file.
        weight: Its weight, or the running mean of a batch norm that has none.
        bias: Its bias, if it has one.
        is_builtin: It is where the ViT's library puts its head.
    """

    name: str
    weight: Tensor
    bias: Tensor | None
    is_builtin: bool

    def bias_or_zeros(self) -> Tensor:
        """Return the bias, or zeros for a layer that has none."""
        if self.bias is None:
            return self.weight.new_zeros(len(self.weight))
        return self.bias


class HeadChoice(NamedTuple):
    """The head that was chosen for a set of weights.

    Attributes:
        head: The linear layer, if there is one.
        notes: What was assumed.
        problem: Why there is no head, although the file has layers that make one.
        ambiguity: Why the head's outputs may not be those of the module that was saved.
    """

    head: Layer | None
    notes: tuple[str, ...] = ()
    problem: str | None = None
    ambiguity: str | None = None


def choose_default_head(weights: WeightSet, origin: object) -> HeadChoice:
    """Choose the head of a set of weights, if the file leaves no doubt about which layer that is."""
    layers = _find_layers(weights)
    if not layers:
        return HeadChoice(None)
    layer_names = [layer.name for layer in layers]
    candidates = find_linear_heads(weights)
    candidate_names = ", ".join(head.name for head in candidates)

    builtin = next((head for head in candidates if head.is_builtin), None)
    if builtin is not None:
        # Another linear layer may read this one's outputs, or read the features in its place.
        rivals = [
            layer.name
            for layer in layers
            if not layer.is_builtin and layer.weight.ndim == 2 and layer.weight.shape[1] in builtin.weight.shape
        ]
        if rivals:
            raise UserError(
                f"{origin} holds both the ViT's own head, {builtin.name}, and {first_few(rivals)}, and does not say "
                "how they are used. To take one linear layer as the head, name it with --model.weights: "
                f"{candidate_names}."
            )
        return HeadChoice(builtin, ambiguity=_describe_unused(weights, builtin, used_layers=[builtin.name]))

    if len(candidates) == 1:
        head = candidates[0]
        choice = choose_head(weights, head) if len(layers) == 1 else _fold_batch_norm(weights, head)
        if choice is not None:
            return choice._replace(ambiguity=_describe_unused(weights, head, used_layers=layer_names))

    problem = f"A head must be one linear layer on the features, and this has {first_few(layer_names)}."
    if candidates:
        problem += f" If one of {candidate_names} reads the features directly, name it with --model.weights."
    return HeadChoice(None, problem=problem)


def choose_head(weights: WeightSet, head: Layer) -> HeadChoice:
    """Take a layer as the head, whatever else the module holds. A batch norm that is its only other layer is kept."""
    if head.is_builtin:
        return HeadChoice(head)
    folded = _fold_batch_norm(weights, head)
    if folded is not None:
        return folded
    note = f"Its head is {head.name}. Assumed: that reads the ViT's pooled features directly."
    return HeadChoice(head, notes=(note,))


def find_linear_heads(weights: WeightSet) -> list[Layer]:
    """Return the linear layers that could read the ViT's features."""
    feature_dims = [weights.embed_dim]
    # transformers' DINOv2 classifiers read the class token and the mean patch.
    if any(key.endswith("layer_scale1.lambda1") for key in weights.state):
        feature_dims.append(2 * weights.embed_dim)
    linear_layers = [layer for layer in _find_layers(weights) if layer.weight.ndim == 2]
    return [layer for layer in linear_layers if layer.is_builtin or layer.weight.shape[1] in feature_dims]


def state_with_head(weights: WeightSet, head: Layer | None) -> StateDict:
    """Return the ViT's tensors, with this head in place of any other."""
    if head is not None and head.is_builtin:
        state = {key: tensor for key, tensor in weights.state.items() if not key.startswith(ADDED_HEAD_PREFIXES)}
        if "head.weight" in state:
            state["head.bias"] = head.bias_or_zeros()
        return state

    head_prefixes = (*_HEAD_PREFIXES, "head_dist.")
    state = {key: tensor for key, tensor in weights.state.items() if not key.startswith(head_prefixes)}
    if head is not None:
        # A distilled DeiT's features are the mean of two tokens, and its output is the mean of two heads.
        names = ["head", "head_dist"] if "dist_token" in state else ["head"]
        for name in names:
            state[f"{name}.weight"] = head.weight
            state[f"{name}.bias"] = head.bias_or_zeros()
    return state


def _fold_batch_norm(weights: WeightSet, linear: Layer) -> HeadChoice | None:
    """Fold a batch norm on the features into the linear layer after it, as in a linear probe.

    Returns None unless those two are surely the whole head.
    """
    if len(_find_layers(weights)) != 2:
        return None
    tensors = _head_tensors_by_name(weights)
    norm = next((key.removesuffix(".running_mean") for key in tensors if key.endswith(".running_mean")), None)
    if norm is None:
        return None
    mean = tensors[f"{norm}.running_mean"]
    out_features, in_features = linear.weight.shape
    # With as many outputs as features, the norm could be on either side.
    if len(mean) != in_features or out_features == in_features:
        return None

    is_mae_probe = norm == f"{weights.prefix}head.0" and f"{norm}.weight" not in tensors
    eps = _MAE_BATCH_NORM_EPS if is_mae_probe else _TORCH_BATCH_NORM_EPS
    scale = tensors.get(f"{norm}.weight", 1) / (tensors[f"{norm}.running_var"].float() + eps).sqrt()
    shift = tensors.get(f"{norm}.bias", 0) - mean * scale
    weight = linear.weight.float()
    folded = Layer(linear.name, weight * scale, linear.bias_or_zeros() + weight @ shift, is_builtin=False)
    note = f"Its head is {linear.name}, with the batch norm {norm} folded in. Assumed: an epsilon of {eps:g}."
    return HeadChoice(folded, notes=(note,))


def _describe_unused(weights: WeightSet, head: Layer, used_layers: list[str]) -> str | None:
    """Return a sentence on the module's further layers and tensors, such as a temperature, if it has any."""
    unused = [layer.name for layer in _find_layers(weights) if layer.name not in used_layers]
    for stored in _head_tensors(weights):
        name = weights.name_of(stored)
        module = name.rpartition(".")[0]
        is_in_a_layer = module in used_layers or module in unused
        is_counter = bool(_COUNTER_WORDS & split_words(name))
        if stored.entry == weights.entry and not is_in_a_layer and not is_counter:
            unused.append(name)
    if not unused:
        return None
    return (
        f"It also has {first_few(unused)}, and does not say how its module uses that. If the outputs are those of "
        f"the ViT and its head alone, add --model.weights {head.name}."
    )


def _find_layers(weights: WeightSet) -> list[Layer]:
    """Return the layers that `_head_tensors` make up."""
    tensors = _head_tensors_by_name(weights)
    builtin_names = [weights.prefix + name for name in _BUILTIN_HEADS]
    layers = []
    for key, tensor in tensors.items():
        module, _, parameter = key.rpartition(".")
        bias = tensors.get(f"{module}.bias")
        # A vector with no bias is no layer: a loss keeps its class weights so.
        if "weight" in parameter and (tensor.ndim > 1 or bias is not None or "norm" in module):
            name = module if parameter == "weight" else key
            layers.append(Layer(name, tensor, bias, is_builtin=module in builtin_names))
        elif parameter == "running_mean" and f"{module}.weight" not in tensors:
            layers.append(Layer(module, tensor, None, is_builtin=False))
    return layers


def _head_tensors(weights: WeightSet) -> list[StoredTensor]:
    """Return the tensors that may belong to a head: those under a head's name in the ViT, and those outside it."""
    inside = []
    # transformers' SigLIP calls its attention pool the head.
    if "head.probe" not in weights.state:
        for key, tensor in weights.state.items():
            if key.startswith(_HEAD_PREFIXES):
                inside.append(StoredTensor(weights.entry, weights.prefix + key, tensor))
    return inside + [stored for stored in weights.outside if not _is_training_only(stored, weights)]


def _head_tensors_by_name(weights: WeightSet) -> StateDict:
    return {weights.name_of(stored): stored.tensor for stored in _head_tensors(weights)}


def _is_training_only(stored: StoredTensor, weights: WeightSet) -> bool:
    """Return whether a tensor serves only training, by the part of its path that it does not share with the ViT."""
    shared_depth = len(common_prefix([stored.path, weights.path]))
    words = split_words(".".join(stored.path.split(".")[shared_depth:]))
    return bool(words & (_TRAINING_STATE_WORDS | _PRETRAINING_HEAD_WORDS))
