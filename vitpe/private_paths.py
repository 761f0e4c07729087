"""An export is for sharing, so it names no folder of the machine that made it.

A path in it becomes a token, and the user's cache remembers what the token stands for. So on that machine, the export
still finds its data. The record of its images is kept likewise, since it would show who was in the data.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitpe.atomic import write_atomically
from vitpe.errors import UserError

DEFAULT_ROOT = "~/.cache/vitpe"
_PATH_KEYS = ("source", "out", "dataset", "root", "cache", "label_file", "classes")
_TOKEN = re.compile(r"private:([0-9a-f]{16}):(.*)", re.DOTALL)


def public_name(name: str) -> str:
    """The last part of a path, with its run's folder if it is a checkpoint. An id on the Hub stays whole."""
    if token := _TOKEN.fullmatch(name):
        return token[2]
    path = Path(os.path.expanduser(name.removeprefix("local-dir:")))  # noqa: PTH111 - it raises for no unknown user
    if not (path.is_absolute() or name.startswith((".", "~")) or os.path.exists(path)):  # noqa: PTH110 - nor this
        return name
    path = Path(os.path.abspath(path))  # noqa: PTH100 - links are not to be followed
    return f"{path.parent.name}/{path.name}" if path.suffix == ".ckpt" else path.name


def is_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))


def with_tokens(settings: Any) -> Any:
    return _changing_paths(settings, _token)


def with_paths(settings: Any) -> Any:
    return _changing_paths(settings, _path)


def _changing_paths(settings: Any, change: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: change(key, value) if key in _PATH_KEYS and isinstance(value, str) else _changing_paths(value, change)
        for key, value in settings.items()
    }


def _token(key: str, text: str) -> str:
    if is_token(text) or text == DEFAULT_ROOT or public_name(text) == text:
        return text
    return f"private:{remember(os.fsencode(text))}:{public_name(text)}"


def _path(key: str, text: str) -> str:
    if not (token := _TOKEN.fullmatch(text)):
        return text
    if path := recall(token[1]):
        return os.fsdecode(path)
    return DEFAULT_ROOT if key == "root" else text


def remember(content: bytes) -> str:
    """Keep something in the user's cache, under the digest that this gives."""
    # If it cannot be kept, the export does without, as it does on any other machine.
    with suppress(UserError):
        write_atomically(_records() / _digest(content), content)
    return _digest(content)


def recall(digest: str) -> bytes | None:
    with suppress(OSError):
        if digest.isalnum() and _digest(content := (_records() / digest).read_bytes()) == digest:
            return content
    return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vitpe"


def _records() -> Path:
    return user_cache() / "paths"
