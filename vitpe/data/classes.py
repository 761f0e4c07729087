"""Match a dataset's classes to the outputs of a model's head, and name the outputs of a head that has no names.

Start at `match_classes_to_outputs`. Throughout, `classes` are the dataset's names and `head_names` the model's.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key

from vitpe.choices import ClassOrder
from vitpe.data.in_memory import is_in_memory
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few

# The names of a head's outputs, and a description for each name that has one.
ClassNames = tuple[tuple[str, ...], dict[str, str]]

_NUM_IMAGENET_CLASSES = 1000
# Libraries differ in a few spellings of ImageNet's classes, so it is enough if nearly all the names agree.
_MIN_IMAGENET_AGREEMENT = 0.95


class HeadSpec(Protocol):
    """What a `ModelSpec` says of a model's outputs."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each output."""

    @property
    def descriptions(self) -> Mapping[str, str]:
        """Words for the names that are ids, such as "tench, Tinca tinca" for n01440764."""

    @property
    def class_order(self) -> ClassOrder | None:
        """How the code that trained an unnamed head numbered its classes, if that is known."""


class UnknownClassOrder(UserError):
    """A head has as many outputs as the data has classes, and nothing says which is which."""


def match_classes_to_outputs(splits: DatasetSplits, head: HeadSpec) -> tuple[list[int], list[str]]:
    """Return the index of the head's output for each class, and a note for anything that was assumed.

    Ten ImageNet classes keep their indices among the 1000. A head of one logit counts as two outputs, 0 for no and 1
    for yes, unless the data is multi-label.

    Raises:
        UserError: A class has no output, two classes have the same one, or the order of the outputs is unknown.
    """
    classes = splits.classes
    outputs = find_outputs_by_name(classes, head.classes, head.descriptions)
    is_binary = len(head.classes) == 1 and not splits.multi_label
    num_outputs = 2 if is_binary else len(head.classes)
    if is_binary and len(classes) <= 2 and outputs.count(0) == 1:
        return [int(output == 0) for output in outputs], []

    if None in outputs:
        # Numbers from 1 in a label file may have been used as they are, or shifted down.
        may_be_shifted = splits.indexed and head.class_order is None and not _are_0_to_n(classes, num_outputs)
        if is_unnamed(head.classes) and len(classes) == num_outputs and not may_be_shifted:
            return _match_by_order(splits, head)
        if _classes_are_indices(splits, head.classes):
            return _match_by_index(classes, num_outputs), []
        missing = [name for name, output in zip(classes, outputs, strict=True) if output is None]
        raise UserError(
            f"The model has no output for the data's classes {first_few(missing)}. "
            f"Its own are {first_few(head.classes)}. "
            "Name the head's classes with --model.classes, give the folders the model's class names, "
            "or train a head for them with vitpe finetune."
        )
    if len(set(outputs)) < len(outputs):
        duplicates = [name for name, output in zip(classes, outputs, strict=True) if outputs.count(output) > 1]
        raise UserError(f"The data's classes {first_few(duplicates)} name the same output of the model. Merge them.")
    if _are_loss_targets(splits) and _are_0_to_n(head.classes, num_outputs) and outputs != list(map(int, classes)):
        raise UserError(
            f"The dataset's labels could be the indices of the model's outputs, or their names, which are "
            f"{first_few(head.classes)}. Give the dataset a `classes` attribute, with the name of each label."
        )
    return [output for output in outputs if output is not None], []


def find_outputs_by_name(
    classes: Sequence[str], head_names: Sequence[str], descriptions: Mapping[str, str]
) -> list[int | None]:
    """Return the index of the output that each class names, or None where none or several do.

    Args:
        classes: The dataset's names.
        head_names: The name of each output. An exact match wins. Failing that, case and separators are ignored.
        descriptions: Other words for some of `head_names`, with commas between synonyms.
    """
    exact: dict[str, set[int]] = defaultdict(set)
    normalized: dict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(head_names):
        exact[name].add(index)
        description = descriptions.get(name, name)
        for spelling in (name, description, *description.split(",")):
            normalized[_normalize_name(spelling)].add(index)
    matches = (exact.get(name) or normalized.get(_normalize_name(name), set()) for name in classes)
    return [min(indices) if len(indices) == 1 else None for indices in matches]


