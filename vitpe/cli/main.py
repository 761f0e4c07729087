"""The `vitpe` command. A command imports torch only once its arguments are parsed, so that help is quick."""

import atexit
import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version

from vitpe.errors import Stopped, UserError, did_you_mean
from vitpe.utils.console import stdout

logger = logging.getLogger(__name__)

COMMANDS = {
    "train": "Train a ViT from a config, or resume a run",
    "finetune": "Start from weights, with a new size, data set or head",
    "eval": "Score models across sizes and resampling methods",
    "adapt": "Move a model to a new size, or to a budget, with unlabelled images",
    "export": "Write a model for stock timm, ONNX or transformers",
    "predict": "Classify images, or write their embeddings",
    "inspect": "Show what a position table has learned",
    "compare": "Train variants of one config over seeds, and compare them",
    "check": "Count a data set's classes and images, and find unreadable files",
}
HELP = "\n".join(
    [
        "usage: vitpe COMMAND [options]\n",
        "Train Vision Transformers, move them to another resolution, and load them into stock timm.\n",
        "commands:",
        *(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        "\nexample:\n  vitpe train --config quickstart.yaml\n",
        "vitpe COMMAND --help lists a command's options.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(HELP)
        return 0
    if command == "--version":
        print(f"vitpe {version('vitpe')}")
        return 0
    # Python would spend a second collecting the libraries' objects as it exits.
    atexit.register(gc.freeze)
    try:
        if command not in COMMANDS:
            raise UserError(f"Unknown command '{command}'.{did_you_mean(command, COMMANDS)} vitpe --help lists them.")
        module = import_module(f"vitpe.cli.{command}")
        with _stopping_alike_on_sigterm():
            return _agreed(module.run(rest) or 0)
    except UserError as error:
        logger.log(logging.INFO if error.on_every_rank else logging.ERROR, f"error: {error}")
        return _agreed(2) if error.on_every_rank else 2
    except OSError as error:
        # A file that went away, or a disk that failed, between a check and its use.
        logger.warning(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
        return 2
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            logger.warning("error: The machine ran out of memory. Use a smaller size, model or data.batch_size.")
            return 2
        # torch's OutOfMemoryError, which cannot be named here without importing torch.
        if "out of memory" not in str(error):
            raise
        logger.warning(
            "error: The GPU ran out of memory. Use smaller sizes, or score with: vitpe eval SOURCE --device cpu"
        )
        return 2
    except Stopped as stop:
        return _agreed(stop.status)
    except KeyboardInterrupt:
        return _agreed(130)


@contextmanager
def _stopping_alike_on_sigterm() -> Iterator[None]:
    """A scheduler's signal ends a command as Ctrl-C does, with its own status."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        # torchrun repeats a scheduler's signal, which must not cut the writing short.
        if len(received) == 1:
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        if received:
            raise Stopped(signal.SIGTERM) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)


def _agreed(status: int) -> int:
    """The first process speaks for the job. A launcher would kill it mid-sentence if another ended in failure."""
    return 0 if stdout.quiet else status
