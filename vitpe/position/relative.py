"""Relative position schemes, which act inside attention: RoPE, ALiBi and a learned bias."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.choices import OffsetMode
from vitpe.errors import UserError
from vitpe.position.resample import resample_axis

_AXIAL_ROPE_BASE = 100.0
_MIXED_ROPE_BASE = 10.0
_BIAS_INIT_STD = 0.02


class RelativeScheme(nn.Module):
    """Base class of the relative schemes. A subclass overrides `rotate`, `bias` or both.

    Prefix tokens come first and have no position, so they are not rotated and get no bias.

    Args:
        grid: The grid on which neighbouring patches are one unit apart.
        num_prefix_tokens: The number of class and register tokens.
        offsets: On another grid, "stretch" measures offsets in fractions of the image, and "extend" in patches.
    """

    def __init__(self, grid: Sequence[int], num_prefix_tokens: int, offsets: OffsetMode) -> None:
        super().__init__()
        self.grid = (grid[0], grid[1])
        self.num_prefix_tokens = num_prefix_tokens
        self.offsets = offsets

    def rotate(self, vectors: Tensor, grid: Sequence[int], layer: int, keep_indices: Tensor | None = None) -> Tensor:
        """Apply position to queries or keys before they are multiplied.

        Args:
            vectors: `[N, heads, tokens, head_dim]` queries or keys.
            grid: The images' grid of patches.
            layer: The block's index.
            keep_indices: With patch dropout, `[N, K]` raster-order indices of the patches that remain.
        """
        return vectors

    def bias(self, grid: Sequence[int], layer: int) -> Tensor | None:
        """Return the `[heads, tokens, tokens]` bias to add to a block's attention logits, if the scheme has one."""
        return None

    def patch_coordinates(self, grid: Sequence[int], device: torch.device) -> Tensor:
        """Return each patch's row and column, as `[H*W, 2]`, in the units that `offsets` sets."""
        axes = []
        for side, reference_side in zip(grid, self.grid, strict=True):
            spacing = reference_side / side if self.offsets == "stretch" else 1.0
            axes.append(torch.arange(side, device=device) * spacing)
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, 1)

    def _pad_for_prefix(self, pairwise: Tensor) -> Tensor:
        """Pad `[..., patches, patches]` to `[..., tokens, tokens]`, with zeros for the prefix tokens."""
        return F.pad(pairwise, (self.num_prefix_tokens, 0, self.num_prefix_tokens, 0))


