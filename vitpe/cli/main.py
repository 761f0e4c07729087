"""The `vitpe` command. A command imports torch only once its arguments are parsed, so that help is quick."""

import atexit
import gc
import logging
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

from vitpe.errors import UserError, did_you_mean
from vitpe.utils.console import stdout
from vitpe.utils.signals import exit_status, is_sigterm, sigterm_as_interrupt

logger = logging.getLogger(__name__)

_ERROR_STATUS = 2


class Command(NamedTuple):
    """A command's function, as `module:name` in this package, and its line in the help."""

    function: str
    summary: str


COMMANDS = {
    "train": Command("train:run_train", "Train a ViT from a config, or resume a run"),
    "finetune": Command("train:run_finetune", "Start from weights, with a new size, dataset or head"),
    "eval": Command("eval:run", "Score models across sizes and resampling methods"),
    "adapt": Command("adapt:run", "Distill a model to a new size, or to a budget, with or without labels"),
    "export": Command("export:run", "Write a model for stock timm, ONNX or transformers"),
    "predict": Command("predict:run", "Classify images, or write their embeddings"),
    "inspect": Command("inspect:run", "Show what a position embedding has learned"),
    "compare": Command("train:run_compare", "Train variants of one config over seeds, and compare them"),
    "check": Command("check:run", "Count a dataset's classes and images, and find unreadable files"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    command, *options = arguments or ["--help"]
    if command in ("-h", "--help"):
        _print_help()
        return 0
    if command == "--version":
        print(f"vitpe {version('vitpe')}")
        return 0

    # Python would spend a second collecting the libraries' objects as it exits.
    atexit.register(gc.freeze)
    try:
        if command not in COMMANDS:
            raise UserError(f"Unknown command '{command}'.{did_you_mean(command, COMMANDS)} vitpe --help lists them.")
        run = pkgutil.resolve_name(f"vitpe.cli.{COMMANDS[command].function}")
        with sigterm_as_interrupt():
            return _job_status(run(options) or 0)
    except UserError as error:
        if error.on_every_rank and stdout.quiet:
            return 0
        return _fail(str(error))
    except OSError as error:
        # A file that went away, or a disk that failed, between a check and its use.
        problem = error.strerror or str(error)
        return _fail(f"{error.filename}: {problem}" if error.filename else problem)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return _fail("The machine ran out of memory. Use a smaller size, model or data.batch_size.")
        # torch's OutOfMemoryError, which cannot be named here without importing torch.
        if "out of memory" in str(error):
            return _fail("The GPU ran out of memory. Use smaller sizes, or score with: vitpe eval SOURCE --device cpu")
        raise
    except KeyboardInterrupt:
        return _job_status(exit_status(signal.SIGINT))
    except SystemExit as exit_request:
        if is_sigterm(exit_request):
            return _job_status(exit_status(signal.SIGTERM))
        raise


def _print_help() -> None:
    print("usage: vitpe COMMAND [options]\n")
    print("Train Vision Transformers, change their resolution, and load them into stock timm.\n")
    print("commands:")
    for name, command in COMMANDS.items():
        print(f"  {name:<10}{command.summary}")
    print("\nexample:\n  vitpe train --config quickstart.yaml\n")
    print("vitpe COMMAND --help lists a command's options.")


def _fail(message: str) -> int:
    logger.error(f"error: {message}")
    return _ERROR_STATUS


def _job_status(status: int) -> int:
    """Let the first rank speak for the job. A launcher would kill it mid-sentence if another ended in failure."""
    return 0 if stdout.quiet else status
