"""Runs the train command and its ranks as forks of a process that has already imported torch and loaded the kernels.

Each is a real process that runs the command's own code and launcher. Only the imports and Hydra's reading of the
command line are done beforehand.
"""

import gc
import io
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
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


@cache
def _command(arguments: tuple[str, ...]) -> Callable[[], None]:
    """`python -m topk_train` with these arguments, which Hydra reads now. Its launcher will fork the ranks."""
    from hydra.core.hydra_config import HydraConfig

    from topk_train.cli import main, rank, train
    from topk_train.parallel import launcher

    configs: list[Any] = []
    with (
        patch.object(sys, "argv", ["topk_train", *arguments]),
        patch.object(train, "run", lambda config: configs.extend([config, HydraConfig.instance().cfg])),
    ):
        main.main()
    forking = SimpleNamespace(PIPE=subprocess.PIPE, Popen=lambda _, stdin, env: Fork(rank.main, env))

    def run() -> None:
        config, HydraConfig.instance().cfg = configs
        try:
            with patch.object(launcher, "subprocess", forking):
                train.run(config)
        except Exception as error:
            if (message := main.explain(error)) is None:
                raise
            sys.exit(f"error: {message}")

    return run


def warm_up(arguments: Sequence[str]) -> None:
    """Run the command quietly in this process, so that forks find everything loaded."""
    logging.disable()
    with redirect_stdout(io.StringIO()):
        _command(tuple(arguments))()
    logging.disable(logging.NOTSET)
    gc.freeze()  # Or each fork's collector would touch, and so copy, every object.


def start_warm(arguments: Sequence[str], log: Path) -> Fork:
    """Start the command, with its output in `log`."""
    command = _command(tuple(arguments))
    log.write_text("")

    def main() -> None:
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(descriptor, stream)
        command()

    return Fork(main, {})
