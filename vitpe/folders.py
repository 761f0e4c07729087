"""Claiming a command's output: lock first, check under the lock, and refuse what is not the command's own."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vitpe import ranks
from vitpe.atomic import cannot_write
from vitpe.errors import UserError
from vitpe.run_folder import way_on

# A killed run's workers hold its lock until they notice, which they check every five seconds.
_ORPHAN_SECONDS = 6


@contextmanager
def claim_folder(out: str | os.PathLike[str], files: Iterable[str] = ()) -> Iterator[Path]:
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

        ranks.on_first(claim)
        yield folder


@contextmanager
def claim_file(path: Path) -> Iterator[Path]:
    """Keep other jobs from writing a file that must not be there yet, and yield its path."""
    with _locked(path, path.with_name(f".{path.name}.lock"), wait=False):
        if os.path.lexists(path):
            raise UserError(f"{path} is there already. Choose another name.")
        yield path


def require_absent(folder: Path, files: Iterable[str]) -> None:
    taken = [name for name in files if os.path.lexists(folder / name)]
    if not taken:
        return
    hint = way_on(folder)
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
