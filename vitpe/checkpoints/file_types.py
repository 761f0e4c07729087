"""Naming a sound file that is not in a format that vitpe reads."""

from pathlib import Path
from zipfile import ZipFile, is_zipfile

_SAVE_AGAIN = "Open it in its own library, and save the weights of its PyTorch model, as a state_dict or safetensors."
_ARCHIVE = ("an archive", "Unpack it, and give the model's folder or file.")
_IMAGE = ("an image", "Give the model first, and then the images.")
_PICKLE = ("a Python pickle", _SAVE_AGAIN)
_KERAS = ("a Keras or HDF5 file", _SAVE_AGAIN)
_BY_FIRST_BYTES = {
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the weights with: git lfs pull"),
    b"\x89HDF": _KERAS,
    b"GGUF": ("a GGUF file", _SAVE_AGAIN),
    b"\x93NUMPY": ("a single NumPy array", "Give the whole model."),
    **dict.fromkeys((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!"), _ARCHIVE),
    **dict.fromkeys((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"II*\0", b"MM\0*"), _IMAGE),
    # torch writes protocol 2.
    **dict.fromkeys((b"\x80\x03}", b"\x80\x03c", b"\x80\x04\x95", b"\x80\x05\x95"), _PICKLE),
    b"<!DOCTYPE": ("a web page", "Download the file that it links to."),
}
_BY_SUFFIX = {
    ".msgpack": ("a Flax checkpoint", _SAVE_AGAIN),
    ".tflite": ("a TensorFlow Lite model", _SAVE_AGAIN),
    ".pb": ("a TensorFlow graph", _SAVE_AGAIN),
    ".engine": ("a TensorRT engine", _SAVE_AGAIN),
    ".mlmodel": ("a Core ML model", _SAVE_AGAIN),
    ".pdparams": ("a PaddlePaddle checkpoint", _SAVE_AGAIN),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys(
        (".json", ".yaml", ".yml", ".txt", ".md", ".csv", ".py"), ("text", "Give the model's folder or file.")
    ),
}
# By the end of an entry's name. The first that matches counts.
_BY_ZIP_ENTRY = {
    "constants.pkl": (
        "a TorchScript program",
        "Save torch.jit.load(file).state_dict() with torch.save, and give that.",
    ),
    "archive_format": ("a program of torch.export", _SAVE_AGAIN),
    "model.weights.h5": _KERAS,
    "data.pkl": ("a PyTorch file that torch's safe loader does not take", "Load it yourself, and save its state_dict."),
}


def describe_other_format(path: Path) -> str | None:
    """Return what a file is and what to do with it, as a message. None if it shows no sign of being sound."""
    found = _identify(path)
    return None if found is None else f"{path} is {found[0]}, which vitpe cannot read as a model. {found[1]}"


def _identify(path: Path) -> tuple[str, str] | None:
    with path.open("rb") as file:
        start = file.read(262)
    for first_bytes, found in _BY_FIRST_BYTES.items():
        if start.startswith(first_bytes):
            return found
    if is_zipfile(path):
        return _identify_zip(path)
    if start[257:] == b"ustar":
        return _ARCHIVE
    if start[8:10] == b'{"' and path.suffix != ".safetensors":
        return "a safetensors file under another name", "Rename it to end in .safetensors."
    return _BY_SUFFIX.get(path.suffix.lower())


def _identify_zip(path: Path) -> tuple[str, str] | None:
    with ZipFile(path) as archive:
        if archive.testzip() is not None:
            return None
        names = archive.namelist()
    if path.suffix == ".safetensors":
        return "a zip file, as torch.save writes, under a safetensors name", "Rename it to end in .pth."
    for end, found in _BY_ZIP_ENTRY.items():
        if any(name.endswith(end) for name in names):
            return found
    # A damaged directory can lose the name of torch's pickle, and keep the others.
    return None if any(name.endswith("/version") for name in names) else _ARCHIVE
