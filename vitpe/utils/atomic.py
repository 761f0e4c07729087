"""Writing files so that a kill or a full disk leaves the previous ones whole, and nobody else's are replaced."""

import errno
import io
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TextIO

from vitpe.errors import RetryableError, UserError


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    with atomic_open(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextmanager
def atomic_open(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that gets its name once it is whole. Unless `replace`, a file that has appeared there is kept."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        elif not _rename_if_free(partial, path):
            others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
            raise _appeared(path, next(other for other in others if _rename_if_free(partial, other)))
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_open_text(path: Path, replace: bool = True) -> Iterator[TextIO]:
    with atomic_open(path, replace) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        try:
            yield text
        finally:
            text.detach()


def cannot_write(path: Path, error: OSError) -> RetryableError:
    cure = "Make room." if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that."
    return RetryableError(f"Cannot write {path}: {error.strerror}. Nothing that was saved before is harmed. {cure}")


@contextmanager
def atomic_dir(folder: Path, last: str, replace: bool = False) -> Iterator[Path]:
    """Yield a place for files that go into `folder` together, `last` last, and only if nothing fails.

    Unless `replace`, a file that has appeared in the folder is kept, and the new files go to another folder.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
            yield Path(stage)
            paths = sorted(Path(stage).iterdir(), key=lambda path: path.name == last)
            taken = [folder / path.name for path in paths if os.path.lexists(folder / path.name) and not replace]
            target = folder
            if taken:
                target = unused_folder(str(folder / "new"))
                target.mkdir()
            for path in paths:
                path.replace(target / path.name)
            if taken:
                raise _appeared(taken[0], target)
    except OSError as error:
        raise cannot_write(folder, error) from error
    except RetryableError as error:
        # The stage's own name would mean nothing to the user.
        raise (cannot_write(folder, cause) if isinstance(cause := error.__cause__, OSError) else error) from cause


def _rename_if_free(source: Path, target: Path) -> bool:
    """Return False, and change nothing, if the name is taken."""
    if os.path.lexists(target):
        return False
    source.replace(target)
    return True


def _appeared(path: Path, instead: Path) -> UserError:
    return UserError(f"{path} appeared while the job ran, and is left as it is. The job wrote {instead} instead.")


def unused_folder(name: str) -> Path:
    """The first of `name`, `name-2` and so on that does not exist."""
    numbered = (Path(f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(folder for folder in numbered if not folder.exists())
