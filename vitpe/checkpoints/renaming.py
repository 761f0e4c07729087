"""Renaming another library's keys to timm's."""

import re
from collections.abc import Mapping

from torch import Tensor


def rename(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> dict[str, Tensor]:
    """Apply every rule, a regular expression and its replacement, in order."""
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    return renamed
