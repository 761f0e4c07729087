"""Output folders: locking them, the files of a run, and resuming from them."""

import csv
import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock, Timeout

from vitpe.errors import RetryableError, UserError
from vitpe.utils import distributed
from vitpe.utils.atomic import write_error

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"
METRICS = "metrics.csv"
RESULTS = "results.json"
LAST = "last.ckpt"
BEST = "best.ckpt"
# A fine-tune's first weights. It is written only if best.ckpt is chosen on part of the validation images.
START = "start.ckpt"
# Present until the first last.ckpt is, to tell a run that never saved from one whose checkpoint is lost.
UNSAVED = ".unsaved"
# Marks a run whose loss became NaN, and that would only diverge again if it were resumed.
DIVERGED = ".diverged"
# An export folder holds this while its `adapt` is unfinished.
ADAPT_STATE = "adaptation/plan.json"

# A few patients or images can prove no drop in accuracy, and one of this many points is not worth the risk.
_LARGE_DROP = 5
# A killed run's workers hold its lock until they notice, which they check every five seconds.
_ORPHAN_SECONDS = 6


@dataclass(frozen=True)
class RunFolder:
    """The locked folder of a job that can be resumed: a training run, or `adapt`.

    Attributes:
        path: Where the checkpoints and metrics go.
        command: The command that resumes the job.
        is_kept: False for a temporary folder, which is deleted when the job ends.
    """

    path: Path
    command: Literal["train", "adapt"]
    is_kept: bool

    @classmethod
    @contextmanager
    def lock(
        cls, out: str | os.PathLike[str] | None, command: Literal["train", "adapt"], new_files: Iterable[str] = ()
    ) -> Iterator[Self]:
        """Lock `out` as `lock_dir` does, or a temporary folder if it is None. Every rank calls this."""
        with ExitStack() as stack:
            path = out or distributed.run_on_rank_zero(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
            yield cls(stack.enter_context(lock_dir(path, new_files)), command, is_kept=bool(out))

    def resume_hint(self) -> str:
        """Return a sentence that says how to resume the job, or nothing if it has stored nothing to resume from."""
        if not self.is_kept:
            return "A job can be resumed only if it is given a folder, as out."
        return resume_hint(self.path, self.command)

    @contextmanager
    def resume_hint_on_failure(self) -> Iterator[None]:
        """Say how to resume the job if it is interrupted, or fails for a cause that the user can mend."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            logger.info(f"Stopped. {self.resume_hint()}".rstrip())
            raise
        except RetryableError as error:
            if self.is_kept and self.resume_hint():
                error.hint = self.resume_hint()
            raise

    def require_unchanged(self, stored: str | None, current: str) -> None:
        """Refuse to resume on other data, weights or devices.

        Args:
            stored: The job's description of those when it began. None or empty if it stored none.
            current: The same description, made today.
        """
        # Nodes may have copies of their own, so every rank's description is checked, and all raise together.
        for description in distributed.all_gather(current):
            if stored and stored != description:
                error = self.changed_error(f"The job began with {stored}, and now has {description}")
                error.on_every_rank = True
                raise error

    def changed_error(self, change: str) -> UserError:
        """Return the error for resuming a job whose inputs have changed."""
        return UserError(f"{change}, so {self.path} cannot be resumed unchanged. Restore that, or start a new job.")


@contextmanager
def lock_dir(out: str | os.PathLike[str], new_files: Iterable[str] = ()) -> Iterator[Path]:
    """Keep other jobs out of a folder, and yield its path. Every rank of a job calls this.

    Args:
        out: The folder. If it is made here and stays empty, it is removed again.
        new_files: The names that the job will write, none of which may exist. A job that resumes gives none, and
            checks for itself that the folder is its own.
    """
    folder = Path(out).expanduser()
    new_files = tuple(new_files)
    with ExitStack() as stack:

        def acquire() -> None:
            stack.enter_context(_hold_lock(folder, folder / ".lock", wait=not new_files))
            require_absent(folder, new_files)

        distributed.run_on_rank_zero(acquire)
        yield folder


@contextmanager
def lock_file_for_writing(path: Path) -> Iterator[Path]:
    """Keep other jobs from writing a file that must not exist yet, and yield its path."""
    with _hold_lock(path, path.with_name(f".{path.name}.lock"), wait=False):
        if os.path.lexists(path):
            raise UserError(f"{path} is there already. Choose another name.")
        yield path


def require_absent(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that holds any of the files that a job is about to write."""
    existing = [name for name in names if os.path.lexists(folder / name)]
    if not existing:
        return
    holds_run = any((folder / name).is_file() for name in (CONFIG, LAST, BEST))
    content = "a run" if holds_run else existing[0]
    raise UserError(f"{folder} already holds {content}. Choose another --out. {resume_hint(folder)}".rstrip())


@contextmanager
def _hold_lock(output: Path, lock_file: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that the system frees if this job is killed."""
    folder = lock_file.parent
    missing_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    existing_parent = missing_folders[-1].parent if missing_folders else folder
    if not existing_parent.is_dir():
        raise UserError(f"{existing_parent} is a file, so {folder} cannot be a folder. Choose another --out.")
    if not os.access(existing_parent, os.W_OK):
        raise UserError(f"{existing_parent} is not writable. Choose another --out.")

    lock = FileLock(lock_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_ORPHAN_SECONDS if wait else 0)
    except Timeout:
        raise UserError(f"Another job is writing to {output}. Stop it, or choose another --out.") from None
    except OSError as error:
        raise write_error(folder, error) from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for path in missing_folders:
                path.rmdir()


def resume_hint(folder: Path, command: Literal["train", "adapt"] = "train") -> str:
    """Return a sentence with the command that resumes the job in `folder`, or nothing if resuming would fail."""
    if command == "adapt":
        can_resume = (folder / ADAPT_STATE).is_file()
    else:
        can_resume = (
            (folder / CONFIG).is_file() and not (folder / DIVERGED).exists() and not has_lost_checkpoint(folder)
        )
    if not can_resume:
        return ""
    return f"To resume: {format_command(command, '--resume', folder)}"


def has_lost_checkpoint(folder: Path) -> bool:
    """Return whether a run's last.ckpt was deleted. Starting again there would overwrite what the run achieved."""
    if (folder / LAST).exists() or (folder / UNSAVED).exists():
        return False
    return (folder / BEST).exists() or (folder / RESULTS).exists() or _has_validation_row(folder / METRICS)


def _has_validation_row(metrics: Path) -> bool:
    if not metrics.is_file():
        return False
    with suppress(csv.Error):
        # A validation's row has no learning rate.
        return any(row.get("lr") == "" for row in csv.DictReader(metrics.read_text(errors="replace").splitlines()))
    return False


def default_checkpoint(folder: Path) -> Path:
    """Return the file that a run's folder stands for: last.ckpt, unless fine-tuning made the model worse."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        change = json.loads((folder / RESULTS).read_bytes())["change"]
        if is_regression(change["points"], change["high"]):
            return fallback_checkpoint(folder)
    return folder / LAST


def is_regression(points: float, interval_high: float) -> bool:
    """Return whether a fine-tune's change in accuracy is a significant drop, or a large one."""
    return interval_high < 0 or points <= -_LARGE_DROP


def fallback_checkpoint(folder: Path) -> Path:
    """Return the checkpoint to use after a regression: the best that is surely no worse than the starting weights."""
    for name in (START, BEST):
        if (folder / name).is_file():
            return folder / name
    return folder / LAST


def short_name(source: str) -> str:
    """Return a word for a source or a dataset, to name a folder after."""
    path = Path(source).absolute()
    name = path.parent.name if path.suffix == ".ckpt" else path.name
    return re.sub(r"[^\w.-]", "_", name)


def format_command(*arguments: object) -> str:
    """Format a vitpe command so that it can be pasted into a shell."""
    return shlex.join(["vitpe", *map(str, arguments)])
