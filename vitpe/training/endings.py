"""The ways in which a run ends early, and the command that gets its user further after each."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from vitpe.config.schema import OptimConfig, RunConfig
from vitpe.errors import RetryableError, Stopped, UserError
from vitpe.training import metrics_file
from vitpe.training.losses import Diverged
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import BEST, CONFIG, DIVERGED, LAST, START, UNSAVED, command, start_again

logger = logging.getLogger(__name__)


@contextmanager
def explaining_the_end(folder: Path, config: RunConfig, resuming: bool) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, Stopped) as stop:
        logger.info(f"Stopped. {how_to_resume(config)}")
        raise stop if isinstance(stop, Stopped) else KeyboardInterrupt from None
    except torch.OutOfMemoryError as error:
        _forget_if_unstarted(folder, resuming)
        raise _out_of_memory(config) from error
    except UserError as error:
        _forget_if_unstarted(folder, resuming)
        if config.out is not None and distributed.rank() == 0 and (folder / CONFIG).is_file():
            if isinstance(error, RetryableError):
                error.then = f"Then go on with: {command('train', '--resume', folder)}"
            elif isinstance(error, Diverged):
                error.args = (f"{error} To try again: {_after_diverging(folder, config)}",)
        raise


def how_to_resume(config: RunConfig) -> str:
    if config.out is None:
        return "A run can be resumed only if its settings name a folder, as out."
    return f"To go on: {command('train', '--resume', config.out)}"


def _forget_if_unstarted(folder: Path, resuming: bool) -> None:
    """A run that fails before its first step has nothing to keep, so the corrected command can use its folder."""
    with suppress(OSError, UserError):
        begun = resuming or (folder / LAST).exists() or metrics_file.MetricsFile(folder).curves()
        for name in () if begun or distributed.rank() else (CONFIG, metrics_file.FILE, BEST, START, UNSAVED):
            (folder / name).unlink(missing_ok=True)


def _after_diverging(folder: Path, config: RunConfig) -> str:
    """The folder keeps the cure, since resuming would only diverge again."""
    flags = ["--optim.lr", f"{min(config.optim.lr / 10, OptimConfig.lr):.3g}"]
    with suppress(UserError):
        write_atomically(folder / DIVERGED, " ".join(flags))
    return start_again(folder, *flags)


def _out_of_memory(config: RunConfig) -> UserError:
    batch, accumulation = config.data.batch_size, config.trainer.accumulate_grad_batches
    halved = f"--data.batch_size {math.ceil(batch / 2)} --trainer.accumulate_grad_batches {2 * accumulation}"
    cures = [halved] * (batch > 1)
    cures += ["--trainer.gradient_checkpointing true"] * (not config.trainer.gradient_checkpointing)
    return UserError(
        f"The device ran out of memory with batches of {batch}. Start again with "
        f"{', or '.join(cures) or 'a smaller size or model'}."
    )
