"""Checks the library on this machine's GPUs, times a step beside its baselines, and prints one table.

It checks every kernel, loss and head against the CPU; then training, resuming and predicting; then NCCL on all GPUs.
The data is generated. The exit code is 1 if anything fails. With --device cpu it runs at tiny sizes, as CI does.
"""

import argparse
import gc
import logging
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpu_checks import all_checks
from gpu_steps import STEPS

from topk_train.kernels.precision import using_tf32

# 100 million vectors of 768 numbers would fit on no single GPU.
GPU_SIZES = ["100000x768", "1000000x768", "10000000x768", "100000000x128"]
LAST_START_SECONDS = 420  # No timing starts later than this, so that the script ends within 8 minutes.
SECONDS_PER_TIMING, MOST_ROUNDS = 0.5, 30
COLUMNS = ("part", "case", "result", "ms a step", "× the product", "peak GiB")


def time_step(name: str, labels: int, dim: int, batch: int, device: torch.device) -> tuple[float, float | None]:
    """Return a step's median seconds on scores of unit variance, and on a GPU its peak bytes, with its table."""
    make_step, dtype = STEPS[name]
    is_gpu = device.type == "cuda"
    if is_gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    step = make_step(torch.empty(labels, dim, dtype=dtype, device=device).normal_(std=dim**-0.5))

    def seconds_of_a_step() -> float:
        hidden = torch.randn(batch, dim, dtype=dtype, device=device, requires_grad=True)
        target = torch.randint(labels, (batch,), device=device)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        step(hidden, target)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    with using_tf32(True):
        seconds_of_a_step()  # This compiles the kernels, and makes the optimiser's state.
        seconds = [seconds_of_a_step()]
        while len(seconds) < 3 or (is_gpu and sum(seconds) < SECONDS_PER_TIMING and len(seconds) < MOST_ROUNDS):
            seconds.append(seconds_of_a_step())
    return statistics.median(seconds), torch.cuda.max_memory_allocated() if is_gpu else None


class Table:
    """Prints each row as soon as it is known, so that a crash loses none."""

    def __init__(self) -> None:
        self.failures = 0
        self._print(COLUMNS)
        self._print(["---"] * len(COLUMNS))

    def _print(self, cells: Sequence[str]) -> None:
        padded = [*cells, *[""] * (len(COLUMNS) - len(cells))]
        print("|", " | ".join(map(str.ljust, padded, (22, 46, 38, 9, 13, 8))), "|", flush=True)

    def add(self, part: str, case: str, run: Callable[[], Sequence[str]]) -> None:
        """Add the cells that `run` returns, or else its error, whose traceback goes to stderr."""
        try:
            cells = run()
        except Exception as error:
            traceback.print_exc()
            self.failures += 1
            cells = [f"FAILED: {type(error).__name__}: {' '.join(str(error).split()):.100}"]
        self._print([part, case, *cells])


def add_timings(table: Table, labels: int, dim: int, batch: int, device: torch.device, deadline: float) -> None:
    """Time each step at one size, as far as it fits."""
    measured: dict[str, float] = {}

    def cells(name: str) -> list[str]:
        if device.type == "cuda" and time.monotonic() > deadline:
            return ["not run: out of time"]
        try:
            measured[name], peak = time_step(name, labels, dim, batch, device)
        except torch.OutOfMemoryError:
            return ["does not fit"]
        except NotImplementedError as reason:
            return [f"not run: {reason}"]
        product = measured.get("bare product")
        ratio = "" if product is None else f"{measured[name] / product:.2f}"
        return ["ok", f"{1000 * measured[name]:.2f}", ratio, "" if peak is None else f"{peak / 2**30:.2f}"]

    for name in STEPS:
        table.add(f"{labels:,} × {dim}", name, partial(cells, name))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--sizes", nargs="*", metavar="LABELSxDIM", help=f"by default {' '.join(GPU_SIZES)}")
    parser.add_argument("--batch", type=int, help="by default 1024")
    options = parser.parse_args(arguments)
    device, is_gpu = torch.device(options.device), options.device == "cuda"
    if is_gpu and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; --device cpu runs the same checks at tiny sizes")
    sizes = options.sizes if options.sizes is not None else GPU_SIZES if is_gpu else ["500x16"]
    if not all(size.count("x") == 1 and all(map(str.isdecimal, size.split("x"))) for size in sizes):
        parser.error(f"a size is written as 1000000x768; got {' '.join(sizes)}")
    batch, ranks = options.batch or (1024 if is_gpu else 16), torch.cuda.device_count() if is_gpu else 2

    started = time.monotonic()
    machine = f"{ranks} × {torch.cuda.get_device_name()}" if is_gpu else "the CPU"
    print(f"torch {torch.__version__} on {machine}. Steps have {batch} rows, and bfloat16 unless stated.\n")
    table = Table()
    for part, case, check in all_checks(device, ranks, is_tiny=not is_gpu):
        table.add(part, case, lambda check=check: [f"ok, {check()}"])
    for size in sizes:
        labels, dim = map(int, size.split("x"))
        add_timings(table, labels, dim, batch, device, started + LAST_START_SECONDS)
    print(f"\n{table.failures or 'None'} failed, in {time.monotonic() - started:.0f} s.")
    return int(table.failures > 0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)  # A kernel that gives way to its twin is a warning.
    sys.exit(main())