class Rope(RelativeScheme):
    """2D rotary position embedding (Su et al., 2021), axial or with learned mixed frequencies (Heo et al., 2024).

    Each pair of channels is rotated by the dot product of the patch's coordinates and that pair's 2D frequency.

    Args:
        depth: The number of blocks.
        mixed: Learn the frequencies of each block and head, starting from random directions. Otherwise they are
            fixed, along the two axes.
        scale: Multiplies the initial frequencies.
    """

    frequencies: Tensor

    def __init__(
        self,
        grid: Sequence[int],
        *,
        depth: int,
        num_heads: int,
        head_dim: int,
        num_prefix_tokens: int = 0,
        offsets: OffsetMode = "stretch",
        mixed: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(grid, num_prefix_tokens, offsets)
        if head_dim % 4:
            raise UserError(f"rope needs heads whose width is a multiple of 4, not {head_dim}. Change num_heads.")
        if mixed:
            base = _MIXED_ROPE_BASE
            direction = 2 * math.pi * torch.rand(depth, num_heads, 1)
        else:
            base = _AXIAL_ROPE_BASE
            direction = torch.zeros(depth, 1, 1)
        num_bands = head_dim // 4
        magnitudes = scale * base ** -(torch.arange(num_bands) / num_bands)

        # Half of the channel pairs rotate along `direction`, and half along its perpendicular.
        cos = direction.cos() * magnitudes
        sin = direction.sin() * magnitudes
        row_frequencies = torch.cat([cos, -sin], dim=-1)
        column_frequencies = torch.cat([sin, cos], dim=-1)
        frequencies = torch.stack([row_frequencies, column_frequencies], dim=-1)
        if mixed:
            self.frequencies = nn.Parameter(frequencies)
        else:
            self.register_buffer("frequencies", frequencies)

    def rotate(self, vectors: Tensor, grid: Sequence[int], layer: int, keep_indices: Tensor | None = None) -> Tensor:
        """Rotate each patch's queries or keys by its position, in float32."""
        coordinates = self.patch_coordinates(grid, vectors.device)
        if keep_indices is not None:
            coordinates = coordinates[keep_indices][:, None]
        rows, columns = coordinates.unsqueeze(-2).unbind(-1)
        row_frequencies, column_frequencies = self.frequencies[layer, :, None].float().unbind(-1)
        # Not a matrix product, which autocast would run in half precision.
        angles = rows * row_frequencies + columns * column_frequencies
        angles = F.pad(angles, (0, 0, self.num_prefix_tokens, 0))

        cos = angles.cos()
        sin = angles.sin()
        even, odd = vectors.float().unflatten(-1, (-1, 2)).unbind(-1)
        rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
        return rotated.flatten(-2).to(vectors.dtype)


class Alibi(RelativeScheme):
    """ALiBi (Press et al., 2022) on a grid: a fixed penalty on distance, with a slope for each head.

    Args:
        scale: Multiplies the paper's slopes.
    """

    slopes: Tensor

    def __init__(
        self,
        grid: Sequence[int],
        *,
        num_heads: int,
        num_prefix_tokens: int = 0,
        offsets: OffsetMode = "stretch",
        scale: float = 1.0,
    ) -> None:
        super().__init__(grid, num_prefix_tokens, offsets)
        self.register_buffer("slopes", scale * 2 ** (-8 * torch.arange(1, num_heads + 1) / num_heads))

    def bias(self, grid: Sequence[int], layer: int) -> Tensor:
        """Return each head's slope times the negative Euclidean distance between two patches."""
        coordinates = self.patch_coordinates(grid, self.slopes.device)
        distances = self._pad_for_prefix((coordinates[:, None] - coordinates).norm(dim=-1))
        return -self.slopes[:, None, None] * distances


class RelativeBias(RelativeScheme):
    """A learned bias for every offset between two patches, as in Swin and BEiT.

    On another grid, the table of biases is resampled ("stretch"), or cropped or padded with its edge ("extend").

    Args:
        depth: The number of blocks.
        scale: Multiplies the table in every forward pass, and so acts as a factor on its learning rate.
    """

    scale: Tensor

    def __init__(
        self,
        grid: Sequence[int],
        *,
        depth: int,
        num_heads: int,
        num_prefix_tokens: int = 0,
        offsets: OffsetMode = "stretch",
        scale: float = 1.0,
    ) -> None:
        super().__init__(grid, num_prefix_tokens, offsets)
        self.register_buffer("scale", torch.tensor(float(scale)))
        self.table = nn.Parameter(_BIAS_INIT_STD * torch.randn(depth, num_heads, 2 * grid[0] - 1, 2 * grid[1] - 1))

    def bias(self, grid: Sequence[int], layer: int) -> Tensor:
        """Look up the bias for the offset between every two patches."""
        table = self.table[layer] * self.scale
        if self.offsets == "extend":
            extra_rows = max(grid[0] - self.grid[0], 0)
            extra_columns = max(grid[1] - self.grid[1], 0)
            table = F.pad(table, (extra_columns, extra_columns, extra_rows, extra_rows), mode="replicate")
            method = "crop"
        else:
            method = "bicubic"
        for axis, side in enumerate(grid, start=1):
            table = resample_axis(table, axis, 2 * side - 1, method)
        # Each query's biases are one window of the table. Unlike indexing, `unfold` has a deterministic backward pass.
        windows = table.unfold(1, grid[0], 1).unfold(2, grid[1], 1).flip(3, 4)
        return self._pad_for_prefix(windows.flatten(3).flatten(1, 2))
