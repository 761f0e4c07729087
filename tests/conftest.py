import contextlib
import gc
import io
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.builders import TINY_FLAGS, write_stripes
from vitpe.cli.main import main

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


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Commands:
    """The command line, in this process."""

    def attempt(self, *arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([str(argument) for argument in arguments])
        return Outcome(status, out.getvalue(), err.getvalue())

    def __call__(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome

    def refusal(self, *arguments):
        outcome = self.attempt(*arguments)
        assert outcome.status == 2, outcome.out + outcome.err
        assert outcome.err.count("error: ") == 1
        return outcome.err.partition("error: ")[2]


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
def _no_training_plots(monkeypatch):
    """They take longer than a tiny run does. The shared run, `trained`, is made first and has them."""
    monkeypatch.setattr("vitpe.workflows.run.training_plots", lambda fit: [])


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
