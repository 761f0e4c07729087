"""Fault injection: kills, full disks, interrupts and damaged files, with helpers to check what they leave."""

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

# A "moment" is a call of one of these: the syncing of a file, its renaming, or a training step.
_MOMENTS = ((os, "fsync"), (os, "replace"), (Classifier, "training_step"))


class Killed(BaseException):
    """Stands for SIGKILL. It is no `Exception`, so that the code under test does not catch it."""


@contextmanager
def at_moment(number, action):
    """Call `action` before the moment of this number, counting from 1, and before every later one.

    It is given the moment's kind: "fsync", "replace" or "training_step".
    """
    num_moments = 0

    def counted(function, kind):
        def wrapper(*args, **kwargs):
            nonlocal num_moments
            num_moments += 1
            if num_moments >= number:
                action(kind)
            return function(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in _MOMENTS:
            patch.setattr(owner, name, counted(getattr(owner, name), name))
        yield


@contextmanager
def killed_at(number):
    """End the block at a moment, and leave the working directory as it was then.

    An exception lets a job tidy up and a kill does not, so the directory is restored from a snapshot.
    """
    with tempfile.TemporaryDirectory() as scratch:
        snapshot = Path(scratch, "snapshot")

        def kill(kind):
            if not snapshot.exists():
                shutil.copytree(".", snapshot)
            raise Killed

        try:
            with at_moment(number, kill):
                yield
        except Killed:
            for path in Path().iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            shutil.copytree(snapshot, ".", dirs_exist_ok=True)


def disk_full_at(number):
    """Return a context in which the syncing of any file fails for lack of space, from a moment on."""

    def fail(kind):
        if kind == "fsync":
            raise OSError(errno.ENOSPC, "No space left on device")

    return at_moment(number, fail)


@contextmanager
def during_the_first(owner, name, action):
    """Call `action` once, before the first call of a method, as if another process had acted just then."""
    method = getattr(owner, name)
    has_acted = False

    def wrapper(*args, **kwargs):
        nonlocal has_acted
        if not has_acted:
            has_acted = True
            action()
        return method(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapper)
        yield


def at_batch(number, action, monkeypatch):
    """Call `action` before a `Classifier` trains on the batch of this number, counting from 1 across epochs."""
    training_step = Classifier.training_step
    num_batches = 0

    def wrapper(module, *args):
        nonlocal num_batches
        num_batches += 1
        if num_batches == number:
            action()
        return training_step(module, *args)

    monkeypatch.setattr(Classifier, "training_step", wrapper)


def interrupt_after(epochs, monkeypatch):
    """Raise KeyboardInterrupt in a `Classifier`, two batches after it has finished this many epochs."""
    training_step = Classifier.training_step

    def wrapper(module, batch, batch_idx):
        if module.current_epoch == epochs and batch_idx == 2:
            raise KeyboardInterrupt
        return training_step(module, batch, batch_idx)

    monkeypatch.setattr(Classifier, "training_step", wrapper)


def interrupt_at(monkeypatch, step, number=signal.SIGINT):
    """Send this process the signal `number`, once, when `adapt` makes the batch of a step."""
    make_batch = DistillationDataModule.batch

    def wrapper(data, current_step):
        if current_step == step:
            monkeypatch.setattr(DistillationDataModule, "batch", make_batch)
            signal.raise_signal(number)
        return make_batch(data, current_step)

    monkeypatch.setattr(DistillationDataModule, "batch", wrapper)


def zero(path, share=0.5, count=2**16):
    """Overwrite up to `count` bytes of a file with zeros, starting `share` of the way in. Its length is kept."""
    content = bytearray(Path(path).read_bytes())
    start = int(share * len(content))
    stop = min(start + count, len(content))
    content[start:stop] = bytes(stop - start)
    Path(path).write_bytes(content)


def contents(folder):
    """Return the bytes of every file under a folder, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def suggested(message):
    """Return the arguments of the vitpe command with which a message ends, or None if it ends with none."""
    last_line = message.strip().splitlines()[-1]
    _, separator, arguments = last_line.rpartition(": vitpe ")
    if not separator:
        return None
    return shlex.split(arguments)
