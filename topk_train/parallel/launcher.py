"""Starts the ranks of a job on this machine, and ends them together. It does not import torch.

Lightning's launcher reruns the command line, so that each rank would repeat a whole multirun. torchrun answers a user's
mistake with a traceback, listens on every interface, and leaves its workers running when it is killed.
"""

import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from topk_train.errors import UserError
from topk_train.parallel.signals import STOP_SIGNALS, Preempted, catch_stop_signals

FOLDER_VARIABLE = "TOPK_TRAIN_JOB_FOLDER"  # Names a private folder for the job's store and its failure reports.
STOP_CODES = [128 + number for number in STOP_SIGNALS]
POLL_SECONDS = 0.05
GRACE_SECONDS = 60  # Once another rank has saved and exited, rank 0 has this long to close its loggers.


class RankCrashed(Exception):
    """A rank raised an unexpected exception. The message is its traceback."""


def receive_task() -> str:
    """Read the launcher's task, in a rank. From then on the rank ends when the launcher does, even by SIGKILL."""
    with open(0, encoding="utf-8", closefd=False) as pipe:
        task = pipe.readline()

    def exit_with_launcher() -> None:
        os.read(0, 1)  # This returns only when the launcher's end of the pipe closes.
        os._exit(1)

    threading.Thread(target=exit_with_launcher, daemon=True).start()
    return task


def report_failure(text: str, *, is_mistake: bool) -> None:
    """Record a rank's failure for the launcher, which shows only the earliest. `is_mistake` marks a `UserError`."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    draft = folder / f"draft-{os.getpid()}"
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.replace(folder / f"failure-{time.time_ns()}.{'mistake' if is_mistake else 'crash'}")


def _wait(ranks: Sequence[subprocess.Popen]) -> list[int | None]:
    """Wait until all ranks have ended or one has failed, and return their exit codes (None for one still running)."""
    deadline = None
    while True:
        codes = [rank.poll() for rank in ranks]
        if None not in codes or set(codes) - {None, 0, *STOP_CODES}:
            return codes
        if deadline is None and set(codes) & set(STOP_CODES):
            deadline = time.monotonic() + GRACE_SECONDS
        if deadline is not None and time.monotonic() > deadline:
            return codes
        time.sleep(POLL_SECONDS)


def _root_cause(codes: list[int | None], received: list[int], folder: Path) -> BaseException:
    """Return the exception for what ended the job, and not for the errors of the ranks that then lost their peer."""
    reports = sorted(folder.glob("failure-*"))
    if reports and reports[0].suffix == ".mistake":
        return UserError(reports[0].read_text(encoding="utf-8"))
    if stops := received or [code - 128 for code in codes if code is not None and code in STOP_CODES]:
        return Preempted(stops[0])
    code, rank = min((code, rank) for rank, code in enumerate(codes) if code)
    if reports and code > 0:
        return RankCrashed(reports[0].read_text(encoding="utf-8"))
    how = f"exited with code {code}" if code > 0 else f"was killed ({signal.strsignal(-code)})"
    hint = ", perhaps for lack of memory" if code == -9 else ""
    return ChildProcessError(f"rank {rank} {how}{hint}. Checkpoints are intact: run again with resume=auto")


def launch(command: Sequence[str], size: int, task: str) -> None:
    """Run `command` as `size` ranks, forward stop signals to them, and wait until they end.

    Each rank gets `task`, a line of text, by calling `receive_task`.

    Raises:
        UserError: A rank reported a user's mistake.
        Preempted: A signal stopped the job.
        RankCrashed: A rank raised another exception.
        ChildProcessError: A rank died without a report.
    """
    ranks: list[subprocess.Popen] = []
    received: list[int] = []

    def forward(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait for a checkpoint.
        received.append(number)
        for rank in ranks:
            rank.send_signal(number)

    release = catch_stop_signals(forward)
    with tempfile.TemporaryDirectory(prefix="topk_train-") as folder:
        shared = {**os.environ, FOLDER_VARIABLE: folder, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        try:
            for number in map(str, range(size)):
                env = shared | {"RANK": number, "LOCAL_RANK": number}
                ranks.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=env))
            if received:  # A signal came before all ranks had started, so some of them missed it.
                raise Preempted(received[0])
            for rank in ranks:
                assert rank.stdin is not None
                with suppress(BrokenPipeError):  # Its exit code tells why.
                    rank.stdin.write(f"{task}\n".encode())
                    rank.stdin.flush()
            codes = _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.communicate()
            release()
        if any(codes):
            raise _root_cause(codes, received, Path(folder))
