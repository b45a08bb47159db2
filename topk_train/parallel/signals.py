"""The signals that ask a job to save and stop."""

import signal
import threading
from collections.abc import Callable
from typing import Any

# Slurm sends SIGTERM, and SIGUSR1 when asked to warn; submitit warns with SIGUSR2. Windows has no SIGUSR.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Preempted(SystemExit):
    """A signal has stopped the run, which can be resumed. The exit code is the shell's for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number


def catch_stop_signals(note: Callable[[int], None]) -> Callable[[], None]:
    """Call `note` with the number of each stop signal, until the returned function restores the earlier handlers.

    Ignored signals stay ignored. Outside the main thread, where Python allows no handlers, it does nothing.
    """
    before: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, lambda received, _frame: note(received))

    def release() -> None:
        while before:
            signal.signal(*before.popitem())

    return release


def pass_on(number: int) -> None:
    """Hand a signal that we held back to the program's own handler, such as submitit's, which requeues the job."""
    if callable(handler := signal.getsignal(number)):
        handler(number, None)
