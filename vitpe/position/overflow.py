"""Reading more tokens than a table has rows, without changing the table."""

from typing import Literal, NamedTuple

from torch import Tensor

from vitpe.errors import UserError


class Window(NamedTuple):
    """Run the model on `tokens[start:stop]`, and keep its outputs from `fresh` on. All three index the whole text."""

    start: int
    stop: int
    fresh: int


def truncate(tokens: Tensor, max_len: int, keep: Literal["first", "last"] = "first") -> Tensor:
    """At most `max_len` of `[..., length]` token ids."""
    if max_len < 1 or keep not in ("first", "last"):
        raise UserError(f"max_len is 1 or more and keep is 'first' or 'last', not {max_len} and {keep!r}.")
    return tokens[..., :max_len] if keep == "first" else tokens[..., -max_len:]


def sliding_windows(length: int, max_len: int, stride: int | None = None) -> list[Window]:
    """Full windows in which every token is fresh exactly once. By default they advance by half their length."""
    stride = max(max_len // 2, 1) if stride is None else stride
    if length < 0 or not 1 <= stride <= max_len:
        raise UserError(f"The stride, {stride}, must be from 1 to max_len, {max_len}, and the length 0 or more.")
    stops = [*range(max_len, length, stride), length] if length else []
    return [Window(max(stop - max_len, 0), stop, fresh) for fresh, stop in zip([0, *stops], stops, strict=False)]
