"""The fixtures that all tests share. The helpers that they import are in tests/support."""

import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

from tests.support.builders import TINY_FLAGS, write_stripes
from tests.support.commands import Commands

# Set before `datasets` is imported, so that its copies of the tests' files are not left in the user's cache.
# Models from the Hub stay in that cache, so that they are downloaded only once.
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
_TEMPORARY_CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("HF_HOME", str(_USER_CACHE / "huggingface"))
os.environ["HF_DATASETS_CACHE"] = _TEMPORARY_CACHE.name
os.environ["XDG_CACHE_HOME"] = _TEMPORARY_CACHE.name

# A shell's background jobs start with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    can_run_gpu_tests = torch.cuda.is_available() or os.environ.get("REHEARSE_GPU_TESTS")
    for item in items:
        if item.get_closest_marker("gpu") and not can_run_gpu_tests:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    # The libraries' million objects would be walked again at each full garbage collection.
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_folder_and_seed(tmp_path, monkeypatch):
    """Start each test in an empty working directory, with the same seed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """Hide any GPU from tests that are not marked `gpu`, and a CPU's bf16 from all. Exact comparisons need float32."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def _blank_figures_unless_marked(request, monkeypatch):
    """Leave figures blank, except in `trained` and in tests marked `plots`. Drawing takes longer than a tiny run."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(Figure, "savefig", lambda figure, file, **options: file.write(b"<svg/>"))
        monkeypatch.setattr("vitpe.training.train.training_plots", lambda history, loader: [])


@pytest.fixture(scope="session")
def cli():
    """Return the command line, which runs in this process."""
    return Commands()


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """Return a dataset of three classes, with 96 training and 60 validation images. Copy it before changing it."""
    return write_stripes(tmp_path_factory.mktemp("data") / "stripes")


@pytest.fixture
def train(cli, stripes):
    """Return a function that runs `vitpe train` on `stripes`, by default for one epoch of six steps."""

    def run(*flags, out="run", status=0):
        defaults = [*TINY_FLAGS, "--data.dataset", stripes, "--out", out, "--trainer.max_epochs", 1]
        outcome = cli.attempt("train", *defaults, *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def trained(cli, stripes, tmp_path_factory):
    """Return the folder of a run at size 16 that has learned `stripes`. Copy it before changing it."""
    out = tmp_path_factory.mktemp("runs") / "trained"
    flags = ["--trainer.max_epochs", 8, "--trainer.accelerator", "cpu", "--optim.lr", "4e-3"]
    cli("train", *TINY_FLAGS, "--data.dataset", stripes, "--out", out, *flags)
    return out
