"""Position along a sequence of tokens: tables, position ids, and ways to read a text that is longer than the table."""

from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.position.resample import resize_table

_INIT_STD = 0.02


class _SequenceEmbedding(nn.Module):
    """Base class of the sequence tables, which checks position ids and adds their rows. A subclass gives `_lookup`."""

    dim: int

    def forward(self, embeddings: Tensor, positions: Tensor | None = None, *, past: int = 0) -> Tensor:
        """Add each position's row to token embeddings.

        Args:
            embeddings: `[..., length, dim]`.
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
            # The range is checked as Python numbers, so that the common case never waits for the device.
            self._check_range(past, past + length - 1)
            rows = self._lookup(torch.arange(past, past + length, device=embeddings.device))
        elif past or positions.shape not in ((length,), (1, length), embeddings.shape[:-1]):
            raise UserError(
                f"Positions of shape {list(positions.shape)} with past={past} do not fit embeddings of shape "
                f"{list(embeddings.shape)}. Give one id per token, and count the cached tokens in the ids."
            )
        else:
            rows = self.rows(positions).to(embeddings.device)
        return embeddings + rows.to(embeddings.dtype)

    def rows(self, positions: Tensor) -> Tensor:
        """Look up the row for each position id, as `[..., dim]`."""
        if positions.dtype not in (torch.int32, torch.int64):
            raise UserError(f"Position ids are int32 or int64, not {positions.dtype}.")
        if positions.numel():
            # On a GPU, a lookup past the end is a device-side assertion, which names no number and ruins the process.
            lowest, highest = torch.stack(positions.aminmax()).tolist()
            self._check_range(lowest, highest)
        return self._lookup(positions)

    def _check_range(self, lowest: int, highest: int) -> None:
        if lowest < 0:
            raise UserError(f"Position {lowest} is negative. position_ids(mask) gives padding the id 0.")

    def _lookup(self, positions: Tensor) -> Tensor:
        raise NotImplementedError


class SequenceTable(_SequenceEmbedding):
    """One learned row per position, initialised from N(0, 0.02).

    Args:
        max_len: How many positions it holds.
        dim: The embedding dimension.
        offset: Rows before position 0's, which no position reads. OPT and RoBERTa have 2.
    """

    def __init__(self, max_len: int, dim: int, *, offset: int = 0) -> None:
        super().__init__()
        if max_len < 1 or dim < 1 or offset < 0:
            raise UserError(f"max_len and dim are 1 or more and offset is 0 or more, not {max_len}, {dim}, {offset}.")
        self.max_len = max_len
        self.dim = dim
        self.offset = offset
        self.weight = nn.Parameter(_INIT_STD * torch.randn(offset + max_len, dim))

    def resized(self, max_len: int, method: str = "timm") -> Self:
        """Return a new table, interpolated to another length. The offset rows are copied."""
        rows = resize_table(self.weight.detach(), (self.max_len,), (max_len,), prefix=self.offset, method=method)
        with torch.device("meta"):
            table = type(self)(max_len, self.dim, offset=self.offset)
        table.weight = nn.Parameter(rows.clone())
        return table

    def _check_range(self, lowest: int, highest: int) -> None:
        super()._check_range(lowest, highest)
        if highest >= self.max_len:
            raise UserError(
                f"Position {highest} is past the end of a table of {self.max_len} positions: it needs {highest + 1}. "
                "Truncate the tokens, read them by sliding_windows, or interpolate the table with resized."
            )

    def _lookup(self, positions: Tensor) -> Tensor:
        return F.embedding(positions.to(self.weight.device) + self.offset, self.weight)

    def extra_repr(self) -> str:
        return f"max_len={self.max_len}, dim={self.dim}, offset={self.offset}"


class SinusoidalTable(_SequenceEmbedding):
    """The Transformer paper's fixed table, with sines in the even channels. It has no parameters and no last row."""

    def __init__(self, dim: int, *, base: float = 10_000.0) -> None:
        super().__init__()
        if dim < 1 or base <= 0:
            raise UserError(f"dim is 1 or more and base is above 0, not {dim} and {base}.")
        self.dim = dim
        self.base = base

    def _lookup(self, positions: Tensor) -> Tensor:
        # In float32, the angle at position 100,000 is off by a hundredth. MPS has no float64.
        dtype = torch.float32 if positions.is_mps else torch.float64
        channels = torch.arange(0, self.dim, 2, dtype=dtype, device=positions.device)
        angles = positions[..., None] * self.base ** -(channels / self.dim)
        interleaved = rearrange([angles.sin(), angles.cos()], "pair ... f -> ... (f pair)")
        return interleaved[..., : self.dim].float()

    def extra_repr(self) -> str:
        return f"dim={self.dim}, base={self.base:g}"


def position_ids(mask: Tensor, *, past: int = 0) -> Tensor:
    """Return position ids that count only real tokens, so that padding on either side shifts nothing. Padding gets 0.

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
    is_real = mask.long()
    ids = (is_real.cumsum(-1) - 1) * is_real
    return ids[..., past:]


def packed_position_ids(documents: Tensor) -> Tensor:
    """Return position ids that restart at 0 wherever `[..., length]` document numbers change, as in [7, 7, 7, 2, 2]."""
    indices = torch.arange(documents.shape[-1], device=documents.device)
    starts_document = documents != documents.roll(1, -1)
    document_start = torch.where(starts_document, indices, 0).cummax(-1).values
    return indices - document_start


def truncate(tokens: Tensor, max_len: int, keep: Literal["first", "last"] = "first") -> Tensor:
    """Cut `[..., length]` token ids down to the first or the last `max_len`."""
    if max_len < 1 or keep not in ("first", "last"):
        raise UserError(f"max_len is 1 or more and keep is 'first' or 'last', not {max_len} and {keep!r}.")
    if keep == "first":
        return tokens[..., :max_len]
    return tokens[..., -max_len:]


class Window(NamedTuple):
    """One sliding window. Run the model on `tokens[start:stop]`, and keep its outputs from `fresh` on.

    All three index the whole text.
    """

    start: int
    stop: int
    fresh: int


def sliding_windows(length: int, max_len: int, stride: int | None = None) -> list[Window]:
    """Cover a text with full windows, so that each token's output is kept from exactly one.

    Args:
        length: The number of tokens in the text.
        max_len: The length of a window.
        stride: How far each window advances. By default, half of `max_len`.
    """
    if stride is None:
        stride = max(max_len // 2, 1)
    if length < 0 or not 1 <= stride <= max_len:
        raise UserError(f"The stride, {stride}, must be from 1 to max_len, {max_len}, and the length 0 or more.")
    if length == 0:
        return []
    windows = []
    previous_stop = 0
    for stop in [*range(max_len, length, stride), length]:
        windows.append(Window(start=max(stop - max_len, 0), stop=stop, fresh=previous_stop))
        previous_stop = stop
    return windows
