"""Keeping the user's paths out of what they share: results, reports, predictions, checkpoints and exports.

Results keep only the end of a path. In a checkpoint or an export a path becomes a token, which a run's config.yaml or
the user's cache turns back, so that on their machine the model still finds its data.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

DEFAULT_ROOT = "~/.cache/vitpe"
_PATH_KEYS = ("source", "out", "dataset", "root", "cache", "label_file", "classes", "base")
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


def shareable_name(name: str) -> str:
    """Return a name as the user typed it, unless it is a path that leads out of the current folder."""
    return public_name(name) if _leads_outside(name) else name


def _leads_outside(name: str) -> bool:
    name = name.removeprefix("local-dir:")
    return Path(name).is_absolute() or name.startswith(("~", ".."))


def common_folder(places: Sequence[str]) -> list[str]:
    """Return the deepest folder that holds all the absolute paths among these, as a list that may be empty."""
    paths = [Path(place) for place in places if Path(place).is_absolute()]
    folders = [path if path.is_dir() else path.parent for path in paths if path.exists() or path.parent.is_dir()]
    return [os.path.commonpath(folders)] if folders else []


class PrivatePaths:
    """Cuts a job's absolute paths out of a text, so that /home/ann/photos/cat/1.jpg becomes photos/cat/1.jpg."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._shorter: dict[str, str] = {}
        for text in filter(_leads_outside, paths):
            path = Path(text.removeprefix("local-dir:"))
            path = path.parent if path.suffix == ".ckpt" else path
            if len(path.parts) > 2:
                self._shorter[f"{path.parent}{os.sep}"] = ""
            elif path.name:
                self._shorter[str(path)] = path.name
        longest_first = sorted(self._shorter, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![\w.{re.escape(os.sep)}-])(?:{'|'.join(map(re.escape, longest_first))})")

    def hide(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._shorter[found[0]], text) if self._shorter else text


def is_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))


def with_tokens(settings: Any) -> Any:
    """Return nested settings with a token in place of each path."""
    if not isinstance(settings, dict):
        return settings
    return {key: _token(value) if _is_path(key, value) else with_tokens(value) for key, value in settings.items()}


def with_paths(settings: Any, config: Any = None) -> Any:
    """Return nested settings with each token turned back where it can be. `config` is a run's, in the same shape."""
    if not isinstance(settings, dict):
        return settings
    config = config if isinstance(config, dict) else {}
    return {
        key: _path(key, value, config.get(key)) if _is_path(key, value) else with_paths(value, config.get(key))
        for key, value in settings.items()
    }


def _is_path(key: str, value: Any) -> bool:
    return key in _PATH_KEYS and isinstance(value, str)


def _token(text: str) -> str:
    if is_token(text) or text == DEFAULT_ROOT or public_name(text) == text:
        return text
    # Without the salt, anyone could test a guess at the path against the token.
    content = _salt() + b"\0" + os.fsencode(text)
    return f"private:{remember(content)}:{public_name(text)}"


def _path(key: str, text: str, in_config: Any) -> str:
    token = _TOKEN.fullmatch(text)
    if token is None:
        return text
    if isinstance(in_config, str) and Path(in_config).name == Path(token[2]).name:
        return in_config
    if content := recall(token[1]):
        return os.fsdecode(content.rpartition(b"\0")[2])
    return DEFAULT_ROOT if key == "root" else text


def _salt() -> bytes:
    path = _records() / "salt"
    with suppress(OSError):
        if salt := path.read_bytes():
            return salt
    salt = secrets.token_hex(16).encode()
    _write(path, salt)
    return salt


def remember(content: bytes) -> str:
    """Keep something in the user's cache, under the digest that this gives."""
    digest = _digest(content)
    if recall(digest) is None:
        _write(_records() / digest, content)
    return digest


def recall(digest: str) -> bytes | None:
    with suppress(OSError):
        if digest.isalnum() and _digest(content := (_records() / digest).read_bytes()) == digest:
            return content
    return None


def _write(path: Path, content: bytes) -> None:
    # If it cannot be kept, the model does without, as it does on any other machine.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vitpe"


def _records() -> Path:
    return user_cache() / "paths"
