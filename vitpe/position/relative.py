"""What the schemes that act inside attention share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vitpe.choices import Offsets


class RelativeScheme(nn.Module):
    """Gives each layer's attention its view of position. Prefix tokens come first, and have no place.

    Args:
        grid: The grid on which a step between patches counts as one.
        offsets: On another grid, stretch measures offsets in shares of the image, and extend in patches.
    """

    def __init__(self, grid: Sequence[int], prefix: int, offsets: Offsets) -> None:
        super().__init__()
        self.grid, self.prefix, self.offsets = (grid[0], grid[1]), prefix, offsets

    def rotate(self, vectors: Tensor, grid: Sequence[int], layer: int, kept: Tensor | None = None) -> Tensor:
        """`[N, heads, tokens, head_dim]` queries or keys, as they are to be multiplied.

        If an image's patches are not all there, `kept` is `[N, K]`: their places in raster order.
        """
        return vectors

    def bias(self, grid: Sequence[int], layer: int) -> Tensor | None:
        """`[heads, tokens, tokens]`, to be added to the attention logits."""
        return None

    def places(self, grid: Sequence[int], device: torch.device) -> Tensor:
        """`[H*W, 2]`: each patch's row and column."""
        rows, columns = (
            torch.arange(side, device=device) * (own / side if self.offsets == "stretch" else 1.0)
            for side, own in zip(grid, self.grid, strict=True)
        )
        return torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)
