import os
from pathlib import Path

import pytest

from topk_train.cli import run_folder
from topk_train.cli.run_folder import choose_folder, claim, sweep_folder
from topk_train.errors import UserError


@pytest.fixture(autouse=True)
def empty_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SUBMITIT_", "WANDB_SWEEP"))]:
        monkeypatch.delenv(name)


def test_runs_of_the_same_second_get_their_own_folders():
    assert len({choose_folder("auto", None, None) for _ in range(5)}) == 5


def test_under_slurm_the_folder_is_the_jobs(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    names = [choose_folder("auto", resume, None).name for resume in (None, "auto", None)]
    assert names == ["slurm-41", "slurm-41", "slurm-41-2"]
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "40")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert choose_folder("auto", "auto", None) == Path(sweep_folder("auto", "now")) == Path("outputs/slurm-40_1")


def test_each_trial_of_a_wandb_sweep_has_its_own_folder(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "41", "WANDB_SWEEP_ID": "abc", "WANDB_RUN_ID": "r1"}.items():
        monkeypatch.setenv(name, value)
    assert choose_folder("auto", "auto", None) == Path("outputs/sweep-abc/r1")
    assert choose_folder("mine", None, None) == Path("mine/r1")


def test_two_jobs_cannot_share_a_folder(monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    with claim(Path("run")), pytest.raises(UserError, match="another job is writing"), claim(Path("run")):
        pass


def test_a_failed_run_leaves_no_empty_folder_and_removes_none_of_the_users():
    Path("mine").mkdir()
    for name in ("mine", "new"):
        with pytest.raises(KeyError), claim(Path(name)):
            raise KeyError
    assert os.listdir() == ["mine"]


def test_a_file_in_the_way_is_named():
    Path("file").touch()
    with pytest.raises(UserError, match="cannot make the folder file"), claim(Path("file")):
        pass
