"""Reads a process's place in a job from the environment variables of its launcher. It does not import torch."""

import os
import subprocess
from dataclasses import dataclass

from topk_train.errors import UserError

LOOPBACK = "127.0.0.1"
# These lie below the ports that the operating system hands out by itself.
JOB_PORTS = range(20_000, 32_000)


@dataclass(frozen=True)
class Placement:
    """Where this process stands in a job.

    Attributes:
        launcher: "srun", "submitit", or "torchrun" for anything that sets torchrun's variables, as our launcher does.
        rank: This process's index in the job.
        size: The number of processes in the job.
        local_rank: This process's index on its node.
        nodes: The number of nodes. It is None if the launcher does not tell, and may be a fraction if they differ.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int
    nodes: float | None


def find_placement() -> Placement | None:
    """Return this process's `Placement`, or None if no launcher started it as one of its ranks."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        nodes = size / int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
        return Placement("torchrun", int(env["RANK"]), size, int(env.get("LOCAL_RANK", 0)), nodes)
    if (size := int(env.get("SUBMITIT_LOCAL_NTASKS", 1))) > 1:
        rank = int(env["SUBMITIT_LOCAL_GLOBALID"])
        return Placement("submitit", rank, size, rank, 1)
    # SLURM_NTASKS would mislead: a batch script sees it too, though it is one process. So is a shell from `srun --pty`.
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in env:
        rank, local_rank, nodes = (int(env[f"SLURM_{name}"]) for name in ("PROCID", "LOCALID", "STEP_NUM_NODES"))
        return Placement("srun", rank, size, local_rank, nodes)
    return None


def check_placement(placement: Placement | None, devices: int, nodes: int) -> None:
    """Refuse a job whose shape is not the one that the config asks for."""
    asked = f"trainer.devices={devices} × trainer.num_nodes={nodes} needs {devices * nodes} process(es)"
    if placement is None:
        if devices * nodes > 1:
            raise UserError(f"{asked}, but this one is alone. Start them with torchrun or srun (docs/scaling.md)")
    elif placement.size != devices * nodes or placement.nodes not in (None, nodes):
        spread = "" if placement.nodes is None else f" on {placement.nodes:g} node(s)"
        raise UserError(
            f"{asked}, but {placement.launcher} has started {placement.size}{spread}. Set trainer.devices to the "
            "processes on each node, and trainer.num_nodes to the nodes"
        )


def slurm_job_id() -> str | None:
    """Return the Slurm job's id, in the form that stays the same when it is requeued; None outside Slurm."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_requeued() -> bool:
    """Return whether Slurm has restarted this job."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def meeting_point(placement: Placement) -> tuple[str, int]:
    """Return the host and port on which rank 0 listens under srun or submitit. The port follows from the job's id."""
    env = os.environ
    if placement.launcher == "submitit":
        number = int(env["SUBMITIT_LOCAL_JOB_ID"])
    else:
        number = 17 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])
    port = int(env.get("MASTER_PORT", JOB_PORTS[number % len(JOB_PORTS)]))
    if placement.nodes == 1:
        return LOOPBACK, port
    if "MASTER_ADDR" in env:
        return env["MASTER_ADDR"], port
    hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
    return hosts.split()[0], port
