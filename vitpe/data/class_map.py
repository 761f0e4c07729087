"""Which output of a model's head stands for which class of a data set."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from timm.utils import natural_key

from vitpe.choices import ClassOrder
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few


class Head(Protocol):
    """What a model's spec says of its outputs."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def descriptions(self) -> Mapping[str, str]: ...

    @property
    def class_order(self) -> ClassOrder | None: ...


class UnknownClassOrder(UserError):
    """A head has as many outputs as the data has classes, and nothing says which is which."""


def unnamed(count: int) -> tuple[str, ...]:
    """What stands in for the names of a head that has none, as in transformers."""
    return tuple(f"LABEL_{index}" for index in range(count))


def names_every_class(splits: DatasetSplits, head: Head) -> bool:
    """Whether the head was surely trained for these classes. Labels 0 to 4 could be any five things."""
    found = outputs_by_name(splits.classes, head.classes, head.descriptions)
    if None not in found and len(set(found)) == len(found):
        return True
    if is_unnamed(head.classes):
        return _are_0_to_n(splits.classes, len(head.classes)) and len(_possible_orders(splits, head)) == 1
    return _are_imagenet_indices(splits, head.classes)


def name_head(splits: DatasetSplits, head: Head) -> list[str] | None:
    """New names for a head that is about to be trained on these classes, or None if it has theirs already."""
    classes, names = splits.classes, head.classes
    if is_unnamed(names) and len(names) == len(classes):
        return list(next(iter(_possible_orders(splits, head).values()), classes))
    if names_every_class(splits, head) or (_are_indices(splits, names) and len(names) > len(classes)):
        return None
    if len(names) < len(classes) or (len(names) > len(classes) and not is_unnamed(names)):
        raise UserError(
            f"The model's {len(names)} classes ({first_few(names)}) are not the data's {len(classes)} "
            f"({first_few(classes)}). Give create_model num_classes={len(classes)}, or 0 if the head is your own."
        )
    if len(names) > len(classes):
        warnings.warn(f"The model has {len(names)} outputs, and the data only {len(classes)} classes.", stacklevel=3)
    else:
        warnings.warn(
            f"The head was trained for {first_few(names)}, and now learns {first_few(classes)}.", stacklevel=3
        )
    return [*classes, *names[len(classes) :]]


def head_outputs(splits: DatasetSplits, head: Head) -> tuple[list[int], list[str]]:
    """The output for each class, and what was assumed. Ten ImageNet classes keep their places among the 1000.

    A head of one logit counts as two outputs, 0 for no and 1 for yes, unless an image may have several labels.
    """
    classes, names = splits.classes, head.classes
    found = outputs_by_name(classes, names, head.descriptions)
    is_binary = len(names) == 1 and not splits.multi_label
    count = 2 if is_binary else len(names)
    if is_binary and len(classes) <= 2 and found.count(0) == 1:
        return [int(index == 0) for index in found], []
    # Numbers from 1 in a label file may have been used as they are, or moved down.
    could_be_moved = splits.indexed and head.class_order is None and not _are_0_to_n(classes, count)
    if None in found and is_unnamed(names) and len(classes) == count and not could_be_moved:
        return _outputs_in_order(splits, head)
    if None in found and _are_indices(splits, names):
        if (largest := max(int(name) for name in classes)) >= count:
            raise UserError(
                f"The data has label {largest}, but the model's outputs are numbered from 0 to {count - 1}. "
                "Number the labels from 0, or write the classes' names."
            )
        return [int(name) for name in classes], []
    if strangers := [name for name, index in zip(classes, found, strict=True) if index is None]:
        raise UserError(
            f"The model has no output for the data's classes {first_few(strangers)}. Its own are {first_few(names)}. "
            "Name the head's classes with --model.classes, give the folders the model's class names, "
            "or train a head for them with vitpe finetune."
        )
    if len(set(found)) < len(found):
        twins = [name for name, index in zip(classes, found, strict=True) if found.count(index) > 1]
        raise UserError(f"The data's classes {first_few(twins)} name the same output of the model. Merge them.")
    return [index for index in found if index is not None], []


