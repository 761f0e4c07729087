"""Atomic writes: a kill or a full disk leaves the previous files whole, and another program's are never replaced."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TextIO

from vitpe.errors import RetryableError, UserError

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    """Write a whole file atomically, replacing any that is there. Text is encoded as UTF-8."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    with atomic_open(path) as file:
        file.write(content)


@contextmanager
def atomic_open(path: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary binary file, and rename it to `path` if the block ends without an error.

    Args:
        path: The file to write. Its folder is created if need be.
        replace: Whether to replace a file that is at `path` by then. If False, that file is kept, the new one gets a
            numbered name, and a UserError says so.
    """
    temp_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temp_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        target = path if replace else _unused_file(path)
        temp_path.replace(target)
        if target != path:
            raise _name_taken_error(path, written_to=target)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


@contextmanager
def atomic_open_text(path: Path, replace: bool = True) -> Iterator[TextIO]:
    """Open a UTF-8 text file as `atomic_open` does. Newlines are not translated, which suits the `csv` module."""
    with atomic_open(path, replace) as file:
        text_file = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="", write_through=True)
        try:
            yield text_file
        finally:
            # Otherwise the wrapper would close the file, which `atomic_open` has yet to sync.
            text_file.detach()


@contextmanager
def atomic_dir(folder: Path, last: str, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` if the block ends without an error.

    Args:
        folder: The destination, which is created if need be.
        last: The name of the file to move last, so that its presence shows that the others are there.
        replace: Whether to replace files of the same names in `folder`. If False and there is one, it is kept, all
            the new files go to a subfolder, and a UserError says so.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as temp_dir:
            yield Path(temp_dir)
            new_files = sorted(Path(temp_dir).iterdir(), key=lambda path: path.name == last)
            _move_into(folder, new_files, replace)
    except OSError as error:
        raise write_error(folder, error) from error
    except RetryableError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        # The error names a file in the temporary folder, which would mean nothing to the user.
        raise write_error(folder, error.__cause__) from error.__cause__


def write_error(path: Path, error: OSError) -> RetryableError:
    """Return the error to raise when `path` could not be written."""
    advice = "Make room." if error.errno in _NO_SPACE_ERRNOS else "Fix that."
    return RetryableError(f"Cannot write {path}: {error.strerror}. Nothing that was saved before is harmed. {advice}")


def unused_folder(name: str) -> Path:
    """Return the first of `name`, `name-2`, `name-3` and so on that does not exist."""
    folder = Path(name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder


def _unused_file(path: Path) -> Path:
    """Return the first of `a.csv`, `a-2.csv` and so on that is not taken, even by a broken link."""
    candidate = path
    number = 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def _move_into(folder: Path, files: list[Path], replace: bool) -> None:
    """Move files into a folder in order, or into a new subfolder if a name is taken and `replace` is False."""
    conflicts = []
    if not replace:
        conflicts = [folder / file.name for file in files if os.path.lexists(folder / file.name)]
    target = folder
    if conflicts:
        target = unused_folder(str(folder / "new"))
        target.mkdir()
    for file in files:
        file.replace(target / file.name)
    if conflicts:
        raise _name_taken_error(conflicts[0], written_to=target)


def _name_taken_error(path: Path, written_to: Path) -> UserError:
    return UserError(f"{path} appeared while the job ran, and is left as it is. The job wrote {written_to} instead.")
