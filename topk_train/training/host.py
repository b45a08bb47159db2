"""Sets this process up for training, and leaves it afterwards as it was found."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from topk_train.data.machine import usable_cores
from topk_train.kernels.precision import using_tf32
from topk_train.kernels.runtime import Choice, check_kernels, using_kernels
from topk_train.kernels.threads import adaptive_waits


def automatic_threads(ranks_on_node: int) -> int:
    """Return each rank's share of torch's threads, within the process's affinity and its container's CPU quota.

    If OMP_NUM_THREADS is set, it is taken to be one rank's share already.
    """
    sharers = 1 if "OMP_NUM_THREADS" in os.environ else ranks_on_node
    return max(1, min(torch.get_num_threads(), usable_cores()) // sharers)


@contextmanager
def log_level(level: int, *names: str) -> Iterator[None]:
    """Hide the messages under `level` of the loggers with these names."""
    before = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in before:
            logger.setLevel(max(level, logger.level))
        yield
    finally:
        for logger, earlier in before.items():
            logger.setLevel(earlier)


@contextmanager
def training_process(
    threads: int, rank: int, device: torch.device, kernels: Choice = "auto", tf32: bool = False
) -> Iterator[None]:
    """Use so many threads and these kernels, and let only rank 0 log. On exit, all that and the random states are back.

    `tf32` lets a GPU use TF32 for float32 products.
    """
    check_kernels(kernels, device)
    threads_before = torch.get_num_threads()
    # Numbers too near zero for the normal form make a CPU many times slower. torch has no way to ask for this mode.
    was_flushing = sys.float_info.min / 2 == 0
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.inference_mode(False),  # This also turns gradients on.
        using_kernels(kernels),
        using_tf32(tf32) if device.type == "cuda" else nullcontext(),
        adaptive_waits(threads),
        log_level(logging.ERROR if rank > 0 else logging.NOTSET, "topk_train"),
    ):
        try:
            torch.set_flush_denormal(True)
            torch.set_num_threads(threads)
            yield
        finally:
            torch.set_num_threads(threads_before)
            torch.set_flush_denormal(was_flushing)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's advice on workers, logging and cloud services, and let Ctrl-C stay a KeyboardInterrupt."""
    with log_level(logging.ERROR, "pytorch_lightning", "lightning_fabric"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(pytorch_lightning|lightning_fabric).*")
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning would end a notebook's kernel.
                raise stop.__context__ from None
            raise


class OwnSigtermHandler(pl.Callback):
    """Puts the process's own handler of SIGTERM back, as soon as Lightning has replaced it at the start of a stage.

    Lightning's handler starts a collective, which can hang, and then exits with code 0 and no checkpoint.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":  # During training, the checkpoints have a handler of their own in place.
            self.on_train_start(trainer, pl_module)

    on_test_start = on_validation_start