def _outputs_in_order(splits: DatasetSplits, head: Head) -> tuple[list[int], list[str]]:
    """Match a head that has no names to as many classes, if they can be in only one order."""
    orders = _possible_orders(splits, head)
    hint = "Give the head's classes in its order, with --model.classes names.txt, a file with a name on each line."
    if not orders:
        raise UnknownClassOrder(f"The model was trained with a list of classes, which it does not store. {hint}")
    if len(orders) > 1:
        start = next(index for index, names in enumerate(zip(*orders.values(), strict=True)) if len(set(names)) > 1)
        readings = "; ".join(f"{first_few(order[start:], 3)} {how}" for how, order in orders.items())
        raise UnknownClassOrder(
            f"The model does not name its classes, and the usual orders differ. From output {start}, they are: "
            f"{readings}. {hint}"
        )
    (order,) = orders.values()
    outputs = {name: index for index, name in enumerate(order)}
    note = (
        f"The model does not name its classes, so they are taken to be the data's, in this order: {first_few(order)}."
    )
    return [outputs[name] for name in splits.classes], [note]


def _possible_orders(splits: DatasetSplits, head: Head) -> dict[str, tuple[str, ...]]:
    """Return the distinct orders in which training code may have numbered the data's classes, by their descriptions."""
    if head.class_order == "listed":
        return {}
    natural = tuple(sorted(splits.classes, key=natural_key))
    by_code_point = tuple(sorted(splits.classes))
    if head.class_order is not None:
        return {head.class_order: natural if head.class_order == "natural" else by_code_point}
    if splits.indexed:
        return {"by number": natural}
    # Names that are numbers come first by their values, so that a new head's output 10 is class 10.
    orders = {natural: "as timm sorts them"} if _are_0_to_n(splits.classes, len(splits.classes)) else {}
    orders.setdefault(splits.classes, "as the data lists them")
    orders.setdefault(natural, "as timm sorts them")
    orders[by_code_point] = "as torchvision sorts them"
    return {how: order for order, how in orders.items()}


def are_output_numbers(classes: Sequence[str], outputs: Sequence[int] | None, head: Sequence[str]) -> bool:
    """Whether `head_outputs` read the classes as indices, and not as names."""
    if not outputs or any(name.isdecimal() for name in head):
        return False
    return list(map(_plain, classes)) == [str(output) for output in outputs]


def is_unnamed(names: Sequence[str]) -> bool:
    return tuple(names) == unnamed(len(names))


def _are_indices(splits: DatasetSplits, names: Sequence[str]) -> bool:
    # A head that was trained on numbers has them as its names, wherever they stand.
    if any(name.isdecimal() for name in names):
        return False
    return splits.indexed or _are_imagenet_indices(splits, names)


def _are_imagenet_indices(splits: DatasetSplits, names: Sequence[str]) -> bool:
    """Folders 0 to 999 are ImageNet's classes, as in ImageNetV2. Folders 0 to 9 need not be CIFAR-10's."""
    return len(names) >= 1000 and _are_0_to_n(splits.classes, len(names))


def _are_0_to_n(classes: Sequence[str], count: int) -> bool:
    return set(classes) == {str(index) for index in range(count)}


def outputs_by_name(classes: Sequence[str], head: Sequence[str], descriptions: Mapping[str, str]) -> list[int | None]:
    exact: dict[str, set[int]] = defaultdict(set)
    loose: dict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(head):
        exact[name].add(index)
        words = descriptions.get(name, name)
        for spelling in (name, words, *words.split(",")):
            loose[_plain(spelling)].add(index)
    matches = (exact.get(name) or loose.get(_plain(name), set()) for name in classes)
    return [min(indices) if len(indices) == 1 else None for indices in matches]


def _plain(name: str) -> str:
    if number := re.fullmatch(r"0*(\d+)(?:\.0+)?", name):
        return number[1]
    return re.sub(r"[\s_/-]+", " ", name).strip().casefold()
