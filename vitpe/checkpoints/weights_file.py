"""Read a weights file without running any of its code, and say what is wrong with one that cannot be read.

Neither torch nor safetensors looks for damage inside a tensor, so this module checks the checksums.
"""

import os
import pickle
import re
import zlib
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile, ZipInfo, is_zipfile

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from vitpe.errors import UserError, first_few

# It is in the file's own header, so that a tool that saves other weights over the file drops the checksum too.
_CHECKSUM_KEY = "vitpe_crc32"
_READ_CHUNK_BYTES = 2**22


def read_weights_file(path: Path) -> Any:
    """Return the content of a safetensors file, or of one that `torch.save` wrote.

    Tensors are memory-mapped where the format allows, so one that is never used takes no memory.
    """
    require_intact(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # Windows cannot replace a mapped file, as a resumed run must.
        use_mmap = os.name != "nt" and is_zipfile(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=use_mmap)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refused_global = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused_global:
            raise UserError(
                f"{path} was not opened, because loading it would run code ({refused_global[1]}). "
                "If you trust it, load it yourself and save its state_dict alone."
            ) from error
        raise unreadable_file_error(path) from error


# Finding damage


def serialize_with_checksum(tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """Return the bytes of a safetensors file that has a checksum for `require_intact` in its header."""
    checksum = _crc32(tensors[key] for key in sorted(tensors))
    return save(tensors, {"format": "pt", **(metadata or {}), _CHECKSUM_KEY: checksum})


def require_intact(path: Path) -> None:
    """Refuse a file whose content does not match its checksums. A file that has none passes."""
    try:
        is_intact = _safetensors_is_intact(path) if path.suffix == ".safetensors" else _zip_is_intact(path)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise unreadable_file_error(path) from error
    if not is_intact:
        raise damaged_file_error(path, "damaged: its content does not match its checksum")


def require_finite_weights(tensors: Mapping[str, Tensor], origin: object) -> None:
    """Refuse weights that hold a NaN or an infinity."""
    not_finite = [key for key, tensor in tensors.items() if not tensor.is_meta and not tensor.float().isfinite().all()]
    if not_finite:
        raise UserError(
            f"{origin} has weights that are not finite, in {first_few(not_finite)}. It is damaged, or diverged."
        )


def damaged_file_error(path: Path, problem: str) -> UserError:
    """Return the error for a damaged file."""
    return UserError(f"{path} is {problem}. Copy or download it again.")


def _crc32(tensors: Iterable[Tensor]) -> str:
    crc = 0
    for tensor in tensors:
        raw_bytes = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
        crc = zlib.crc32(raw_bytes, crc)
    return f"{crc:08x}"


def _safetensors_is_intact(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
        return checksum is None or checksum == _crc32(file.get_tensor(key) for key in sorted(file.keys()))


def _zip_is_intact(path: Path) -> bool:
    if not is_zipfile(path):
        return True
    with ZipFile(path) as archive:
        outcomes = {_zip_entry_is_intact(archive, entry) for entry in archive.infolist() if entry.file_size}
    # torch can be told to write no checksums, and then no entry matches its own.
    return len(outcomes) == 1


def _zip_entry_is_intact(archive: ZipFile, entry: ZipInfo) -> bool:
    """Read an entry to its end, where zipfile compares its CRC."""
    try:
        with archive.open(entry) as content:
            while content.read(_READ_CHUNK_BYTES):
                continue
    except BadZipFile:
        return False
    return True


# Naming a sound file of another format


class _FileType(NamedTuple):
    """A format that vitpe does not read, and what the user can do with a file of it."""

    name: str
    advice: str


_SAVE_AGAIN = "Open it in its own library, and save the weights of its PyTorch model, as a state_dict or safetensors."
_ARCHIVE = _FileType("an archive", "Unpack it, and give the model's folder or file.")
_IMAGE = _FileType("an image", "Give the model first, and then the images.")
_KERAS = _FileType("a Keras or HDF5 file", _SAVE_AGAIN)
_PICKLE = _FileType("a Python pickle", _SAVE_AGAIN)
_TEXT = _FileType("text", "Give the model's folder or file.")

_TYPE_BY_MAGIC = {
    (b"version https://git-lfs",): _FileType("a Git LFS pointer", "Fetch the weights with: git lfs pull"),
    (b"\x89HDF",): _KERAS,
    (b"GGUF",): _FileType("a GGUF file", _SAVE_AGAIN),
    (b"\x93NUMPY",): _FileType("a single NumPy array", "Give the whole model."),
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!"): _ARCHIVE,
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"II*\0", b"MM\0*"): _IMAGE,
    # Protocols 3 to 5. torch writes protocol 2.
    (b"\x80\x03}", b"\x80\x03c", b"\x80\x04\x95", b"\x80\x05\x95"): _PICKLE,
    (b"<!DOCTYPE",): _FileType("a web page", "Download the file that it links to."),
}
_TYPE_BY_SUFFIX = {
    ".msgpack": _FileType("a Flax checkpoint", _SAVE_AGAIN),
    ".tflite": _FileType("a TensorFlow Lite model", _SAVE_AGAIN),
    ".pb": _FileType("a TensorFlow graph", _SAVE_AGAIN),
    ".engine": _FileType("a TensorRT engine", _SAVE_AGAIN),
    ".mlmodel": _FileType("a Core ML model", _SAVE_AGAIN),
    ".pdparams": _FileType("a PaddlePaddle checkpoint", _SAVE_AGAIN),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".json", ".yaml", ".yml", ".txt", ".md", ".csv", ".py"), _TEXT),
}
# By the end of an entry's name. The first that matches counts.
_TYPE_BY_ZIP_ENTRY = {
    "constants.pkl": _FileType(
        "a TorchScript program", "Save torch.jit.load(file).state_dict() with torch.save, and give that."
    ),
    "archive_format": _FileType("a program of torch.export", _SAVE_AGAIN),
    "model.weights.h5": _KERAS,
    "data.pkl": _FileType(
        "a PyTorch file that torch's safe loader does not take", "Load it yourself, and save its state_dict."
    ),
}
_TAR_MAGIC = slice(257, 262)
# The JSON header follows its own length, which takes eight bytes.
_SAFETENSORS_MAGIC = slice(8, 10)


