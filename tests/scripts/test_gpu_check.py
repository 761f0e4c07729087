"""The parts of scripts/gpu_check. `scripts/gpu_check OUT --rehearse` runs the whole."""

import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import gpu_bundle
import gpu_check
import gpu_stages
import numpy as np
import pytest
import torch
from PIL import Image

FAILING_STAGES = """
import sys
name = sys.argv[1]
print(f"a figure of {name}")
if name == "vitpe_compiled":
    print("Not compiling the model: a reason", file=sys.stderr)
if name == "tests":
    raise RuntimeError("the cause")
"""
HANGING_RECIPE = """
import time
if name == "recipe" and "--warm_up" not in sys.argv:
    time.sleep(600)
"""
HANGING_START = """
import sys, time
if sys.argv[1] == "machine":
    time.sleep(600)
"""


@pytest.fixture
def run_check(monkeypatch, tmp_path):
    """Return a function that runs gpu_check with some source code as its stages, and returns its status and results."""

    def run(stages_source, *flags):
        Path("scripts").mkdir()
        Path("scripts/gpu_stages.py").write_text(stages_source)
        Path("gpu_bundle").mkdir()
        Path("gpu_bundle/cifar10.json").write_text("{}")
        monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
        monkeypatch.setattr(gpu_check, "unpack_missing_wheels", lambda bundle, site: [])
        monkeypatch.setattr(sys, "argv", ["gpu_check", "out", *flags])
        status = gpu_check.main()
        return status, Path("out/results.md").read_text()

    return run


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(gpu_check, "STAGE_SECONDS", dict.fromkeys(gpu_check.STAGE_SECONDS, 3))
    monkeypatch.setattr(gpu_check, "TOTAL_SECONDS", 20)


def smooth_images(rng, count):
    coarse = rng.integers(256, size=(count, 4, 4, 3)).astype(np.uint8)
    return np.stack([Image.fromarray(pixels).resize((32, 32)) for pixels in coarse])


@pytest.mark.parametrize("max_bytes", [30_000, 45_000])
def test_the_images_fill_their_budget_and_are_unpacked_into_their_classes(max_bytes):
    rng = np.random.default_rng(0)
    images_by_folder = {"train/cat": smooth_images(rng, 53), "test/dog": smooth_images(rng, 7)}
    gpu_bundle.pack_images(images_by_folder, Path("bundle"), max_bytes)
    packed_bytes = sum(path.stat().st_size for path in Path("bundle").rglob("*.jpg"))
    assert 0.85 * max_bytes < packed_bytes <= max_bytes

    gpu_bundle.unpack_images(Path("bundle"), Path("images"))
    assert len(list(Path("images").rglob("*.png"))) == 60
    for folder, images in images_by_folder.items():
        for number, pixels in enumerate(images):
            unpacked = np.asarray(Image.open(f"images/{folder}/{number}.png"), float)
            assert np.abs(unpacked - pixels).mean() < 8


def test_only_missing_packages_are_unpacked():
    Path("bundle/wheels").mkdir(parents=True)
    for name in ("timm", "absent_here"):
        with zipfile.ZipFile(f"bundle/wheels/{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    assert gpu_check.unpack_missing_wheels(Path("bundle"), Path("site")) == ["absent-here"]
    assert [path.name for path in Path("site").iterdir()] == ["absent_here"]


@pytest.mark.parametrize(
    ("flags", "reserved_seconds", "max_minutes"),
    [((), gpu_check.STAGE_SECONDS, 9), (("--whole",), gpu_check.WHOLE_RUN_SECONDS, 10)],
)
def test_if_every_stage_hangs_each_gets_its_seconds_and_the_check_ends_in_time(
    flags, reserved_seconds, max_minutes, run_check, monkeypatch
):
    limits = {}

    def hang(name, limit, options, warm_ups):
        limits[name] = limit
        return gpu_check.Outcome.TIMED_OUT

    def elapsed_seconds():
        return sum(limits.values())

    monkeypatch.setattr(gpu_check, "run_stage", hang)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=elapsed_seconds))
    status, _ = run_check("", *flags)
    assert status == 1
    assert elapsed_seconds() < max_minutes * 60
    assert list(limits) == list(reserved_seconds)
    for name, seconds in reserved_seconds.items():
        assert limits[name] >= seconds


def test_a_gpu_that_fails_its_probe_ends_the_check(run_check):
    status, results = run_check("raise RuntimeError('no kernel image')")
    assert status == 1
    assert "Failed: machine." in results
    assert "## tests" not in results


def test_a_stage_that_fails_or_falls_back_from_compiling_hides_no_other(run_check):
    status, results = run_check(FAILING_STAGES)
    assert status == 1
    assert "tests: FAILED" in results
    assert "RuntimeError: the cause" in results
    assert "- Not compiling the model: a reason" in results
    assert "commands: passed" in results
    assert "cuda_graphs: passed" in results
    assert "Failed: tests, vitpe_compiled." in results


@pytest.mark.slow
def test_a_stage_that_hangs_hides_no_other(run_check, short_limits):
    status, results = run_check(FAILING_STAGES + HANGING_RECIPE)
    assert status == 1
    assert "recipe: TIMED OUT" in results
    assert "- a figure of recipe" in results
    assert "commands: passed" in results
    assert "cuda_graphs: not run" in results
    assert "Failed: tests, recipe, vitpe_compiled." in results


@pytest.mark.slow
def test_a_slow_start_does_not_end_the_check(run_check, short_limits):
    status, results = run_check(HANGING_START)
    assert status == 0
    assert "machine: TIMED OUT" in results
    assert "commands: passed" in results


def test_the_gpu_tests_are_where_the_stage_looks_for_them():
    assert "pytest.mark.gpu" in (gpu_stages.ROOT / gpu_stages.GPU_TESTS).read_text()


def test_one_graph_too_many_fails_the_stage(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(gpu_stages.counters["stats"], "unique_graphs", 4)
    gpu_stages.require_no_extra_graphs(sys.stdout)
    gpu_stages.counters["stats"]["unique_graphs"] += 1
    with pytest.raises(SystemExit, match="5 graphs were compiled"):
        gpu_stages.require_no_extra_graphs(sys.stdout)
