"""Terminal output: log messages and progress bars on standard error, and results on standard output.

Users' text, such as a file or class name, is never read as markup or as a control sequence.
"""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

_package_logger = logging.getLogger("vitpe")


class ConsoleHandler(logging.Handler):
    """Prints log records above any progress bar, unless the application's own logging prints them already."""

    def emit(self, record: logging.LogRecord) -> None:
        # The record goes on to the application's handlers, so it is made safe for them too.
        record.msg = printable(record.getMessage())
        record.args = ()
        if not _is_printed_by_root(record):
            stderr.print(record.msg, soft_wrap=True)


def _is_printed_by_root(record: logging.LogRecord) -> bool:
    """Return whether a handler of the root logger will write this record to the terminal."""
    if not _package_logger.propagate:
        return False
    # While a progress bar runs, rich puts a proxy in place of each stream.
    terminal = [getattr(stream, "rich_proxied_file", stream) for stream in (sys.stderr, sys.stdout)]
    handlers = [handler for handler in logging.root.handlers if handler.level <= record.levelno]
    return any(getattr(handler, "stream", None) in terminal for handler in handlers)


@contextmanager
def quiet_loggers(*names: str, level: int = logging.WARNING) -> Iterator[None]:
    """Raise the level of some libraries' loggers, and restore it afterwards."""
    with ExitStack() as stack:
        for library_logger in map(logging.getLogger, names):
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(max(level, library_logger.level))
        yield


def configure_logging() -> None:
    """Show the package's messages by default. `logging.getLogger("vitpe").setLevel("WARNING")` quiets them."""
    _package_logger.addHandler(ConsoleHandler())
    if _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.INFO)


def silence() -> None:
    """Print only warnings and errors from this process. Every rank but the first calls this."""
    _package_logger.setLevel(logging.WARNING)
    stdout.quiet = True


def printable(text: str) -> str:
    """Escape the control characters and undecodable bytes that a file or class name may hold."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def show(text: str) -> None:
    """Print a command's result on standard output."""
    # A progress bar moves aside for print, but not for a second console.
    if not stdout.quiet:
        print(printable(text), flush=True)


def progress_bar() -> Progress:
    """Create a transient progress bar, which is drawn only on a terminal. Each task needs a `detail` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=stderr,
        transient=True,
        # Results that are piped to a file must not follow the bar to the terminal.
        redirect_stdout=stdout.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=not (stderr.is_terminal and _package_logger.isEnabledFor(logging.INFO)),
    )


def format_duration(seconds: float) -> str:
    """Format a duration in its largest unit that fits twice, such as "90 minutes" or "3 days"."""
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "1 second" if round(seconds) == 1 else f"{seconds:.0f} seconds"
