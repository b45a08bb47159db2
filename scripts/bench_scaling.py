"""Whole shortlist runs on synthetic retrieval: time a step and peak memory by label count, beside softmax steps.

Sampled softmax also trains on the same rows, from the same start and for the shortlist's time, at several rates.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from bench_fused import dense_step, median_seconds
from torch.nn import functional

from topk_train import linear_topk
from topk_train.data.dataset import Dataset, Split
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.models.encoders.mlp import MlpEncoder
from topk_train.models.heads.start import start_from_data
from topk_train.models.inputs import to_inputs
from topk_train.models.table import random_rows

BATCH = 256
SAMPLED_LABELS = 8192


def data_options(labels: int, dim: int, rows: int) -> dict[str, int]:
    return {"num_labels": labels, "dim": dim, "train_rows": rows, "val_rows": 1000, "test_rows": 2000, "skew": 1}


def run(data: dict[str, int], validations: int) -> dict[str, float]:
    """Prints a row of the table, and returns the run's metrics. A step's time includes the start and all upkeep."""
    labels, dim = data["num_labels"], data["dim"]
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
    return metrics


def sampled_softmax(data: Dataset, seconds: float, rate: float, norm: float) -> tuple[int, float, float]:
    """Train for `seconds`, and return the number of steps, and R@5 on the validation and the test rows.

    A row competes with the batch's true labels and with uniform negatives. Scores are corrected for how often each
    label is drawn so, and the rate falls linearly to 0, as ours does.
    """
    encoder, _ = MlpEncoder.for_dataset(data, depth=0, bias=False)
    labels, generator = data.num_labels, np.random.default_rng(0)
    weight = random_rows(range(labels), encoder.dim, norm, 0)
    log_draws = torch.from_numpy(BATCH * data.label_counts / len(data.train) + SAMPLED_LABELS / labels).log().float()
    start, steps = time.perf_counter(), 0
    start_from_data(weight, range(labels), encoder, data, norm=norm, use_rows=True, text_weight=0)
    table = torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    order = generator.permutation(len(data.train))
    while (share_left := max(0.0, 1 - (time.perf_counter() - start) / seconds)) or not steps:
        batch = data.train.take(order.take(np.arange(steps * BATCH, (steps + 1) * BATCH), mode="wrap"))
        ids = torch.from_numpy(np.concatenate([batch.labels.ids, generator.integers(labels, size=SAMPLED_LABELS)]))
        scores = torch.addmm(-log_draws[ids], encoder(to_inputs(batch.features)), table(ids).T)
        functional.cross_entropy(scores, torch.arange(BATCH)).backward()
        optimizer.param_groups[0]["lr"] = rate * share_left
        optimizer.step()
        optimizer.zero_grad()
        steps += 1

    def recall(split: Split) -> float:
        _, best = linear_topk(encoder(to_inputs(split.features)), table.weight, 5)
        return float((best.numpy() == split.labels.ids[:, None]).any(axis=1).mean())

    assert data.test is not None
    return steps, recall(data.val), recall(data.test)


def compare_at_equal_time(data: Dataset, ours: dict[str, float], rates: list[float], norm: float) -> None:
    """Prints both methods' steps and recall after the same training time. The validation rows choose the rate."""
    seconds = ours["train/step_seconds"]
    runs = {rate: sampled_softmax(data, seconds, rate, norm) for rate in rates}
    print(f"\n| After {seconds:.0f} s | steps | ms a step | validation R@5, % | test R@5, % |\n" + "|---" * 5 + "|")
    rows = {"shortlist": (ours["train/steps"], ours["val/r@5"], ours["test/r@5"])}
    rows |= {f"sampled softmax ({SAMPLED_LABELS:,}), SparseAdam at {rate}": run for rate, run in runs.items()}
    for name, (steps, val, test) in rows.items():
        print(f"| {name} | {steps:,} | {1000 * seconds / steps:.1f} | {100 * val:.1f} | {100 * test:.1f} |")
    rate, (steps, _, test) = max(runs.items(), key=lambda run: run[1][1])
    print(
        f"\nThe shortlist's step is {ours['train/steps'] / steps:.2f} times as fast as sampled softmax's at its best "
        f"rate, {rate}. Test R@5 is {100 * ours['test/r@5']:.1f}% against {100 * test:.1f}%."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--rows", type=int, default=512_000)
    parser.add_argument("--validations", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.03, 0.1], help="of sampled softmax")
    parser.add_argument("--norm", type=float, default=40.0, help="of sampled softmax's label vectors at the start")
    parser.add_argument("--no-softmax", action="store_true", help="skip all baselines")
    parser.add_argument("--dense", action="store_true", help="also time full softmax, with labels × batch memory")
    options = parser.parse_args()
    print(
        "| labels | dim | steps | ms a step | validation R@5, % | test R@5, % | peak GiB | command s |\n"
        + "|---" * 8
        + "|"
    )
    sizes = [data_options(labels, options.dim, options.rows) for labels in options.labels]
    ours = [run(data, options.validations) for data in sizes][-1]
    if options.no_softmax:
        return
    torch.set_flush_denormal(True)
    compare_at_equal_time(load_synthetic(**sizes[-1]), ours, options.rates, options.norm)
    if not options.dense:
        return
    shortlist = ours["train/step_seconds"] / ours["train/steps"]
    weight = random_rows(range(options.labels[-1]), options.dim, 1.0, 0)
    steps = {"dense cross-entropy, AdamW": dense_step(weight, BATCH)}
    if hasattr(functional, "linear_cross_entropy"):

        def chunked(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            # By default a chunk would be one row, which is several times slower.
            chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=BATCH // 4, chunking_method=None)
            return functional.linear_cross_entropy(hidden, weight, target, options=chunks)

        steps["linear_cross_entropy, AdamW"] = dense_step(weight, BATCH, chunked)
    for name, seconds in median_seconds(steps, 3).items():
        print(f"{name:40}{1000 * seconds:8.0f} ms {seconds / shortlist:7.1f} × the shortlist's step")


if __name__ == "__main__":
    main()
