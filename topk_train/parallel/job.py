"""Joins this process to the job that a launcher has started, and picks its device."""

import itertools
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from topk_train.errors import UserError
from topk_train.parallel.launcher import FOLDER_VARIABLE
from topk_train.parallel.placement import LOOPBACK, Placement, check_placement, find_placement, meeting_point
from topk_train.parallel.ranks import Ranks

log = logging.getLogger(__name__)

_stores: dict[Placement, dist.Store] = {}
_store_prefixes = itertools.count()  # A process may join several jobs in turn, and no two may share keys in the store.


def _open_store(placement: Placement, timeout: timedelta) -> dist.Store:
    """Connect to the key-value store through which the ranks find each other."""
    if FOLDER_VARIABLE in os.environ:
        return dist.FileStore(os.path.join(os.environ[FOLDER_VARIABLE], "store"), -1)
    if placement.launcher == "torchrun":
        return next(dist.rendezvous("env://", timeout=timeout))[0]
    host, port = meeting_point(placement)
    is_first = placement.rank == 0
    # The store would listen on every interface, so a job on one machine gives it a socket on loopback.
    listener = socket.create_server((host, port)).detach() if is_first and host == LOOPBACK else None
    return dist.TCPStore(host, port, placement.size, is_first, timeout, master_listen_fd=listener)


def _new_prefixed_store(placement: Placement, timeout_minutes: float) -> dist.Store:
    """Return the job's store with a fresh set of keys. All ranks must call this equally often."""
    timeout, attempt = timedelta(minutes=timeout_minutes), os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    if placement not in _stores:
        _stores[placement] = _open_store(placement, timeout)
    store = _stores[placement]
    store.set_timeout(timeout)
    return dist.PrefixStore(f"topk_train/{attempt}/{next(_store_prefixes)}", store)


def text_of_first(text: str, placement: Placement | None, timeout_minutes: float) -> str:
    """Return rank 0's `text` on every rank. All ranks call this, and need not have joined the job yet."""
    if placement is None or placement.size == 1:
        return text
    store = _new_prefixed_store(placement, timeout_minutes)
    if placement.rank == 0:
        store.set("text", os.fsencode(text))  # type: ignore[arg-type]
    return os.fsdecode(store.get("text"))


def is_lost_contact(error: BaseException) -> bool:
    """Return whether `error` is a failed collective or rendezvous, which is how a rank learns that another died."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def _why_no_gpu() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is a build for CPUs"
    return f"torch {torch.__version__} finds no GPU; the driver may be too old for it"


def choose_device(name: str) -> torch.device:
    """Return the device that the setting `device=name` stands for; `auto` is a GPU if there is one.

    No GPU is touched, and `cuda` gets no index: which GPU is a rank's own is for `join_job` to say.
    """
    if name == "auto":
        is_in_gpu_job = any(os.environ.get(variable) for variable in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))
        if is_in_gpu_job and not torch.cuda.is_available():
            raise UserError(
                f"Slurm has given this job GPUs, but {_why_no_gpu()}. Install a build of torch for this node's driver, "
                "or set device=cpu"
            )
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise UserError(f"cannot use device {name!r} ({str(error).splitlines()[0]}); try device=cpu") from error
    if (device.index or 0) >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        cause = f"there are only {count} GPU(s)" if count else _why_no_gpu()
        raise UserError(f"cannot use device {name!r} ({cause}); try device=cpu")
    return device


def _log_device(device: torch.device, placement: Placement | None) -> None:
    text = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    if placement is not None and placement.size > 1:
        text += f", for the first of {placement.size} ranks"
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    seems_to_have_gpu = os.path.exists("/dev/nvidiactl") if listed is None else listed not in ("", "-1", "NoDevFiles")
    if device.type == "cpu" and seems_to_have_gpu and not torch.cuda.is_available():
        log.warning("Device: %s. This machine seems to have a GPU, but %s.", text, _why_no_gpu())
    else:
        log.info("Device: %s.", text)


def own_gpu(device: torch.device, placement: Placement | None, visible: int) -> torch.device:
    """Return the GPU that this rank should use, given the configured `device` and the number of `visible` GPUs."""
    if placement is None or placement.size == 1:
        return torch.device("cuda", device.index or 0)
    if placement.launcher == "srun" and visible == 1:  # `--gpus-per-task=1` shows each task its own GPU alone.
        if placement.local_rank == 1:
            log.warning(
                "Each task sees one GPU only, so NCCL may fail, or copy through main memory. Ask Slurm for "
                "--gpus-per-node in place of --gpus-per-task."
            )
        return torch.device("cuda", 0)
    if device.index:
        raise UserError(f"device={device} is one GPU; for several ranks, choose GPUs with CUDA_VISIBLE_DEVICES")
    if placement.local_rank >= visible:
        raise UserError(f"trainer.devices is more than this node's {visible} GPU(s); lower it, or set device=cpu")
    return torch.device("cuda", placement.local_rank)


def keep_to_loopback() -> None:
    """Make gloo and NCCL listen on loopback. By default they use an interface that other machines can reach."""
    if names := [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", names[0])
        os.environ.setdefault("NCCL_SOCKET_IFNAME", names[0])


@contextmanager
def join_job(
    device: torch.device, devices: int, nodes: int, timeout_minutes: float = 30
) -> Iterator[tuple[Ranks, torch.device]]:
    """Set up `torch.distributed` for the duration of the block. An existing process group is used as it is.

    Args:
        device: The configured device.
        devices: The expected number of processes on each node.
        nodes: The expected number of nodes.
        timeout_minutes: How long to wait for the other ranks, at the start and in each collective.

    Yields:
        The job's `Ranks`, and the device of this process.
    """
    placement, has_group = find_placement(), dist.is_available() and dist.is_initialized()
    if placement is None and has_group:
        placement = Placement("the caller", dist.get_rank(), dist.get_world_size(), dist.get_rank() % devices, None)
    check_placement(placement, devices, nodes)
    if device.type == "cuda":
        torch.cuda.set_device(device := own_gpu(device, placement, torch.cuda.device_count()))
    if placement is None or placement.rank == 0:
        _log_device(device, placement)
    if placement is None or placement.size == 1 or has_group:
        yield Ranks.world(), device
        return
    if placement.nodes == 1:
        keep_to_loopback()
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_new_prefixed_store(placement, timeout_minutes),
        rank=placement.rank,
        world_size=placement.size,
        timeout=timedelta(minutes=timeout_minutes),
    )
    yield Ranks.world(), device
    # This is skipped after an error, as NCCL would wait here for ranks that are inside a collective.
    dist.destroy_process_group()
