"""The rotary positions that some of timm's architectures have of their own, on any grid."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vitpe.sizes import Size


def rotations(rope: Any, grid: Size, kept: Tensor | None, depth: int) -> Tensor:
    """Sines and cosines, `[depth, images or 1, heads or 1, patches, 2 * head width]`, for all patches or the `kept`."""
    # DINOv3's coordinates are made on the default device, and a copy from the host would wait for a GPU.
    # A compiler cannot enter this context.
    on_host = hasattr(rope, "periods") and not torch.compiler.is_compiling()
    with rope.periods.device if on_host else nullcontext():
        turns = rope.get_embed(shape=grid)
    # Only learned frequencies differ between blocks and heads.
    turns = turns if turns.ndim == 4 else turns[None, None]
    turns = turns[:, None] if kept is None else turns[:, :, kept].transpose(1, 2)
    return turns.expand(depth, -1, -1, -1, -1)
