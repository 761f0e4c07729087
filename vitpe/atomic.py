"""Writing a file so that a kill or a full disk leaves the previous one whole."""

import os
from contextlib import suppress
from pathlib import Path

from vitpe.errors import UserError


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror}. What was saved before is whole. Make room, and go on.")
