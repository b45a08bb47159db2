"""Real commands for tests, which never outlive them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 400
TRAIN = [sys.executable, "-m", "topk_train"]
QUICK = [
    "data.num_labels=50", "data.train_rows=200", "data.val_rows=21", "data.test_rows=23", "data.dim=8",
    "data.batch_size=32", "trainer.max_epochs=2", "device=cpu",
]  # fmt: skip


@contextmanager
def started(command, folder, name="log", **variables):
    """Runs in `folder` with this Python first on PATH, and writes all output to the file `name` there."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **variables}
    with (folder / name).open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finished(command, folder, code=0, **variables):
    """The output of a command that ends with `code`."""
    with started(command, folder, **variables) as process:
        assert process.wait(TIMEOUT_SECONDS) == code, (folder / "log").read_text()
    return (folder / "log").read_text()


def wait_for(condition, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def shard_files(run):
    """Of the last checkpoint."""
    return sorted(path.name for path in max(run.glob("checkpoints/step-*")).glob("labels-*"))
