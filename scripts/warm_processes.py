"""Runs the train command and its ranks as forks of a process that has already imported torch and loaded the kernels.

Each is a real process that runs the command's own `main` and launcher. Only the start of Python is left out.
"""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch


class Fork:
    """A fork that calls `main`, with as much of `subprocess.Popen` as the launcher and the kill check use."""

    def __init__(self, main: Callable[[], None], env: Mapping[str, str]) -> None:
        reader, writer = os.pipe()
        sys.stdout.flush()
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            os.dup2(reader, 0)
            os._exit(self._as_new_program(main, dict(env)))
        os.close(reader)
        self.stdin = os.fdopen(writer, "wb", buffering=0)

    @staticmethod
    def _as_new_program(main: Callable[[], None], env: dict[str, str]) -> int:
        """A new program inherits no files, signal handlers or random state. Returns the exit code."""
        import numpy as np
        import torch

        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.closerange(3, 1024)
        os.environ.update(env)
        np.random.seed()
        torch.default_generator.seed()
        code: object = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
        except BaseException:
            code = traceback.format_exc()
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        return code if isinstance(code, int) else 1

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def communicate(self) -> None:
        self.stdin.close()
        self.wait(float("inf"))


def run_command(arguments: Sequence[str]) -> None:
    """`python -m topk_train` in this process, whose launcher forks its ranks."""
    from topk_train.cli import main, rank
    from topk_train.parallel import launcher

    forking = SimpleNamespace(PIPE=subprocess.PIPE, Popen=lambda _, stdin, env: Fork(rank.main, env))
    with patch.object(sys, "argv", ["topk_train", *arguments]), patch.object(launcher, "subprocess", forking):
        main.main()


def start_warm(arguments: Sequence[str], log: Path) -> Fork:
    """Start the command, with its output in `log`."""
    log.write_text("")

    def main() -> None:
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
        run_command(arguments)

    return Fork(main, {})
