"""Position tables along one axis, for sequences of tokens."""

from typing import Self

import torch
from einops import rearrange
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.position.resample import resize_table


class _AddedRows(nn.Module):
    dim: int

    def forward(self, embeddings: Tensor, positions: Tensor | None = None, *, past: int = 0) -> Tensor:
        """Add each position's row to `[..., length, dim]` token embeddings.

        Args:
            positions: `[length]` or `[N, length]` ids, from 0. By default, they count up from `past`.
            past: How many tokens a key-value cache holds already.
        """
        if not embeddings.is_floating_point() or embeddings.ndim < 2 or embeddings.shape[-1] != self.dim:
            raise UserError(
                f"The table is added to embeddings of shape [..., length, {self.dim}], not to {embeddings.dtype} "
                f"{list(embeddings.shape)}. To look up position ids alone, call its rows method."
            )
        length = embeddings.shape[-2]
        if positions is None:
            # Checked as numbers, so that the usual case never waits for the device.
            self._check(past, past + length - 1)
            rows = self._rows(torch.arange(past, past + length, device=embeddings.device))
        elif past or positions.shape not in ((length,), (1, length), embeddings.shape[:-1]):
            raise UserError(
                f"Positions of shape {list(positions.shape)} with past={past} do not fit embeddings of shape "
                f"{list(embeddings.shape)}. Give one id per token, and count the cached tokens in the ids."
            )
        else:
            rows = self.rows(positions).to(embeddings.device)
        return embeddings + rows.to(embeddings.dtype)

    def rows(self, positions: Tensor) -> Tensor:
        """The row for each id, as `[..., dim]`."""
        if positions.dtype not in (torch.int32, torch.int64):
            raise UserError(f"Position ids are int32 or int64, not {positions.dtype}.")
        if positions.numel():
            # On a GPU, a lookup past the end is an assertion that names no number and ruins the process.
            self._check(*torch.stack(positions.aminmax()).tolist())
        return self._rows(positions)

    def _check(self, lowest: int, highest: int) -> None:
        if lowest < 0:
            raise UserError(f"Position {lowest} is negative. position_ids(mask) gives padding the id 0.")

    def _rows(self, positions: Tensor) -> Tensor:
        raise NotImplementedError


class SequenceTable(_AddedRows):
    """One learned row per position, from N(0, 0.02).

    Args:
        max_len: How many positions it holds.
        offset: Rows before position 0's, which no position reads. OPT and RoBERTa have 2.
    """

    def __init__(self, max_len: int, dim: int, *, offset: int = 0) -> None:
        super().__init__()
        if max_len < 1 or dim < 1 or offset < 0:
            raise UserError(f"max_len and dim are 1 or more and offset is 0 or more, not {max_len}, {dim}, {offset}.")
        self.max_len, self.dim, self.offset = max_len, dim, offset
        self.weight = nn.Parameter(0.02 * torch.randn(offset + max_len, dim))

    def resized(self, max_len: int, method: str = "timm") -> Self:
        """A new table, interpolated to another length. The offset rows are copied."""
        rows = resize_table(self.weight.detach(), (self.max_len,), (max_len,), self.offset, method)
        with torch.device("meta"):
            table = type(self)(max_len, self.dim, offset=self.offset)
        table.weight = nn.Parameter(rows.clone())
        return table

    def _check(self, lowest: int, highest: int) -> None:
        super()._check(lowest, highest)
        if highest >= self.max_len:
            raise UserError(
                f"Position {highest} is past the end of a table of {self.max_len} positions: it needs {highest + 1}. "
                "Truncate the tokens, read them by sliding_windows, or interpolate the table with resized."
            )

    def _rows(self, positions: Tensor) -> Tensor:
        return nn.functional.embedding(positions.to(self.weight.device) + self.offset, self.weight)

    def extra_repr(self) -> str:
        return f"max_len={self.max_len}, dim={self.dim}, offset={self.offset}"


class SinusoidalTable(_AddedRows):
    """The Transformer paper's fixed table, with sines in the even channels. It has no parameters and no last row."""

    def __init__(self, dim: int, *, base: float = 10_000.0) -> None:
        super().__init__()
        if dim < 1 or base <= 0:
            raise UserError(f"dim is 1 or more and base is above 0, not {dim} and {base}.")
        self.dim, self.base = dim, base

    def _rows(self, positions: Tensor) -> Tensor:
        # In float32, the angle at position 100,000 is off by a hundredth. MPS has nothing better.
        exact = torch.float32 if positions.is_mps else torch.float64
        channels = torch.arange(0, self.dim, 2, dtype=exact, device=positions.device)
        angles = positions[..., None] * self.base ** -(channels / self.dim)
        return rearrange([angles.sin(), angles.cos()], "pair ... f -> ... (f pair)")[..., : self.dim].float()

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base:g}"
