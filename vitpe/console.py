"""Notes and progress go to standard error, results to standard output. Users' text is never read as markup."""

import re
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

results = Console(markup=False, emoji=False, highlight=False)
notes = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which a file or class name may hold."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def note(text: str) -> None:
    notes.print(printable(text), soft_wrap=True)


def warn(text: str) -> None:
    """Unlike a note, this is heard from every process of a job."""
    if notes.quiet:
        print(printable(text), file=sys.stderr, flush=True)
    note(text)


def show(text: str) -> None:
    # A progress bar moves aside for print, but not for a second console.
    if not results.quiet:
        print(printable(text), flush=True)


def silence() -> None:
    """For every process of a job but the first."""
    notes.quiet = results.quiet = True


def progress_bar() -> Progress:
    """A bar that leaves no trace, and draws nothing into a log file. Each task needs a `detail` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=notes,
        transient=True,
        # Results that are piped to a file must not follow the bar to the terminal.
        redirect_stdout=results.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=300,
        disable=notes.quiet or not notes.is_terminal,
    )


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} seconds"