def head_matches_classes(splits: DatasetSplits, head: HeadSpec) -> bool:
    """Return whether the head was surely trained for these classes. Labels 0 to 4 could be any five things."""
    outputs = find_outputs_by_name(splits.classes, head.classes, head.descriptions)
    if None not in outputs and len(set(outputs)) == len(outputs):
        return True
    if is_unnamed(head.classes):
        return _are_0_to_n(splits.classes, len(head.classes)) and len(_possible_orders(splits, head)) == 1
    return _are_imagenet_indices(splits.classes, head.classes)


def are_output_indices(classes: Sequence[str], outputs: Sequence[int] | None, head_names: Sequence[str]) -> bool:
    """Return whether `match_classes_to_outputs`, in giving `outputs`, read the classes as indices and not as names."""
    if not outputs or any(name.isdecimal() for name in head_names):
        return False
    return [_normalize_name(name) for name in classes] == [str(output) for output in outputs]


def head_names_for_training(splits: DatasetSplits, head: HeadSpec) -> list[str] | None:
    """Return new names for a head that is about to be trained on these classes, or None if it can keep its names."""
    classes = splits.classes
    head_names = head.classes
    if is_unnamed(head_names) and len(head_names) == len(classes):
        orders = list(_possible_orders(splits, head).values())
        return list(orders[0] if orders else classes)
    has_spare_outputs = len(head_names) > len(classes)
    if head_matches_classes(splits, head) or (has_spare_outputs and _classes_are_indices(splits, head_names)):
        return None
    if len(head_names) < len(classes) or (has_spare_outputs and not is_unnamed(head_names)):
        raise UserError(
            f"The model's {len(head_names)} classes ({first_few(head_names)}) are not the data's {len(classes)} "
            f"({first_few(classes)}). Give create_model num_classes={len(classes)}, or 0 if the head is your own."
        )

    if has_spare_outputs:
        message = f"The model has {len(head_names)} outputs, and the data only {len(classes)} classes."
    else:
        message = f"The head was trained for {first_few(head_names)}, and now learns {first_few(classes)}."
    warnings.warn(message, stacklevel=3)
    return [*classes, *head_names[len(classes) :]]


def resolve_class_names(num_outputs: int, stored_names: Sequence[str] = ()) -> ClassNames:
    """Return the names and descriptions of the outputs of a head that was trained elsewhere.

    ImageNet's classes are named by WordNet id, as its folders are. As in timm, an unnamed head with ImageNet's number
    of outputs is taken to be ImageNet's. Any other unnamed head gets `placeholder_names`.
    """
    if is_unnamed(stored_names):
        stored_names = ()
    subset = infer_imagenet_subset({"num_classes": num_outputs})
    if subset:
        info = ImageNetInfo(subset)
        wordnet_ids = tuple(info.label_names())
        descriptions = info.label_descriptions(as_dict=True)
        num_agreeing = sum(
            _first_synonym(name) in (wordnet_id, _first_synonym(descriptions[wordnet_id]))
            for name, wordnet_id in zip(stored_names, wordnet_ids, strict=False)
        )
        if num_agreeing >= _MIN_IMAGENET_AGREEMENT * len(stored_names):
            return wordnet_ids, {wordnet_id: descriptions[wordnet_id] for wordnet_id in wordnet_ids}
    return tuple(stored_names) or placeholder_names(num_outputs), {}


def placeholder_names(num_outputs: int) -> tuple[str, ...]:
    """Return LABEL_0, LABEL_1 and so on, which stand in for the names of a head that has none, as in transformers."""
    return tuple(f"LABEL_{index}" for index in range(num_outputs))


def is_unnamed(head_names: Sequence[str]) -> bool:
    """Return whether a head has only `placeholder_names`."""
    return tuple(head_names) == placeholder_names(len(head_names))


def _match_by_index(classes: Sequence[str], num_outputs: int) -> list[int]:
    """Read each class's name as the index of its output."""
    outputs = [int(name) for name in classes]
    if max(outputs) >= num_outputs:
        raise UserError(
            f"The data has label {max(outputs)}, but the model's outputs are numbered from 0 to {num_outputs - 1}. "
            "Number the labels from 0, or write the classes' names."
        )
    return outputs


