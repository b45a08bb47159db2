import os

import pytest
import torch

from topk_train.errors import UserError
from topk_train.parallel.job import own_gpu
from topk_train.parallel.placement import Placement, check_placement, find_placement, meeting_point

SRUN = {
    "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "gpu[01-02]",
}  # fmt: skip


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({}, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # A batch script.
        (SRUN | {"SLURM_PTY_PORT": "1"}, None),
        (SRUN, Placement("srun", 3, 4, 1, 2)),
        (
            SRUN | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"},
            Placement("torchrun", 5, 8, 1, 4),
        ),
    ],
)
def test_the_launcher_is_recognised(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert find_placement() == expected


@pytest.mark.parametrize("devices, nodes", [(1, 1), (2, 1), (4, 1), (1, 4), (4, 2)])
def test_a_wrong_world_size_or_shape_is_an_error(devices, nodes):
    check_placement(placement := Placement("srun", 0, 4, 0, 2), 2, 2)
    with pytest.raises(UserError, match="srun has started 4 on 2 node"):
        check_placement(placement, devices, nodes)


def test_several_nodes_need_a_launcher():
    with pytest.raises(UserError, match="this one is alone"):
        check_placement(None, 1, 2)


def test_slurm_tasks_meet_on_the_first_node_or_else_on_loopback(monkeypatch, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$*" = "show hostnames gpu[01-02]" ] && printf "gpu01\\ngpu02\\n"\n')
    scontrol.chmod(0o755)
    for name, value in (SRUN | {"PATH": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    host, port = meeting_point(Placement("srun", 3, 4, 1, 2))
    assert host == "gpu01"
    assert meeting_point(Placement("srun", 1, 2, 1, 1)) == ("127.0.0.1", port)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert meeting_point(Placement("srun", 3, 4, 1, 2))[1] != port


def test_each_rank_takes_its_own_gpu():
    cuda, second = torch.device("cuda"), Placement("srun", 3, 4, 1, 2)
    assert [own_gpu(cuda, None, 2).index, own_gpu(torch.device("cuda:1"), None, 2).index] == [0, 1]
    assert [own_gpu(cuda, second, 2).index, own_gpu(cuda, second, 1).index] == [1, 0]
    with pytest.raises(UserError, match="more than this node's 1 GPU"):
        own_gpu(cuda, Placement("torchrun", 1, 2, 1, 1), 1)
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        own_gpu(torch.device("cuda:1"), second, 2)
