"""The parts of scripts/gpu_check. `scripts/gpu_check OUT --rehearse` runs the whole."""

import sys
import zipfile
from pathlib import Path

import gpu_bundle
import gpu_check
import gpu_stages
import numpy as np
import pytest
import torch
from benchmark_operators import PARTS, count_operators
from PIL import Image

from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.utils.settings import build_config, deep_merge

STAGES = """
import sys, time
name = sys.argv[1]
print(f"a figure of {name}")
if name == "recipe" and "--warm_up" not in sys.argv:
    time.sleep(600)
if name == "vitpe_compiled":
    print("Not compiling the model: a reason", file=sys.stderr)
if name == "tests":
    raise RuntimeError("the cause")
"""


@pytest.mark.parametrize("room", [30_000, 45_000])
def test_the_images_fill_their_room_and_come_back_under_their_own_classes(room):
    rng = np.random.default_rng(0)
    coarse = {"train/cat": rng.integers(256, size=(53, 4, 4, 3)), "test/dog": rng.integers(256, size=(7, 4, 4, 3))}
    groups = {
        name: np.stack([Image.fromarray(each.astype(np.uint8)).resize((32, 32)) for each in images])
        for name, images in coarse.items()
    }
    gpu_bundle.pack_images(groups, Path("bundle"), room)
    assert 0.85 * room < sum(path.stat().st_size for path in Path("bundle").rglob("*.jpg")) <= room
    gpu_bundle.unpack_images(Path("bundle"), Path("images"))
    assert len(list(Path("images").rglob("*.png"))) == 60
    for name, images in groups.items():
        for number, pixels in enumerate(images):
            assert np.abs(np.asarray(Image.open(f"images/{name}/{number}.png"), float) - pixels).mean() < 8


def test_only_missing_packages_are_supplied():
    Path("bundle/wheels").mkdir(parents=True)
    for name in ("timm", "absent_here"):
        with zipfile.ZipFile(f"bundle/wheels/{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "")
    assert gpu_check.supply_wheels(Path("bundle"), Path("site")) == ["absent-here"]
    assert [path.name for path in Path("site").iterdir()] == ["absent_here"]


def test_the_limits_fit_their_time():
    assert sum(gpu_check.STAGES.values()) <= gpu_check.SECONDS < 9 * 60
    assert sum(gpu_check.WHOLE.values()) < 10 * 60


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs gpu_check with that source as its stages, and gives its status and its results."""

    def run(stages):
        for name, text in (("scripts/gpu_stages.py", stages), ("gpu_bundle/cifar10.json", "{}")):
            Path(name).parent.mkdir()
            Path(name).write_text(text)
        monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
        monkeypatch.setattr(gpu_check, "supply_wheels", lambda bundle, site: [])
        monkeypatch.setattr(gpu_check, "STAGES", dict.fromkeys(gpu_check.STAGES, 3))
        monkeypatch.setattr(gpu_check, "SECONDS", 20)
        monkeypatch.setattr(sys, "argv", ["gpu_check", "out"])
        return gpu_check.main(), Path("out/results.md").read_text()

    return run


def test_a_slow_start_does_not_end_the_check(check):
    status, results = check("import sys, time\nif sys.argv[1] == 'machine':\n    time.sleep(600)")
    assert status == 0 and "machine: TIMED OUT" in results and "commands: passed" in results


def test_a_gpu_that_fails_its_probe_ends_the_check(check):
    status, results = check("raise RuntimeError('no kernel image')")
    assert status == 1 and "Failed: machine." in results and "## tests" not in results


def test_the_gpu_tests_are_where_the_stage_looks_for_them():
    assert "pytest.mark.gpu" in (gpu_stages.ROOT / gpu_stages.GPU_TESTS).read_text()


def test_a_graph_too_many_fails_the_stage(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(gpu_stages.counters["stats"], "unique_graphs", 4)
    gpu_stages.require_no_extra_graphs()
    gpu_stages.counters["stats"]["unique_graphs"] += 1
    with pytest.raises(SystemExit, match="5 graphs were compiled"):
        gpu_stages.require_no_extra_graphs()


def test_a_stage_that_fails_or_hangs_hides_no_other(check):
    status, results = check(STAGES)
    assert status == 1
    assert "tests: FAILED" in results and "RuntimeError: the cause" in results
    assert "recipe: TIMED OUT" in results and "- a figure of recipe" in results
    assert "cuda_graphs: not run" in results
    assert "commands: passed" in results and "Failed: tests, recipe, vitpe_compiled." in results
    assert "- Not compiling the model: a reason" in results


def test_few_operators_stay_outside_the_compiled_graphs(stripes):
    small = {"model": {"args": {"embed_dim": 32, "num_heads": 2}}, "data": {"dataset": str(stripes), "batch_size": 4}}
    counts = count_operators(build_config(RunConfig, deep_merge(read_config("vit_small.yaml"), small)))
    assert all(counts[part, True] > 50 for part in PARTS[:3])
    assert sum(counts[part, False] for part in PARTS) <= 50
