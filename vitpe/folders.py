"""Output folders, which are never overwritten."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vitpe import ranks
from vitpe.atomic import cannot_write
from vitpe.errors import UserError
from vitpe.run_folder import way_on

# A killed run's workers hold its lock until they notice, which they check every five seconds.
_ORPHAN_SECONDS = 6


def free_folder(out: str | os.PathLike[str], files: Iterable[str]) -> Path:
    """`out`, if it holds none of `files`."""
    folder = Path(out).expanduser()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, so {folder} cannot be a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is not writable. Choose another --out.")
    if taken := [name for name in files if (folder / name).exists()]:
        then = way_on(folder)
        raise UserError(
            f"{folder} already holds {'a run' if then else taken[0]}. Choose another --out. {then}".rstrip()
        )
    return folder


@contextmanager
def holding(folder: Path, files: Iterable[str]) -> Iterator[None]:
    """Keep other jobs out of a folder, which must hold none of `files`. The system frees it if this job is killed."""
    lock = FileLock(folder / ".lock")

    def take() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(_ORPHAN_SECONDS if not files else 0)
        except Timeout:
            raise UserError(f"Another job is running in {folder}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise cannot_write(folder, error) from error
        free_folder(folder, files)

    try:
        ranks.on_first(take)
        yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()


def short_name(source: str) -> str:
    """A word for a source or a data set, to name a folder after."""
    path = Path(source).absolute()
    return re.sub(r"[^\w.-]", "_", path.parent.name if path.suffix == ".ckpt" else path.name)
