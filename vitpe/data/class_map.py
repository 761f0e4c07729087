"""Which output of a model's head stands for which class of a data set."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few


def unnamed(count: int) -> tuple[str, ...]:
    """What stands in for the names of a head that has none, as in transformers."""
    return tuple(f"LABEL_{index}" for index in range(count))


def names_every_class(splits: DatasetSplits, head: Sequence[str], descriptions: Mapping[str, str]) -> bool:
    """Whether the head was surely trained for these classes. Labels 0 to 4 could be any five things."""
    found = outputs_by_name(splits.classes, head, descriptions)
    return (None not in found and len(set(found)) == len(found)) or _are_all_indices(splits, head)


def name_head(splits: DatasetSplits, head: Sequence[str], descriptions: Mapping[str, str]) -> list[str] | None:
    """New names for a head that is about to be trained on these classes, or None if it has theirs already."""
    classes, is_new = splits.classes, tuple(head) == unnamed(len(head))
    if names_every_class(splits, head, descriptions) or (_are_indices(splits, head) and len(head) > len(classes)):
        return None
    if len(head) < len(classes) or (len(head) > len(classes) and not is_new):
        raise UserError(
            f"The model's {len(head)} classes ({first_few(head)}) are not the data's {len(classes)} "
            f"({first_few(classes)}). Give create_model num_classes={len(classes)}, or 0 if the head is your own."
        )
    if len(head) > len(classes):
        warnings.warn(f"The model has {len(head)} outputs, and the data only {len(classes)} classes.", stacklevel=3)
    elif not is_new:
        warnings.warn(f"The head was trained for {first_few(head)}, and now learns {first_few(classes)}.", stacklevel=3)
    return [*classes, *head[len(classes) :]]


def head_outputs(
    splits: DatasetSplits, head: Sequence[str], descriptions: Mapping[str, str]
) -> tuple[list[int], list[str]]:
    """The output for each class, and what was assumed. Ten ImageNet classes keep their places among the 1000."""
    classes, notes = splits.classes, []
    found = outputs_by_name(classes, head, descriptions)
    if None in found and _are_indices(splits, head):
        if (largest := max(int(name) for name in classes)) >= len(head):
            raise UserError(
                f"The data has label {largest}, but the model's outputs are numbered from 0 to {len(head) - 1}. "
                "Number the labels from 0, or write the classes' names."
            )
        found = [int(name) for name in classes]
    elif None in found and tuple(head) == unnamed(len(classes)):
        found = list(range(len(head)))
        notes.append("The model does not name its classes, so they are taken to be the data's, in order.")
    if strangers := [name for name, index in zip(classes, found, strict=True) if index is None]:
        raise UserError(
            f"The model has no output for the data's classes {first_few(strangers)}. Its own are {first_few(head)}. "
            "Give the folders the model's class names, or train a head for them with vitpe finetune."
        )
    if len(set(found)) < len(found):
        twins = [name for name, index in zip(classes, found, strict=True) if found.count(index) > 1]
        raise UserError(f"The data's classes {first_few(twins)} name the same output of the model. Merge them.")
    return [index for index in found if index is not None], notes


def are_output_numbers(classes: Sequence[str], outputs: Sequence[int] | None, head: Sequence[str]) -> bool:
    """Whether `head_outputs` read the classes as indices, and not as names."""
    if not outputs or any(name.isdecimal() for name in head):
        return False
    return list(map(_plain, classes)) == [str(output) for output in outputs]


def _are_indices(splits: DatasetSplits, head: Sequence[str]) -> bool:
    # A head that was trained on numbers has them as its names, wherever they stand.
    if any(name.isdecimal() for name in head):
        return False
    return splits.indexed or _are_all_indices(splits, head)


def _are_all_indices(splits: DatasetSplits, head: Sequence[str]) -> bool:
    """Folders 0 to 999 are ImageNet's classes, as in ImageNetV2. Folders 0 to 9 need not be CIFAR-10's."""
    vouched_for = len(head) >= 1000 or tuple(head) == unnamed(len(head))
    return vouched_for and set(splits.classes) == {str(index) for index in range(len(head))}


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
