"""Reading a weights file safely, and naming one that is damaged or of another format."""

import datetime
import os
import pickle
import shutil
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from safetensors.torch import save_file
from torch import nn

from tests.support.builders import tiny_timm, write_image
from tests.support.checkpoint_files import load_tiny, read_tiny
from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.errors import UserError

EXPORTED_FOLDER = Path(__file__).parents[1] / "format_1/exported"


@pytest.mark.parametrize("zipped", [True, False])
def test_plain_values_are_read_without_their_classes(zipped):
    values = [np.float32(0.5), np.int64(3), np.bool_(True), np.str_("a"), np.array([1.0, 2.0]), np.array([])]
    values += [Path("/a/b"), PureWindowsPath("a/b"), AttributeDict(a=1), datetime.date(2020, 1, 1), range(3)]
    torch.save([*values, np.array([{}])], "a.ckpt", _use_new_zipfile_serialization=zipped)
    expected = [0.5, 3, True, "a", [1.0, 2.0], [], "/a/b", "a/b", {"a": 1}, None, None, [None]]
    assert read_weights_file(Path("a.ckpt")) == expected


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_that_would_run_code_is_refused():
    torch.save({"model": RunsCode()}, "evil.pth")
    with pytest.raises(UserError, match=r"evil\.pth.*would run code"):
        load_tiny("evil.pth")
    assert not Path("ran").exists()


def test_code_inside_an_array_is_still_refused():
    torch.save({"state_dict": tiny_timm().state_dict(), "hyper_parameters": np.array([RunsCode()])}, "a.ckpt")
    with pytest.raises(UserError, match="would run code"):
        read_tiny()
    assert not Path("ran").exists()


def test_truncated_files_are_refused_by_name(trained):
    save_file(tiny_timm().state_dict(), "cut.safetensors")
    shutil.copy(trained / "last.ckpt", "cut.ckpt")
    for name in ("cut.safetensors", "cut.ckpt"):
        os.truncate(name, Path(name).stat().st_size // 2)
        with pytest.raises(UserError, match=f"{name} is truncated"):
            load_tiny(name)


@pytest.mark.parametrize(
    ("name", "write", "format_name"),
    [
        ("a.pt", lambda path: torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), path), "TorchScript"),
        (
            "a.pt2",
            lambda path: torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), path),
            "torch.export",
        ),
        ("a.pth", lambda path: torch.save({"a": torch.ones(2)}, path, pickle_protocol=5), "safe loader"),
        ("a.pth", lambda path: Path(path).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        ("a.pth", lambda path: save_file({"a": torch.ones(2)}, path), "safetensors file"),
        ("a.safetensors", lambda path: torch.save({"a": torch.ones(2)}, path), "torch.save"),
        ("a.h5", lambda path: Path(path).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "Keras"),
        ("a.gguf", lambda path: Path(path).write_bytes(b"GGUF" + bytes(99)), "GGUF"),
        ("a.msgpack", lambda path: Path(path).write_bytes(b"\x81\xa1a\x01"), "Flax"),
        ("a.pkl", lambda path: Path(path).write_bytes(pickle.dumps({"a": 1})), "pickle"),
        ("a.pth", lambda path: Path(path).write_bytes(pickle.dumps({"a": 1})), "pickle"),
        ("a.webp", write_image, "an image"),
        ("a.npy", lambda path: np.save(path, np.ones(2)), "NumPy array"),
        ("a.npz", lambda path: np.savez(path, features=np.ones(2)), "NumPy archive"),
        ("a.zip", lambda path: shutil.make_archive("a", "zip", EXPORTED_FOLDER), "archive"),
        ("a.tar", lambda path: shutil.make_archive("a", "tar", EXPORTED_FOLDER), "archive"),
        ("a.jpg", write_image, "an image"),
        ("a.yaml", lambda path: Path(path).write_text("size: 3\n"), "text"),
    ],
)
def test_a_sound_file_of_another_format_is_named_and_not_called_damaged(name, write, format_name):
    write(name)
    with pytest.raises(UserError) as refusal:
        read_source(name)
    message = str(refusal.value)
    assert format_name in message
    assert "damaged" not in message
