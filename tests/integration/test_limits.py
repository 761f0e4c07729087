"""Input past a stated limit is refused before it takes much memory, and extreme input within the limits works."""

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

from tests.support.builders import read_checkpoint, read_results, slow, write_image
from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.split import Split
from vitpe.preprocessing import Preprocessing
from vitpe.training.linear_probe import linear_probe

# Runs commands in a process that may take only 400 MB more than its imports, and prints their outcomes.
CAPPED_SCRIPT = r"""
import json
import re
import resource
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import vitpe.cli.train
import vitpe.evaluation.evaluate
import vitpe.evaluation.prediction_files
import vitpe.training.train
from vitpe.cli.main import main

used_kilobytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
max_bytes = 1024 * used_kilobytes + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))

outcomes = []
for command in json.loads(sys.argv[1]):
    with redirect_stderr(StringIO()) as output, redirect_stdout(output):
        status = main(command)
    outcomes.append((status, output.getvalue()))
print(json.dumps(outcomes))
"""
QUICKSTART = ["train", "--config", "quickstart.yaml"]
TOO_MANY_TOKENS = "limit is 65,536"
# Each command, with some words of its error. `write_oversized_files` writes the files that they name.
REFUSALS = [
    (["predict", "run", "huge.png"], "limit of 150,000,000 pixels"),
    ([*QUICKSTART, "--size", "400000"], TOO_MANY_TOKENS),
    ([*QUICKSTART, "--resolution.range", "[8,900000000]"], TOO_MANY_TOKENS),
    (["eval", "run", "--sizes", "400000"], TOO_MANY_TOKENS),
    (["eval", "run", "--sizes", "400000", "--methods", "rescale"], "150,000,000 pixels"),
    (["predict", "run", "huge.png", "--size", "400000"], TOO_MANY_TOKENS),
    (["train", "--config", "large.yaml"], "1,000,000 bytes"),
    (["train", "--config", "deep.yaml"], "nested past the limit, 8"),
    (["train", "--config", "aliases.yaml"], "an alias"),
    ([*QUICKSTART, "--trainer.max_epochs", str(10**12)], "1,000,000 epochs"),
    (["eval", "deep.ckpt"], "between 1 and 1024"),
    (["eval", "wide.ckpt"], "another shape"),
    (["eval", "large.ckpt"], TOO_MANY_TOKENS),
]


def write_blank_png(path, side):
    """Write some kilobytes of PNG, at one bit for a pixel, that decode to hundreds of megabytes."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    bytes_per_row = 1 + side // 8
    rows = zlib.compress(bytes(bytes_per_row * side))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_edited_checkpoint(path, model_args=None, size=None):
    checkpoint = read_checkpoint("run/last.ckpt")
    spec = checkpoint["vitpe"]["model"]
    spec["args"] |= model_args or {}
    spec["size"] = size or spec["size"]
    torch.save(checkpoint, path)


def write_oversized_files(trained):
    shutil.copytree(trained, "run")
    write_blank_png(Path("huge.png"), side=12_800)

    with Path("large.yaml").open("wb") as file:
        file.truncate(2**33)
    Path("deep.yaml").write_text("size: " + "[" * 400_000)
    doublings = [f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]" for level in range(40)]
    Path("aliases.yaml").write_text("\n".join(["a0: &a0 [1]", *doublings]))

    write_edited_checkpoint("deep.ckpt", model_args={"depth": 10**9})
    write_edited_checkpoint("wide.ckpt", model_args={"embed_dim": 2**16})
    write_edited_checkpoint("large.ckpt", size=(400_000, 400_000))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_input_past_a_limit_is_refused_under_a_cap_on_memory(trained):
    write_oversized_files(trained)
    commands = [command for command, _ in REFUSALS]
    process = subprocess.run(
        [sys.executable, "-c", CAPPED_SCRIPT, json.dumps(commands)],
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert process.returncode == 0, process.stderr
    for (command, expected_words), (status, output) in zip(REFUSALS, json.loads(process.stdout), strict=True):
        assert status == 2, (command, output)
        assert expected_words in output, command


@pytest.mark.parametrize("size", [160_000, 12_000])
def test_the_patch_method_keeps_to_the_limits(cli, trained, stripes, size):
    assert "limit" in cli.refusal("eval", trained, "--methods", "patch", "--sizes", size)
    assert "limit" in cli.refusal("export", trained, "--out", "exported", "--method", "patch", "--size", size)
    assert "limit" in cli.refusal("predict", trained, stripes / "val", "--method", "patch", "--size", size)


@pytest.mark.parametrize("crop_mode", ["border", "center", "squash"])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_of_any_shape_reaches_the_model(crop_mode, channels):
    white = (255, 255, 255)
    files = []
    for width, height in [(600, 10), (10, 600), (200_000, 1), (1, 200_000), (1, 1)]:
        files.append(f"{width}x{height}.png")
        write_image(files[-1], white, size=(width, height))
    split = Split.from_files("thin", "", files)
    preprocessing = Preprocessing(crop_mode=crop_mode, crop_pct=0.9).with_channels(channels)

    for size in ((16, 16), (224, 96)):
        pixels = read_all_images(split, EvalTransform(size, preprocessing))
        assert pixels.shape == (len(files), channels, *size)
        brightest_pixels = pixels.flatten(1).amax(1)
        assert (brightest_pixels == 255).all()


@pytest.mark.parametrize("flags", [["--data.crop_mode", "border"], slow(["--data.memory_gb", 0])])
def test_thin_images_are_trained_on_and_scored(train, stripes, flags):
    shutil.copytree(stripes, "set")
    # A copy of a training image would not be scored.
    for split, color in (("train", (5, 0, 0)), ("val", (3, 0, 0))):
        write_image(f"set/{split}/down/wide.png", color, size=(600, 10))
        write_image(f"set/{split}/down/tall.png", color, size=(1, 60_000))
    train("--data.dataset", "set", *flags)
    assert read_results("run")["native"]["n"] == 60 + 2


class LargestTensor(TorchDispatchMode):
    """Records the number of values in the largest tensor that any operator returns."""

    numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.numel())
        return result


def test_a_linear_probe_of_20000_classes_holds_no_large_tensor_and_learns_them():
    num_classes = 20_000
    centers = torch.randn(num_classes, 32)

    def draw_features(labels):
        return centers[labels] + 0.3 * torch.randn(len(labels), 32)

    train_labels = torch.arange(num_classes).repeat(3)
    train_features = draw_features(train_labels)
    with LargestTensor() as largest:
        head = linear_probe(train_features, train_labels, num_classes)
    assert 0 < largest.numel < 10**7

    test_labels = torch.arange(300)
    logits = torch.nn.functional.linear(draw_features(test_labels), **head)
    accuracy = (logits.argmax(1) == test_labels).float().mean()
    confidence = logits.softmax(1).amax(1).mean()
    assert accuracy > 0.95
    assert abs(confidence - accuracy) < 0.05
