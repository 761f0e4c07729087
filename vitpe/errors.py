"""The error for a user's mistake, and pieces of its message."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(ValueError):
    """A mistake that the user can cure. The command line prints its message alone and exits with status 2."""

    # In a job of several processes, only the first then reports it.
    on_every_rank = False


class RetryableError(UserError):
    """The disk failed the job, which will work once that is mended. A caller that knows better may change `then`."""

    then = "Then run the command again."

    def __str__(self) -> str:
        return f"{super().__str__()} {self.then}".rstrip()


class Stopped(Exception):
    """A signal ended the job in good order. The command line exits with the shell's status for it."""

    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that offers the nearest choices, or nothing when none is near."""
    near = get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def first_few(names: Sequence[str], count: int = 4) -> str:
    rest = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + rest


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_range(key: str, value: float | None, low: float, high: float = float("inf")) -> None:
    """Refuse a setting outside [low, high]. An unset one passes."""
    if value is not None and not low <= value <= high:
        allowed = f"{low:g} or more" if high == float("inf") else f"between {low:g} and {high:g}"
        raise UserError(f"{key} is {value}, but must be {allowed}.")


def check_format(stored: object, newest: int, origin: object) -> None:
    """Refuse stored content whose `format` is not from 1 to `newest`, which this release writes."""
    found = stored.get("format") if isinstance(stored, dict) else None
    if found not in range(1, newest + 1):
        raise UserError(f"{origin} has format {found}, and this vitpe reads up to format {newest}. Upgrade vitpe.")


def import_extra(module: str, extra: str, task: str = "Reading this") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{task} needs {module}. Run: pip install 'vitpe[{extra}]'") from error
