"""Stand-ins for the values that training scripts store beside their weights.

A pickle names the function that rebuilds each value. Under these names it gets one of ours, which gives plain data.
"""

import re
from argparse import Namespace
from typing import Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.str = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str


class _Array(list[Any]):
    """A NumPy array, as a flat list."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.extend(_values(state[2], state[4]))


def _values(dtype: _Dtype, data: Any) -> list[Any]:
    """Numbers and text are decoded. Anything else is None."""
    plain = isinstance(data, bytes) and re.fullmatch(r"[<>|=][biufcSU][1-9]\d*", dtype.str)
    return np.frombuffer(data, dtype.str).tolist() if plain else [None]


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return next(iter(_values(dtype, data)), None)


def _array(*layout: Any) -> _Array:
    return _Array()


def _path(*parts: str) -> str:
    """As text, so that a file from Windows opens on Linux."""
    return "/".join(parts).replace("//", "/")


def _unread(*arguments: Any) -> None:
    return None


_NUMPY = ("numpy.core.multiarray", "numpy._core.multiarray")
_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_LIGHTNING = (
    *("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"),
    *("lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing"),
)
_NAMES: dict[Any, list[str]] = {
    Namespace: ["argparse.Namespace", "types.SimpleNamespace"],
    dict: [f"{module}.AttributeDict" for module in _LIGHTNING],
    bytes: ["builtins.bytes"],
    _Dtype: ["numpy.dtype"],
    _Array: ["numpy.ndarray"],
    _scalar: [f"{module}.scalar" for module in _NUMPY],
    _array: [f"{module}._reconstruct" for module in _NUMPY],
    _path: [f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATHS],
    _unread: [
        *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
        *(f"builtins.{name}" for name in ("range", "slice", "frozenset")),
    ],
}
STAND_INS: list[Any] = [(stand_in, name) for stand_in, names in _NAMES.items() for name in names]
