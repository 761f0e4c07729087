"""Writing a file so that a kill or a full disk leaves the previous one whole."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, TextIO

from vitpe.errors import Curable


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    with writing_atomically(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def writing_text(path: Path) -> Iterator[TextIO]:
    with writing_atomically(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        try:
            yield text
        finally:
            text.detach()


def cannot_write(path: Path, error: OSError) -> Curable:
    cure = "Make room." if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that."
    return Curable(f"Cannot write {path}: {error.strerror}. Nothing that was saved before is harmed. {cure}")


@contextmanager
def staging(folder: Path, last: str) -> Iterator[Path]:
    """A place for files that go into `folder` together, `last` last, and only if nothing fails."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
            yield Path(stage)
            for path in sorted(Path(stage).iterdir(), key=lambda path: path.name == last):
                path.replace(folder / path.name)
    except OSError as error:
        raise cannot_write(folder, error) from error
    except Curable as error:
        # The stage's own name would mean nothing to the user.
        raise (cannot_write(folder, cause) if isinstance(cause := error.__cause__, OSError) else error) from cause
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
