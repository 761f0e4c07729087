"""Input past a stated limit is refused by a process that may take only a little more memory than its imports."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.builders import read_checkpoint, read_results, write_image
from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.split import Split
from vitpe.preprocessing import Preprocessing
from vitpe.training.linear_probe import linear_probe

CAPPED = """
import contextlib, io, json, re, resource, sys
import vitpe.cli.train, vitpe.evaluation.evaluate, vitpe.evaluation.predict, vitpe.training.train
from vitpe.cli.main import main

used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 400 * 2**20,) * 2)
outcomes = {}
for name, arguments in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as text, contextlib.redirect_stdout(text):
        outcomes[name] = main(arguments), text.getvalue()
print(json.dumps(outcomes))
"""
QUICKSTART = ["train", "--config", "quickstart.yaml"]
CASES = {
    "pixels": (["predict", "RUN", "huge.png"], "limit of 150,000,000 pixels"),
    "tokens to train": ([*QUICKSTART, "--size", "400000"], "limit is 65,536"),
    "tokens in a range": ([*QUICKSTART, "--resolution.range", "[8,900000000]"], "limit is 65,536"),
    "tokens to score": (["eval", "RUN", "--sizes", "400000"], "limit is 65,536"),
    "tokens by rescale": (["eval", "RUN", "--sizes", "400000", "--methods", "rescale"], "150,000,000 pixels"),
    "tokens to predict": (["predict", "RUN", "huge.png", "--size", "400000"], "limit is 65,536"),
    "config size": (["train", "--config", "large.yaml"], "1,000,000 bytes"),
    "config nesting": (["train", "--config", "deep.yaml"], "nested past the limit, 8"),
    "config aliases": (["train", "--config", "aliases.yaml"], "an alias"),
    "epochs": ([*QUICKSTART, "--trainer.max_epochs", str(10**12)], "1,000,000 epochs"),
    "a checkpoint's depth": (["eval", "deep.ckpt"], "between 1 and 1024"),
    "a checkpoint's width": (["eval", "wide.ckpt"], "another shape"),
    "a checkpoint's size": (["eval", "large.ckpt"], "limit is 65,536"),
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")


def write_blank_png(path, side):
    """Some kilobytes that decode to gigabytes."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header, rows = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), zlib.compress(bytes((1 + side // 8) * side))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def test_input_past_a_limit_is_refused_under_a_cap_on_memory(trained):
    write_blank_png(Path("huge.png"), 12_800)
    with Path("large.yaml").open("wb") as file:
        file.truncate(2**33)
    Path("deep.yaml").write_text("size: " + "[" * 400_000)
    Path("aliases.yaml").write_text(
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    )
    for name, args, changes in (
        ("deep", {"depth": 10**9}, {}),
        ("wide", {"embed_dim": 2**16}, {}),
        ("large", {}, {"size": (400_000, 400_000)}),
    ):
        content = read_checkpoint(trained / "last.ckpt")
        content["vitpe"]["model"]["args"] |= args
        content["vitpe"]["model"] |= changes
        torch.save(content, f"{name}.ckpt")

    commands = {name: [str(trained) if word == "RUN" else word for word in words] for name, (words, _) in CASES.items()}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(commands)],
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr
    for name, (status, text) in json.loads(done.stdout).items():
        assert status == 2 and CASES[name][1] in text, f"{name}: {text}"


@pytest.mark.parametrize("size", [160_000, 12_000])
@pytest.mark.parametrize("command", ["eval", "export", "predict"])
def test_the_patch_method_keeps_to_the_limits(cli, trained, stripes, command, size):
    flags = {"eval": ("--methods", "patch", "--sizes", size), "export": ("--out", "a"), "predict": (stripes / "val",)}
    more = () if command == "eval" else ("--method", "patch", "--size", size)
    assert "limit" in cli.refusal(command, trained, *flags[command], *more)


@pytest.mark.parametrize("crop_mode", ["border", "center", "squash"])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_of_any_shape_is_shown(crop_mode, channels):
    shapes = [(600, 10), (10, 600), (200_000, 1), (1, 200_000), (1, 1)]
    for number, shape in enumerate(shapes):
        write_image(f"{number}.png", (255, 255, 255), shape)
    split = Split.from_files("thin", "", [f"{number}.png" for number in range(len(shapes))])
    how = Preprocessing(crop_mode=crop_mode, crop_pct=0.9).with_channels(channels)
    for size in ((16, 16), (224, 96)):
        pixels = read_all_images(split, EvalTransform(size, how))
        assert pixels.shape == (len(shapes), channels, *size) and (pixels.flatten(1).amax(1) == 255).all()


@pytest.mark.parametrize("flags", [("--data.crop_mode", "border"), ("--data.memory_gb", 0)])
def test_thin_images_are_trained_on_and_scored(train, stripes, flags):
    for split in Path(shutil.copytree(stripes, "set")).iterdir():
        colour = (len(split.name), 0, 0)
        write_image(split / "down/wide.png", colour, size=(600, 10))
        write_image(split / "down/tall.png", colour, size=(1, 60_000))
    train("--data.dataset", "set", *flags)
    assert read_results("run")["native"]["n"] == 62


def test_a_probe_of_20000_classes_holds_no_large_tensor_and_learns_them():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    centres, labels = torch.randn(20_000, 32), torch.arange(60_000) % 20_000
    with Largest() as largest:
        head = linear_probe(centres[labels] + 0.3 * torch.randn(60_000, 32), labels, 20_000)
    logits = torch.nn.functional.linear(centres[:300] + 0.3 * torch.randn(300, 32), **head)
    assert largest.values < 10**7 and (logits.argmax(1) == torch.arange(300)).float().mean() > 0.95
    assert 0.3 < logits.softmax(1).amax(1).mean() < 0.99
