"""The choice of a device, with pretended GPUs."""

import logging
import os

import pytest
import torch

from tests.inference.fixtures import capture_logs  # noqa: F401
from topk_train.cli.local_trials import prepare_local_trials, restore_gpus
from topk_train.errors import UserError
from topk_train.parallel.job import choose_device, join_job, own_gpu
from topk_train.parallel.placement import Placement
from topk_train.training import checkpoint


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def two_gpus(monkeypatch):
    current = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: current.append(device.index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Pretended GPU")


def test_auto_never_takes_the_cpu_in_a_job_with_gpus():
    assert choose_device("auto").type == "cpu"
    os.environ["SLURM_STEP_GPUS"] = "0"
    with pytest.raises(UserError, match="Slurm has given this job GPUs, but torch"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize("name", ["cuda", "gpu", "cuda:x"])
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(UserError, match=f"cannot use device '{name}'"):
        choose_device(name)


def test_a_second_run_in_one_process_finds_the_same_gpu(two_gpus):
    for _ in range(2):
        torch.cuda.set_device(device := own_gpu(choose_device("cuda"), Placement("torchrun", 1, 2, 1, 1), 2))
        assert device == torch.device("cuda:1")


def test_the_log_names_the_gpu(two_gpus, caplog):
    with join_job(choose_device("cuda:1"), 1, 1):
        assert caplog.messages == ["Device: cuda:1 (Pretended GPU)."]


def test_the_log_warns_of_a_gpu_that_torch_cannot_use(caplog):
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with join_job(choose_device("auto"), 1, 1):
        (record,) = caplog.records
    assert record.levelno == logging.WARNING and record.message.startswith("Device: cpu. This machine seems to have")


def test_a_task_that_sees_one_gpu_says_how_to_show_the_others(caplog):
    own_gpu(torch.device("cuda"), Placement("srun", 1, 2, 1, 1), 1)
    assert "--gpus-per-node" in caplog.text


@pytest.mark.parametrize(
    "users, submitits, expected",
    [(None, "", None), (None, "0", "0"), ("2,3", "", "2,3"), ("2,3", "0", "2"), ("", "", "")],
)
def test_a_local_trial_sees_the_gpus_of_its_multirun(users, submitits, expected):
    os.environ.update({} if users is None else {"CUDA_VISIBLE_DEVICES": users})
    prepare_local_trials([])
    os.environ.update(SUBMITIT_EXECUTOR="local", CUDA_VISIBLE_DEVICES=submitits)
    restore_gpus()
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == expected


def test_a_local_trial_has_no_time_limit_but_the_users():
    chosen = ["hydra/launcher=submitit_local"]
    assert prepare_local_trials(chosen)[-1] == "hydra.launcher.timeout_min=525600"
    for overrides in ([*chosen, "hydra.launcher.timeout_min=5"], ["hydra/launcher=slurm"]):
        assert prepare_local_trials(overrides) == overrides


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("can't allocate memory"), MemoryError()]
)
def test_a_lack_of_memory_on_resuming_is_not_called_damage(error, tmp_path, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(checkpoint, "TensorFile", fail)
    with pytest.raises(UserError, match="memory.*no sign of damage, so keep it"):
        checkpoint.load_tensors(tmp_path, None)
