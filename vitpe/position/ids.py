"""Position ids for padded, cached and packed sequences."""

import torch
from torch import Tensor

from vitpe.errors import UserError


def position_ids(mask: Tensor, *, past: int = 0) -> Tensor:
    """Ids that count only real tokens, so that padding on either side shifts nothing. Padding gets 0.

    Args:
        mask: `[..., past + length]`, 1 or True for a real token. It covers the cached tokens too.
        past: How many of those are in a key-value cache. Their ids are left out.
    """
    if mask.ndim < 1 or not 0 <= past < mask.shape[-1]:
        raise UserError(
            f"A mask of shape {list(mask.shape)} has no token after past={past}. It must cover cached and new tokens."
        )
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise UserError("A mask holds 1 for a real token and 0 for padding. This one holds other values too.")
    real = mask.long()
    return ((real.cumsum(-1) - 1) * real)[..., past:]


def packed_position_ids(documents: Tensor) -> Tensor:
    """Ids that restart at 0 wherever `[..., length]` document numbers change, as in [7, 7, 7, 2, 2]."""
    steps = torch.arange(documents.shape[-1], device=documents.device)
    starts = torch.where(documents != documents.roll(1, -1), steps, 0)
    return steps - starts.cummax(-1).values
