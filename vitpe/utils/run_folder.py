"""What state a run's folder is in, and so which command will get its user further."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vitpe.errors import UserError
from vitpe.utils import distributed
from vitpe.utils.atomic import cannot_write, unused_folder

CONFIG, LAST, BEST = "config.yaml", "last.ckpt", "best.ckpt"
# A fine-tune's first weights. It is written only if best.ckpt is chosen on part of the validation images.
START = "start.ckpt"
# It is there until the first last.ckpt is, and so tells a run that never saved from one whose checkpoint is lost.
UNSAVED = ".unsaved"
# It holds the flags with which to try again.
DIVERGED = ".diverged"
# An export folder holds this while its `adapt` is unfinished.
ADAPT_STATE = "adaptation/plan.json"
# In points. A few patients or images can prove no fall, and one of this size is not worth the risk.
_LARGE_FALL = 5


def default_checkpoint(folder: Path) -> Path:
    """Return the file that a run's folder stands for: last.ckpt, unless fine-tuning made the model worse."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        change = json.loads((folder / "results.json").read_bytes())["change"]
        if is_harmful(change["points"], change["high"]):
            return fallback_checkpoint(folder)
    return folder / LAST


def is_harmful(points: float, high: float) -> bool:
    """Return whether a fine-tune's change, whose interval ends at `high`, is a clear fall or a large one."""
    return high < 0 or points <= -_LARGE_FALL


def fallback_checkpoint(folder: Path) -> Path:
    """Return the weights to use after a fine-tune did harm: the best that are surely no worse than its start."""
    return next((folder / name for name in (START, BEST) if (folder / name).is_file()), folder / LAST)


def has_lost_its_checkpoint(folder: Path) -> bool:
    """If so, starting again there would overwrite what the run achieved."""
    if (folder / LAST).exists() or (folder / UNSAVED).exists():
        return False
    metrics = folder / "metrics.csv"
    return any((folder / name).exists() for name in (BEST, "results.json")) or (
        metrics.is_file() and _validated(metrics)
    )


def _validated(metrics: Path) -> bool:
    # A validation's row has no rate.
    return any(row.split(",")[2:3] == [""] for row in metrics.read_text(errors="replace").splitlines())


def command(*words: object) -> str:
    return shlex.join(["vitpe", *map(str, words)])


def start_again(folder: Path, *flags: str) -> str:
    return command("train", "--config", folder / CONFIG, *flags, "--out", unused_folder(str(folder)))


def without_last(folder: Path) -> str:
    """For a run whose last.ckpt is gone or of no use."""
    if (folder / BEST).is_file():
        return f"To start from its best weights: {command('finetune', folder / BEST)}"
    return f"To train it again: {start_again(folder)}" if (folder / CONFIG).is_file() else ""


def resume_hint(folder: Path) -> str:
    """A sentence that ends in a command, or nothing if the folder holds no run."""
    if not (folder / CONFIG).is_file():
        has_last = (folder / LAST).is_file()
        return f"To start from its weights: {command('finetune', folder)}" if has_last else without_last(folder)
    if (folder / DIVERGED).is_file():
        flags = (folder / DIVERGED).read_text(errors="replace").split()
        return f"It diverged. To try again: {start_again(folder, *flags)}"
    if has_lost_its_checkpoint(folder):
        return without_last(folder)
    return f"To go on: {command('train', '--resume', folder)}"


# A killed run's workers hold its lock until they notice, which they check every five seconds.
_ORPHAN_SECONDS = 6


@contextmanager
def lock_dir(out: str | os.PathLike[str], files: Iterable[str] = ()) -> Iterator[Path]:
    """Keep other jobs out of a folder, and yield its path. Every rank of a job calls this.

    Args:
        out: The folder. If it is made here and stays empty, it is removed again.
        files: The names that the job will write, none of which may be there. A job that resumes gives none, and
            checks for itself that the folder is its own.
    """
    folder = Path(out).expanduser()
    files = tuple(files)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(_locked(folder, folder / ".lock", wait=not files))
            require_absent(folder, files)

        distributed.run_on_rank_zero(claim)
        yield folder


@contextmanager
def lock_file_for_writing(path: Path) -> Iterator[Path]:
    """Keep other jobs from writing a file that must not be there yet, and yield its path."""
    with _locked(path, path.with_name(f".{path.name}.lock"), wait=False):
        if os.path.lexists(path):
            raise UserError(f"{path} is there already. Choose another name.")
        yield path


def require_absent(folder: Path, files: Iterable[str]) -> None:
    taken = [name for name in files if os.path.lexists(folder / name)]
    if not taken:
        return
    hint = resume_hint(folder)
    raise UserError(f"{folder} already holds {'a run' if hint else taken[0]}. Choose another --out. {hint}".rstrip())


@contextmanager
def _locked(output: Path, lock_file: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that the system frees if this job is killed."""
    folder = lock_file.parent
    missing = [place for place in (folder, *folder.parents) if not place.exists()]
    nearest = missing[-1].parent if missing else folder
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, so {folder} cannot be a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not writable. Choose another --out.")
    lock = FileLock(lock_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(_ORPHAN_SECONDS if wait else 0)
    except Timeout:
        raise UserError(f"Another job is writing to {output}. Stop it, or choose another --out.") from None
    except OSError as error:
        raise cannot_write(folder, error) from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for place in missing:
                place.rmdir()


def short_name(source: str) -> str:
    """A word for a source or a data set, to name a folder after."""
    path = Path(source).absolute()
    return re.sub(r"[^\w.-]", "_", path.parent.name if path.suffix == ".ckpt" else path.name)
