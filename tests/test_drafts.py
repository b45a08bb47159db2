"""What a killed writer leaves is removed by the next one, and what a living writer has is not."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from topk_train.atomic import atomic_file, atomic_folder, write_text
from topk_train.cli import run_folder
from topk_train.errors import UserError

KILLED_WRITER = """
import os, sys
from pathlib import Path
from topk_train.atomic import atomic_file, atomic_folder
with atomic_file(Path(sys.argv[1], "out [1].txt")) as file, atomic_folder(Path(sys.argv[1], "model")) as folder:
    file.write_text("half"), (folder / "weights").write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_the_next_write_removes_what_a_kill_has_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -9
    assert len(list(tmp_path.glob(".*-draft"))) == 2
    write_text(tmp_path / "out [1].txt", "whole")
    with atomic_folder(tmp_path / "model"):
        pass
    assert sorted(os.listdir(tmp_path)) == ["model", "out [1].txt"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_draft_that_is_being_written_is_left_alone(has_locks, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    with atomic_file(path := tmp_path / "out") as draft:
        draft.write_text("slow")
        write_text(path, "quick")
    assert path.read_text() == "slow" and os.listdir(tmp_path) == ["out"]


def test_a_run_folder_is_locked_under_the_rule_of_nfs(tmp_path, monkeypatch):
    """flock(2): on NFS, an exclusive lock needs a file that is open for writing."""
    flock = fcntl.flock

    def nfs_flock(descriptor, operation):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    with run_folder.claim(tmp_path), pytest.raises(UserError, match="another job"), run_folder.claim(tmp_path):
        pass
    assert os.listdir(tmp_path) == []
