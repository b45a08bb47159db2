"""Whole shortlist runs on synthetic retrieval: time a step and peak memory by label count, beside softmax steps."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from bench_fused import dense_step, median_seconds
from torch.nn import functional

from topk_train.models.table import random_rows

BATCH = 256
SAMPLED_LABELS = 8192


def run(labels: int, dim: int, rows: int, validations: int) -> float:
    """Prints a row of the table, and returns the seconds of a step, with the start of the vectors and all upkeep."""
    data = {"num_labels": labels, "dim": dim, "train_rows": rows, "val_rows": 500, "test_rows": 500, "skew": 1}
    overrides = [f"data.{key}={value}" for key, value in (data | {"batch_size": BATCH}).items()]
    overrides += ["model=linear", "model.bias=false", "head=shortlist", "head.init=mean", "trainer.max_epochs=1"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "topk_train",
            *overrides,
            f"output_dir={folder}",
            f"trainer.check_val_every_n_epoch={1 / validations}",
        ]
        child = subprocess.Popen(command, stdout=sys.stderr)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"the run with {labels:,} labels failed")
        wall, metrics = time.perf_counter() - start, json.loads(Path(folder, "metrics.json").read_text())
        with Path(folder, "metrics.csv").open() as history:
            recalls = [100 * float(entry["val/r@5"]) for entry in csv.DictReader(history) if entry["val/r@5"]]
    step = metrics["train/step_seconds"] / metrics["train/steps"]
    print(
        f"| {labels:,} | {dim} | {metrics['train/steps']:,} | {1000 * step:.1f} | {recalls[0]:.0f} → {recalls[-1]:.0f} "
        f"| {100 * metrics['test/r@5']:.0f} | {usage.ru_maxrss / 2**20:.2f} | {wall:.0f} |",
        flush=True,
    )
    return step


def sampled_softmax_step(weight: torch.Tensor) -> Callable[[], None]:
    """The batch's true labels and uniform negatives, with sparse gradients."""
    table = torch.nn.Embedding.from_pretrained(weight.clone(), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())

    def step() -> None:
        hidden = torch.randn(BATCH, weight.shape[1], requires_grad=True)
        vectors = table(torch.randint(len(weight), (BATCH + SAMPLED_LABELS,)))
        functional.cross_entropy(hidden @ vectors.T, torch.arange(BATCH)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--rows", type=int, default=512_000)
    parser.add_argument("--validations", type=int, default=5)
    parser.add_argument(
        "--no-softmax", action="store_true", help="skip the baselines, which need labels × batch memory"
    )
    options = parser.parse_args()
    print(
        "| labels | dim | steps | ms a step | validation R@5, % | test R@5, % | peak GiB | command s |\n"
        + "|---" * 8
        + "|"
    )
    shortlist = [run(labels, options.dim, options.rows, options.validations) for labels in options.labels][-1]
    if options.no_softmax:
        return
    torch.set_flush_denormal(True)
    weight = random_rows(range(options.labels[-1]), options.dim, 1.0, 0)
    steps = {"dense cross-entropy, AdamW": dense_step(weight, BATCH)}
    if hasattr(functional, "linear_cross_entropy"):

        def chunked(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            # By default a chunk would be one row, which is several times slower.
            chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=BATCH // 4, chunking_method=None)
            return functional.linear_cross_entropy(hidden, weight, target, options=chunks)

        steps["linear_cross_entropy, AdamW"] = dense_step(weight, BATCH, chunked)
    steps[f"sampled softmax ({SAMPLED_LABELS:,}), SparseAdam"] = sampled_softmax_step(weight)
    for name, seconds in median_seconds(steps, 3).items():
        print(f"{name:40}{1000 * seconds:8.0f} ms {seconds / shortlist:7.1f} × the shortlist's step")


if __name__ == "__main__":
    main()
