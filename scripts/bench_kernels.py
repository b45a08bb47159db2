"""The CPU kernels: their first compilation, two threads against one, and a run's steps beside a busy core.

Run it on Linux, on an otherwise quiet machine. It keeps itself to two cores.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
for variable in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):  # OpenMP reads these as torch loads.
    os.environ.pop(variable, None)

import torch  # noqa: E402
from benchmark_sets import files_of  # noqa: E402

from topk_train import TrainConfig, fit  # noqa: E402
from topk_train.kernels.clusters import score_clusters  # noqa: E402
from topk_train.kernels.rows import RowGradient, descend, sum_rows  # noqa: E402
from topk_train.models.table import random_rows  # noqa: E402
from topk_train.training.sources import load_dataset  # noqa: E402

TIMED_WARM_UP = """
import time, torch
from topk_train.kernels.warm_up import warm_up
start = time.perf_counter()
warm_up(torch.float32, with_clusters=True)
print(f"{time.perf_counter() - start:.1f}")
"""
FEATURES, FEATURES_PER_ROW, LABELS, CLUSTER_SIZE, PROBES, BATCH, BATCHES = 200_000, 250, 110_000, 100, 16, 1024, 6


def loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-c", TIMED_WARM_UP], os.environ | {"NUMBA_CACHE_DIR": folder}
        first, later = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
    print(f"Loading numba and the kernels takes {first} s the first time, and {later} s later.\n")


def kernel_calls(dim: int) -> dict[str, Callable[[int], object]]:
    """Each call takes the number of a batch. Features follow Zipf's law, as words do."""
    features, labels, hidden = (random_rows(range(rows), dim, 1.0, 0) for rows in (FEATURES, LABELS, BATCH))
    entries, squares = BATCH * FEATURES_PER_ROW, torch.zeros(FEATURES)
    ids = torch.randperm(FEATURES)[(FEATURES ** torch.rand(BATCHES, entries)).long() - 1]
    coefs, offsets = torch.rand(entries), torch.arange(BATCH + 1) * FEATURES_PER_ROW
    sources, members = torch.arange(entries) // FEATURES_PER_ROW, torch.randperm(LABELS).view(-1, CLUSTER_SIZE)
    routes = torch.rand(BATCHES, BATCH, len(members)).topk(PROBES).indices
    return {
        "bags": lambda batch: sum_rows(features, ids[batch], coefs, offsets),
        "row update": lambda batch: descend(
            features, squares, RowGradient(ids[batch], sources, coefs, hidden), 0.01, 0
        ),
        "routed clusters": lambda batch: score_clusters(hidden, labels, members, routes[batch]),
    }


def kernels() -> None:
    print("| kernel | dim | ms on 1 thread | ms on 2 threads | speed-up |\n" + "|---" * 5 + "|")
    for dim in (128, 256):
        for name, call in kernel_calls(dim).items():
            seconds: dict[int, list[float]] = {1: [], 2: []}
            for threads in (1, 2) * 3:
                torch.set_num_threads(threads)
                for batch in range(BATCHES):
                    start = time.perf_counter()
                    call(batch)
                    seconds[threads].append(time.perf_counter() - start)
            one, two = map(statistics.median, seconds.values())
            print(f"| {name} | {dim} | {1000 * one:.1f} | {1000 * two:.1f} | {one / two:.2f} |", flush=True)


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def steps(data: Path, names: list[str], count: int) -> None:
    print("\n| set | s on 1 thread | 2 threads: speed-up | 2 threads beside a busy core: × 1 thread's time |")
    print("|---" * 4 + "|")
    for name in names:
        options = {"data": "files", "data.train": files_of(data, name)["train"], "trainer.max_steps": count}
        config = TrainConfig.from_options(options | {"trainer.enable_progress_bar": False})
        dataset = load_dataset(config, None)
        seconds: dict[tuple[int, bool], list[float]] = {(1, False): [], (2, False): [], (2, True): []}
        for (threads, is_crowded), times in [*seconds.items()] * 2:
            with busy_core() if is_crowded else nullcontext():
                model = fit(config.with_options({"trainer.threads": threads}), dataset, build_model=False)
            times.append(model.history[-1]["train/step_seconds"])
        one, two, crowded = map(min, seconds.values())
        print(f"| {name} | {one:.1f} | {one / two:.2f} | {crowded / one:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the benchmark sets")
    parser.add_argument("--sets", nargs="*", default=["wordnet-hypernym", "stackexchange"])
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    loading()
    kernels()
    steps(options.data, options.sets, options.steps)


if __name__ == "__main__":
    main()
