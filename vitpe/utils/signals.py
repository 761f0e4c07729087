"""Ctrl-C and SIGTERM.

An interrupted job raises `KeyboardInterrupt` for Ctrl-C and `SystemExit(143)` for SIGTERM. While it trains, the
checkpoint callback puts either off until the step has been saved.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Handler = Callable[[int, FrameType | None], None]


def exit_status(signal_number: int) -> int:
    """Return the status with which a shell reports a process that this signal ended."""
    return 128 + signal_number


def is_sigterm(error: BaseException | None) -> bool:
    """Return whether an exception is a job's exit after SIGTERM."""
    return isinstance(error, SystemExit) and error.code == exit_status(signal.SIGTERM)


@contextmanager
def handle_signals(handler: Handler | None, signal_numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Install a handler, and restore the previous ones afterwards. With None, only restore them.

    Python lets only the main thread set handlers, so in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) for number in signal_numbers}
    if handler is not None:
        for number in previous:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            # None stands for a handler that was not installed from Python.
            if previous_handler is not None:
                signal.signal(number, previous_handler)


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM end a command as Ctrl-C does, so that partial results are written, but with its own status."""
    was_received = False

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_received
        # torchrun repeats a scheduler's signal, which must not cut the writing short.
        if not was_received:
            was_received = True
            raise KeyboardInterrupt

    try:
        with handle_signals(interrupt, [signal.SIGTERM]):
            yield
    except KeyboardInterrupt:
        if was_received:
            raise SystemExit(exit_status(signal.SIGTERM)) from None
        raise
