"""What can happen to a command and to its files."""

import errno
import os
import shlex
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from vitpe.adaptation.data import DistillationDataModule
from vitpe.training.classifier import Classifier


class Killed(BaseException):
    pass


@contextmanager
def at_moment(number, action):
    """A moment is a training step, or the syncing or renaming of a file. `action` also runs at every later one."""
    count = [0]

    def ticking(original):
        def call(*args, **kwargs):
            count[0] += 1
            if count[0] >= number:
                action(original.__name__)
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (os, "replace"), (Classifier, "training_step")):
            patch.setattr(owner, name, ticking(getattr(owner, name)))
        yield


@contextmanager
def killed_at(number):
    """The current folder is left as it was at that moment, without the tidying that an exception allows."""
    with tempfile.TemporaryDirectory() as scratch:
        frozen = Path(scratch, "frozen")

        def kill(moment):
            if not frozen.exists():
                shutil.copytree(".", frozen)
            raise Killed

        try:
            with at_moment(number, kill):
                yield
        except Killed:
            for path in Path().iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(frozen, ".", dirs_exist_ok=True)


@contextmanager
def during_the_first(owner, name, action):
    """Run `action` once, at the first call of a method, as if another process had acted at that moment."""
    pending = [action]
    original = getattr(owner, name)

    def call(*args, **kwargs):
        if pending:
            pending.pop()()
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call)
        yield


def disk_full_at(number):
    def fail(moment):
        if moment == "fsync":
            raise OSError(errno.ENOSPC, "No space left on device")

    return at_moment(number, fail)


def zero(path, share=0.5, count=2**16):
    content = bytearray(Path(path).read_bytes())
    start = int(share * len(content))
    content[start : start + count] = bytes(len(content[start : start + count]))
    Path(path).write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def suggested(message):
    """The arguments of the command with which a message ends, if it ends with one."""
    _, found, words = message.strip().splitlines()[-1].rpartition(": vitpe ")
    return shlex.split(words) if found else None


def at_batch(number, action, monkeypatch):
    calls, original = [], Classifier.training_step

    def step(module, *args):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(module, *args)

    monkeypatch.setattr(Classifier, "training_step", step)


def interrupt_at(monkeypatch, step, number=signal.SIGINT):
    batch = DistillationDataModule.batch

    def interrupted(course, own):
        if own == step:
            monkeypatch.setattr(DistillationDataModule, "batch", batch)
            signal.raise_signal(number)
        return batch(course, own)

    monkeypatch.setattr(DistillationDataModule, "batch", interrupted)


def interrupt_after(epochs, monkeypatch):
    original = Classifier.training_step

    def step(module, batch, batch_idx):
        if module.current_epoch == epochs and batch_idx == 2:
            raise KeyboardInterrupt
        return original(module, batch, batch_idx)

    monkeypatch.setattr(Classifier, "training_step", step)
