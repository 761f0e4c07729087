"""vitpe's exceptions, checks that raise them, and helpers for their messages."""

import math
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(ValueError):
    """A mistake that the user can fix. The command line prints its message alone and exits with status 2.

    Attributes:
        on_every_rank: Whether every process of a distributed job raises this error. If so, only rank 0 reports it.
    """

    on_every_rank = False


class RetryableError(UserError):
    """A failure of the disk, such as a full one. The job will work once that is fixed.

    Attributes:
        hint: The message's last sentence, which says how to go on. A caller that knows a better way may replace it.
    """

    hint = "Then run the command again."

    def __str__(self) -> str:
        return f"{super().__str__()} {self.hint}".rstrip()


def require_range(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raise a UserError if a setting is outside `[low, high]`.

    Args:
        key: The setting's name, for the message.
        value: The value to check. None passes, and NaN does not.
        low: The smallest value allowed.
        high: The largest value allowed.
    """
    if value is None or low <= value <= high:
        return
    if high == math.inf:
        raise UserError(f"{key} is {value}, but must be {low:g} or more.")
    raise UserError(f"{key} is {value}, but must be between {low:g} and {high:g}.")


def check_format(stored: object, newest: int, origin: object) -> None:
    """Raise a UserError unless this release can read the format version of some stored content.

    Args:
        stored: The content, which should be a dictionary with a `format` key.
        newest: The version that this release writes. It reads every version from 1 to this.
        origin: Where the content came from, for the message.
    """
    version = stored.get("format") if isinstance(stored, dict) else None
    if version not in range(1, newest + 1):
        raise UserError(f"{origin} has format {version}, and this vitpe reads up to format {newest}. Upgrade vitpe.")


def import_extra(module: str, extra: str, task: str = "Reading this") -> Any:
    """Import an optional dependency, or raise a UserError that says how to install it.

    Args:
        module: The module to import.
        extra: The extra of vitpe that installs it.
        task: What needs the module, as the subject of the message.
    """
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f'{task} needs {module}. In vitpe\'s clone, run: pip install ".[{extra}]"') from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean a or b?" for the choices closest to `word`, or "" if none is close."""
    matches = get_close_matches(word, list(choices), n=3)
    if not matches:
        return ""
    return f" Did you mean {' or '.join(matches)}?"


def first_few(names: Sequence[str], count: int = 4) -> str:
    """Join the first `count` names and count the rest, as in "a, b, c, d and 7 more"."""
    joined = ", ".join(names[:count])
    if len(names) <= count:
        return joined
    return f"{joined} and {len(names) - count:,} more"


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or its class's name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
