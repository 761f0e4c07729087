import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

from tests.support.builders import TINY_FLAGS, write_stripes
from tests.support.commands import Commands

# Before the library is imported, so that its copies of the tests' files are not left in the user's cache.
_DATASETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _DATASETS_CACHE.name
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()))
os.environ["XDG_CACHE_HOME"] = _DATASETS_CACHE.name
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or os.environ.get("REHEARSE_GPU_TESTS")):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    # The libraries' million objects would be walked again at each full collection.
    gc.freeze()


@pytest.fixture(scope="session")
def cli():
    return Commands()


@pytest.fixture(autouse=True)
def _fresh_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """Exact comparisons need float32, so only tests marked `gpu` see one, and none sees a CPU's bf16 unasked."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def _blank_figures_unless_marked(request, monkeypatch):
    """Drawing takes longer than a tiny run does, so only tests marked `plots` and the shared run, `trained`, do it."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(Figure, "savefig", lambda figure, file, **options: file.write(b"<svg/>"))
        monkeypatch.setattr("vitpe.training.train.training_plots", lambda history, loader: [])


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("data") / "stripes")


@pytest.fixture
def train(cli, stripes):
    def run(*flags, out="run", status=0):
        outcome = cli.attempt(
            "train", *TINY_FLAGS, "--data.dataset", stripes, "--out", out, "--trainer.max_epochs", 1, *flags
        )
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def trained(cli, stripes, tmp_path_factory):
    """A run at size 16 that has learned `stripes`."""
    out = tmp_path_factory.mktemp("runs") / "trained"
    flags = ["--trainer.max_epochs", 8, "--trainer.accelerator", "cpu", "--optim.lr", "4e-3"]
    cli("train", *TINY_FLAGS, "--data.dataset", stripes, "--out", out, *flags)
    return out
