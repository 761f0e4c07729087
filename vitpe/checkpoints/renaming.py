"""Renaming another library's keys to timm's."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from vitpe.models.config import Plain


class Converted(NamedTuple):
    """Another library's model in timm's terms. `projects` says that its head gives features and not classes."""

    name: str
    args: dict[str, Plain]
    state: dict[str, Tensor]
    projects: bool
    dropped: list[str]
    notes: list[str]


def rename(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> dict[str, Tensor]:
    return {rename_key(key, rules): value for key, value in state.items()}


def rename_key(key: str, rules: Mapping[str, str]) -> str:
    """Apply every rule, a regular expression and its replacement, in order."""
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key


def shared_start(keys: Iterable[str]) -> list[str]:
    """The dotted parts with which every key begins."""
    columns = zip(*(key.split(".") for key in keys), strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]


def mlp_ratio(hidden: int, width: int) -> float:
    """Return the ratio from which timm gets that hidden width. It truncates the product, which can fall one short."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width