def _match_by_order(splits: DatasetSplits, head: HeadSpec) -> tuple[list[int], list[str]]:
    """Match a head that has no names to as many classes, if they can be in only one order."""
    orders = _possible_orders(splits, head)
    hint = "Give the head's classes in its order, with --model.classes names.txt, a file with a name on each line."
    if not orders:
        raise UnknownClassOrder(f"The model was trained with a list of classes, which it does not store. {hint}")
    if len(orders) > 1:
        names_by_output = zip(*orders.values(), strict=True)
        first_difference = next(index for index, names in enumerate(names_by_output) if len(set(names)) > 1)
        candidates = [f"{first_few(order[first_difference:], 3)} {origin}" for origin, order in orders.items()]
        raise UnknownClassOrder(
            f"The model does not name its classes, and the usual orders differ. From output {first_difference}, "
            f"they are: {'; '.join(candidates)}. {hint}"
        )
    (order,) = orders.values()
    outputs = {name: index for index, name in enumerate(order)}
    note = (
        f"The model does not name its classes, so they are taken to be the data's, in this order: {first_few(order)}."
    )
    return [outputs[name] for name in splits.classes], [note]


def _possible_orders(splits: DatasetSplits, head: HeadSpec) -> dict[str, tuple[str, ...]]:
    """Return the distinct orders in which training code may have numbered the classes, keyed by their origins."""
    natural = tuple(sorted(splits.classes, key=natural_key))
    if _are_loss_targets(splits) and _are_0_to_n(splits.classes, len(splits.classes)):
        return {"by number": natural}
    if head.class_order == "listed":
        return {}
    by_code_point = tuple(sorted(splits.classes))
    if head.class_order is not None:
        return {head.class_order: natural if head.class_order == "natural" else by_code_point}
    if splits.indexed:
        return {"by number": natural}

    origins: dict[tuple[str, ...], str] = {}
    # A new head takes the first order. Where the names are numbers, its output 10 should be class 10, unless a
    # dataset in memory has given that class another label, which the user's own loaders serve.
    if _are_0_to_n(splits.classes, len(splits.classes)) and not is_in_memory(splits.location):
        origins[natural] = "as timm sorts them"
    origins.setdefault(splits.classes, "as the data lists them")
    origins.setdefault(natural, "as timm sorts them")
    origins[by_code_point] = "as torchvision sorts them"
    return {origin: order for order, origin in origins.items()}


def _are_loss_targets(splits: DatasetSplits) -> bool:
    """Return whether the classes are the bare numbers of a dataset in memory, which a loss takes as outputs."""
    return splits.indexed and is_in_memory(splits.location)


def _classes_are_indices(splits: DatasetSplits, head_names: Sequence[str]) -> bool:
    """Return whether the dataset's classes are the indices of the head's outputs."""
    # A head that was trained on numbers has them as its names, wherever they stand.
    if any(name.isdecimal() for name in head_names):
        return False
    return splits.indexed or _are_imagenet_indices(splits.classes, head_names)


def _are_imagenet_indices(classes: Sequence[str], head_names: Sequence[str]) -> bool:
    """Return whether the classes number the outputs of a head of ImageNet's size or more.

    Folders 0 to 999 are ImageNet's classes, as in ImageNetV2. Folders 0 to 9 need not be CIFAR-10's.
    """
    return len(head_names) >= _NUM_IMAGENET_CLASSES and _are_0_to_n(classes, len(head_names))


def _are_0_to_n(classes: Sequence[str], count: int) -> bool:
    return set(classes) == {str(index) for index in range(count)}


def _normalize_name(name: str) -> str:
    """Return a name without its case and its kind of separators. A number such as 007 or 7.0 becomes 7."""
    number = re.fullmatch(r"0*(\d+)(?:\.0+)?", name)
    if number:
        return number[1]
    return re.sub(r"[\s_/-]+", " ", name).strip().casefold()


def _first_synonym(name: str) -> str:
    return name.split(",")[0].strip().lower().replace("_", " ")
