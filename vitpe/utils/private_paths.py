"""Keeping the user's paths out of the files that they share: results, reports, predictions, checkpoints and exports.

Results keep only the end of a path: see `public_name` and `PathRedactor`.

In a checkpoint or an export, a path becomes a token, `private:DIGEST:NAME`. A run's config.yaml or the user's cache
turns it back, so that on their machine the model still finds its data: see `paths_to_tokens` and `tokens_to_paths`.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

# The default of `data.root`. It is the same for every user, so it needs no token.
DEFAULT_ROOT = "~/.cache/vitpe"
# The settings whose values may be paths.
_PATH_KEYS = ("source", "out", "dataset", "root", "cache", "label_file", "classes", "base")
_TOKEN_PATTERN = re.compile(r"private:(?P<digest>[0-9a-f]{16}):(?P<name>.*)", re.DOTALL)
# timm's prefix for a model in a local folder.
_LOCAL_DIR_PREFIX = "local-dir:"


def public_name(name: str) -> str:
    """Return the last part of a path or a token, with its run's folder if it is a checkpoint. A Hub id stays whole."""
    token = _TOKEN_PATTERN.fullmatch(name)
    if token is not None:
        return token["name"]
    # pathlib would raise for an unknown user or an overlong name, and `resolve` would follow links.
    path = Path(os.path.expanduser(name.removeprefix(_LOCAL_DIR_PREFIX)))  # noqa: PTH111
    is_path = path.is_absolute() or name.startswith((".", "~")) or os.path.exists(path)  # noqa: PTH110
    if not is_path:
        return name
    path = Path(os.path.abspath(path))  # noqa: PTH100
    if path.suffix == ".ckpt":
        return f"{path.parent.name}/{path.name}"
    return path.name


def shareable_name(name: str) -> str:
    """Return a name as the user typed it, or its `public_name` if it is a path out of the current folder."""
    return public_name(name) if _is_outside_cwd(name) else name


def common_folder(paths: Sequence[str]) -> list[str]:
    """Return a list of the one deepest folder that holds all the absolute paths, or an empty list if there are none.

    Relative paths are ignored, and so are paths whose folder does not exist.
    """
    folders = []
    for path in map(Path, paths):
        if not path.is_absolute():
            continue
        if path.is_dir():
            folders.append(path)
        elif path.parent.is_dir():
            folders.append(path.parent)
    return [os.path.commonpath(folders)] if folders else []


class PathRedactor:
    """Shortens a job's paths wherever they occur in a text: /home/ann/photos/cat/1.jpg becomes photos/cat/1.jpg.

    Args:
        paths: The job's paths, such as /home/ann/photos. Those inside the current folder are left as they are.
    """

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._replacements: dict[str, str] = {}
        for name in filter(_is_outside_cwd, paths):
            path = Path(name.removeprefix(_LOCAL_DIR_PREFIX))
            if path.suffix == ".ckpt":
                path = path.parent
            if len(path.parts) > 2:
                self._replacements[f"{path.parent}{os.sep}"] = ""
            elif path.name:
                # The parent of a path such as /data starts every other path too, so only this one is replaced.
                self._replacements[str(path)] = path.name

        longest_first = sorted(self._replacements, key=len, reverse=True)
        any_prefix = "|".join(re.escape(prefix) for prefix in longest_first)
        not_inside_a_path = rf"(?<![\w.{re.escape(os.sep)}-])"
        self._pattern = re.compile(f"{not_inside_a_path}(?:{any_prefix})")

    def redact(self, text: str) -> str:
        """Return the text with the private part of each path removed."""
        if not self._replacements:
            return text
        return self._pattern.sub(lambda match: self._replacements[match[0]], text)


def paths_to_tokens(settings: Any) -> Any:
    """Return a copy of nested settings with a token in place of each path."""
    if not isinstance(settings, dict):
        return settings
    converted = {}
    for key, value in settings.items():
        if _is_path_setting(key, value):
            converted[key] = _path_to_token(value)
        else:
            converted[key] = paths_to_tokens(value)
    return converted


def tokens_to_paths(settings: Any, config: Any = None) -> Any:
    """Return a copy of nested settings with each token turned back into its path, where that is known here.

    Args:
        settings: Settings from `paths_to_tokens`.
        config: The content of the run's config.yaml, in the same shape. Its paths are tried before the user's cache.
    """
    if not isinstance(settings, dict):
        return settings
    if not isinstance(config, dict):
        config = {}
    converted = {}
    for key, value in settings.items():
        if _is_path_setting(key, value):
            converted[key] = _token_to_path(key, value, config.get(key))
        else:
            converted[key] = tokens_to_paths(value, config.get(key))
    return converted


def is_path_token(text: str) -> bool:
    """Return whether a text is a token that stands for a path."""
    return _TOKEN_PATTERN.fullmatch(text) is not None


def user_cache_dir() -> Path:
    """Return vitpe's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vitpe"


def save_to_user_cache(content: bytes) -> str:
    """Store content in the user's cache, and return the digest by which `load_from_user_cache` finds it."""
    digest = _compute_digest(content)
    if load_from_user_cache(digest) is None:
        _try_write(_cache_file(digest), content)
    return digest


def load_from_user_cache(digest: str) -> bytes | None:
    """Return the content that is stored under a digest, or None if it is missing or damaged."""
    # The digest may come from somebody else's checkpoint, and must not name a file outside the cache.
    if not digest.isalnum():
        return None
    try:
        content = _cache_file(digest).read_bytes()
    except OSError:
        return None
    return content if _compute_digest(content) == digest else None


def _is_outside_cwd(name: str) -> bool:
    """Return whether a name is an absolute path, or a relative one that leads out of the current folder."""
    name = name.removeprefix(_LOCAL_DIR_PREFIX)
    return Path(name).is_absolute() or name.startswith(("~", ".."))


def _is_path_setting(key: str, value: Any) -> bool:
    return key in _PATH_KEYS and isinstance(value, str)


def _path_to_token(path: str) -> str:
    """Store a path in the user's cache and return its token. A value that reveals nothing is returned as it is."""
    if is_path_token(path) or path == DEFAULT_ROOT:
        return path
    name = public_name(path)
    if name == path:
        return path
    # Without the salt, anyone could test a guess at the path against the token.
    digest = save_to_user_cache(_load_or_create_salt() + b"\0" + os.fsencode(path))
    return f"private:{digest}:{name}"


def _token_to_path(key: str, value: str, config_value: Any) -> str:
    """Return the path that a token stands for. A value that is no token, or an unknown one, is returned as it is."""
    token = _TOKEN_PATTERN.fullmatch(value)
    if token is None:
        return value
    if isinstance(config_value, str) and Path(config_value).name == Path(token["name"]).name:
        return config_value
    content = load_from_user_cache(token["digest"])
    if content:
        # The content of a format 1 token is the path alone, with no salt before it.
        _, _, path = content.rpartition(b"\0")
        return os.fsdecode(path)
    # Any folder will do for downloads.
    if key == "root":
        return DEFAULT_ROOT
    return value


def _load_or_create_salt() -> bytes:
    path = _cache_file("salt")
    with suppress(OSError):
        salt = path.read_bytes()
        if salt:
            return salt
    salt = secrets.token_hex(16).encode()
    _try_write(path, salt)
    return salt


def _try_write(path: Path, content: bytes) -> None:
    """Write a file of the cache if possible. Without it, a model behaves as it does on any other machine."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _cache_file(name: str) -> Path:
    return user_cache_dir() / "paths" / name