def unreadable_file_error(path: Path) -> UserError:
    """Return the error for a file that did not open. It names the file's format, or else calls the file damaged."""
    with suppress(Exception):  # A damaged header can raise nearly anything.
        file_type = _identify_file(path)
        if file_type is not None:
            return UserError(f"{path} is {file_type.name}, which vitpe cannot read as a model. {file_type.advice}")
    return damaged_file_error(path, "truncated, damaged or not a weights file")


def _identify_file(path: Path) -> _FileType | None:
    """Return a file's format. None if the file shows no sign of being sound."""
    with path.open("rb") as file:
        header = file.read(_TAR_MAGIC.stop)
    for magic_numbers, file_type in _TYPE_BY_MAGIC.items():
        if header.startswith(magic_numbers):
            return file_type
    if is_zipfile(path):
        return _identify_zip(path)
    if header[_TAR_MAGIC] == b"ustar":
        return _ARCHIVE
    if header[_SAFETENSORS_MAGIC] == b'{"' and path.suffix != ".safetensors":
        return _FileType("a safetensors file under another name", "Rename it to end in .safetensors.")
    return _TYPE_BY_SUFFIX.get(path.suffix.lower())


def _identify_zip(path: Path) -> _FileType | None:
    with ZipFile(path) as archive:
        if archive.testzip() is not None:
            return None
        names = archive.namelist()
    if path.suffix == ".safetensors":
        return _FileType("a zip file, as torch.save writes, under a safetensors name", "Rename it to end in .pth.")
    for ending, file_type in _TYPE_BY_ZIP_ENTRY.items():
        if any(name.endswith(ending) for name in names):
            return file_type
    # A damaged directory can lose the name of torch's pickle, and keep the names of its other entries.
    if any(name.endswith("/version") for name in names):
        return None
    return _ARCHIVE


# Stand-ins for the values that training scripts store beside their weights
#
# A pickle names the class or function that rebuilds each value. Under the names in `_STAND_INS` it gets one of these,
# which gives plain data.


class _NumpyDtype:
    """A NumPy dtype, as its code with the byte order, such as `<f4`."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = state[1]
        self.code = byte_order + self.code


class _NumpyArray(list[Any]):
    """A NumPy array, as a flat list."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.extend(_decode_array(dtype=state[2], data=state[4]))


def _decode_array(dtype: _NumpyDtype, data: Any) -> list[Any]:
    """Return the numbers or strings in an array's bytes. An array of anything else gives `[None]`."""
    if isinstance(data, bytes) and re.fullmatch(r"[<>|=][biufcSU][1-9]\d*", dtype.code):
        return np.frombuffer(data, dtype.code).tolist()
    return [None]


def _rebuild_scalar(dtype: _NumpyDtype, data: Any) -> Any:
    values = _decode_array(dtype, data)
    return values[0] if values else None


def _rebuild_array(*args: Any) -> _NumpyArray:
    return _NumpyArray()


def _rebuild_path(*parts: str) -> str:
    """Return a path as text, so that a file from Windows opens on Linux."""
    return "/".join(parts).replace("//", "/")


def _discard(*args: Any) -> None:
    return None


_PATH_CLASSES = ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
_STAND_INS: dict[Any, list[str]] = {
    Namespace: ["argparse.Namespace", "types.SimpleNamespace"],
    dict: [
        "lightning.fabric.utilities.data.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "lightning.pytorch.utilities.parsing.AttributeDict",
        "pytorch_lightning.utilities.parsing.AttributeDict",
    ],
    bytes: ["builtins.bytes"],
    _NumpyDtype: ["numpy.dtype"],
    _NumpyArray: ["numpy.ndarray"],
    _rebuild_scalar: ["numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"],
    _rebuild_array: ["numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"],
    _rebuild_path: [f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATH_CLASSES],
    _discard: [
        "datetime.date",
        "datetime.datetime",
        "datetime.timedelta",
        "datetime.timezone",
        "builtins.range",
        "builtins.slice",
        "builtins.frozenset",
    ],
}
_SAFE_GLOBALS: list[Any] = [(stand_in, name) for stand_in, names in _STAND_INS.items() for name in names]
