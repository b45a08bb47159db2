"""The local launcher, with ranks that need no torch and so start at once."""

import json
import signal
import sys
from pathlib import Path

import pytest

from tests.distributed.commands import TIMEOUT_SECONDS, started, wait_for
from topk_train.errors import UserError
from topk_train.parallel.launcher import RankCrashed, launch

RANK = [
    sys.executable,
    "-c",
    "import json, os, pathlib, signal, sys, time; from topk_train.parallel.launcher import *;"
    "rank = int(os.environ['RANK']); exec(json.loads(receive_task()))",
]
SAVE_ON_SIGNAL = """
def save(number, _):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.5 * rank)
    pathlib.Path(f'saved{rank}').touch()
    sys.exit(128 + number)
for number in STOP_SIGNALS:
    signal.signal(number, save)
pathlib.Path(f'pid{rank}-{os.getpid()}').touch()
time.sleep(1000)
"""


def launch_code(code, size=2):
    launch(RANK, size, json.dumps(code))


@pytest.fixture
def job(tmp_path):
    """A launcher whose two ranks wait for a signal, and their process ids."""
    code = (
        "import signal; from topk_train.parallel.launcher import launch; signal.signal(2, signal.default_int_handler);"
        f"launch({RANK!r}, 2, {json.dumps(SAVE_ON_SIGNAL)!r})"
    )
    with started([sys.executable, "-c", code], tmp_path, TMPDIR=str(tmp_path)) as launcher:
        wait_for(lambda: len(list(tmp_path.glob("pid*"))) == 2)
        yield launcher, [int(path.name.partition("-")[2]) for path in sorted(tmp_path.glob("pid*"))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ranks_learn_their_place_and_a_long_task(tmp_path):
    names = "('RANK', 'LOCAL_RANK', 'WORLD_SIZE')"
    launch_code(
        f"pathlib.Path({str(tmp_path)!r}, ''.join(os.environ[name] for name in {names})).touch()" + " " * 10**6, 3
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["003", "113", "223"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_reaches_every_rank_and_each_may_finish_saving(job, tmp_path, number):
    launcher, _ = job
    launcher.send_signal(number)
    assert launcher.wait(TIMEOUT_SECONDS) == 128 + number
    assert len(list(tmp_path.glob("saved*"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_outlives_a_killed_launcher(job):
    launcher, ranks = job
    assert all(map(is_running, ranks))
    launcher.kill()
    wait_for(lambda: not any(map(is_running, ranks)), 60)


def test_a_dead_rank_ends_the_others():
    with pytest.raises(ChildProcessError, match="rank 1 was killed.*memory.*resume=auto"):
        launch_code("os.kill(os.getpid(), 9) if rank else time.sleep(1000)")


def test_the_first_failure_is_the_one_reported():
    code = "report_failure('{}', is_mistake={}); report_failure('peer lost', is_mistake=False); sys.exit(1)"
    with pytest.raises(UserError, match="^no such file$"):
        launch_code(code.format("no such file", True))
    with pytest.raises(RankCrashed, match="^Traceback$"):
        launch_code(code.format("Traceback", False))
