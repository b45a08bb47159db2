"""Joins the job that a launcher has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from topk_train.errors import UserError
from topk_train.parallel.ranks import Ranks


@contextmanager
def join_job(device: torch.device, devices: int, nodes: int) -> Iterator[tuple[Ranks, torch.device]]:
    """This process's place among `devices` × `nodes` ranks, from torchrun's variables, and its own device."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size != devices * nodes:
        raise UserError(f"trainer.devices={devices} × trainer.num_nodes={nodes}, but the job has {size} processes")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if size > 1 else device
        torch.cuda.set_device(device)
    starts_group = size > 1 and not dist.is_initialized()
    if starts_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks.world() if size > 1 else Ranks(), device
    if starts_group:
        dist.destroy_process_group()
