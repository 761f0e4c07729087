"""Steps that the readers share: renaming a state dict's keys, and working out a spec from its shapes.

"timm's keys" are those of a stock timm model. "vitpe's keys" have the table under `position.` and the rest under
`backbone.`.
"""

import math
import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from vitpe.data.classes import placeholder_names
from vitpe.errors import UserError
from vitpe.models.adapters import Adapter, VisionTransformerAdapter
from vitpe.models.spec import ModelSpec
from vitpe.sizes import Size, SizeLike, format_grid, parse_size

StateDict = dict[str, Tensor]

# The size of a timm model that is built only to read its attributes.
PROBE_SIZE = (224, 224)


def rename_keys(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> StateDict:
    """Apply `rename_key` to every key of a state dict."""
    return {rename_key(key, rules): tensor for key, tensor in state.items()}


def rename_key(key: str, rules: Mapping[str, str]) -> str:
    """Apply every rule, a regular expression and its replacement, in order."""
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key


def to_vitpe_keys(state: Mapping[str, Tensor], adapter: type[Adapter] = VisionTransformerAdapter) -> StateDict:
    """Convert a state dict from timm's keys to vitpe's. The adapter of the timm class knows where its table is."""
    backbone = dict(state)
    table = adapter.table_from_stock(backbone)
    renamed = {f"position.{key}": tensor for key, tensor in table.items()}
    return renamed | {f"backbone.{key}": tensor for key, tensor in backbone.items()}


def to_timm_key(key: str) -> str:
    """Convert one of vitpe's keys to timm's."""
    if key == "position.weight":
        return "pos_embed"
    return key.removeprefix("backbone.")


def common_prefix(keys: Iterable[str]) -> list[str]:
    """Return the dotted parts with which every key begins."""
    prefix = []
    for parts in zip(*(key.split(".") for key in keys), strict=False):
        if len(set(parts)) > 1:
            break
        prefix.append(parts[0])
    return prefix


def count_head_outputs(state: Mapping[str, Tensor]) -> int:
    """Return the number of outputs of the head in a state dict with vitpe's keys, or 0 if it has no head."""
    return len(state.get("backbone.head.weight", ()))


def fit_spec_to_head(spec: ModelSpec, state: Mapping[str, Tensor]) -> ModelSpec:
    """Return the spec with an unnamed head, if the state dict's head has another number of outputs than its own."""
    num_outputs = count_head_outputs(state)
    if num_outputs == spec.outputs:
        return spec
    return spec.with_new_head(placeholder_names(num_outputs))


def infer_grid(
    num_patches: int, grid: SizeLike | None, origin: object, option: str = "--model.grid"
) -> tuple[Size, list[str]]:
    """Return the grid of a table from a file that does not store one, and a note if it had to be assumed.

    Args:
        num_patches: The table's rows, without those of the prefix tokens.
        grid: The grid, if the user gave one. Otherwise it has to be a square.
        origin: What messages call the file.
        option: How the user gives a grid, for the message.
    """
    if grid is not None:
        size = parse_size(grid)
        if math.prod(size) != num_patches:
            raise UserError(f"{origin} has {num_patches} rows for patches, which is not a {format_grid(size)} grid.")
        return size, []
    side = math.isqrt(max(num_patches, 1))
    if side * side != num_patches:
        raise UserError(
            f"{origin} has {num_patches} rows for patches and does not say on what grid. Give the grid with {option}."
        )
    return (side, side), [f"It does not store its grid, so the table is read as a square, {side}x{side}."]
