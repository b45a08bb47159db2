"""Checks the defaults on validation rows: what each rule adds, and whether it would be chosen without a set.

DATA is as for bench_peers.py, and no test file is read. A variant changes one rule. A run's score is the mean of its
P@1 and R@5. For each set in turn, the other sets choose between the default and each variant by their mean score, and
the set that was left out shows what that choice gains or loses. Results are added to OUTPUT/results.json as they come.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_sets import SETS, files_of

from topk_train import TrainConfig, fit
from topk_train.atomic import write_text

DEFAULT = "defaults"
VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "no pieces of words": {"data.word_pieces": False},
    "no weight on the start": {"data.start_weight": 0},
    "no folding or mended typos": {"data.fold_marks": False, "data.mend_typos": False},
    "no bias": {"model.bias": False},
    "plain Lk": {"loss": "lk"},
    "dimension 128, 2 epochs": {"model.dim": 128, "trainer.max_epochs": 2},
}
SPARSE_SETS = ("bibtex", "delicious", "yeast")  # The options for text change nothing there.
STAGES = ("", "first_stage_")


def scores_of(files: dict[str, str], options: dict[str, Any]) -> list[float]:
    """The score of the served model, and of its first stage."""
    paths = {f"data.{key}": path for key, path in files.items() if key != "test"}
    # The usual twentieth of a small set is too few rows to compare by.
    split = {} if "val" in files else {"data.val_fraction": 0.2, "data.val_max_rows": 3000}
    settings = {"data": "files", "trainer.enable_progress_bar": False} | paths | split | options
    metrics = fit(TrainConfig.from_options(settings)).metrics
    return [
        50 * sum(metrics.get(f"val/{stage}{name}", metrics[f"val/{name}"]) for name in ("p@1", "r@5"))
        for stage in STAGES
    ]


def report(names: list[str], results: dict[str, list[float]]) -> None:
    variants = list(VARIANTS)[1:]
    defaults = np.array([results[f"{name}: {DEFAULT}"] for name in names])
    scores = [
        [results.get(f"{name}: {variant}", results[f"{name}: {DEFAULT}"]) for name in names] for variant in variants
    ]
    changes = np.array(scores) - defaults
    served, first = changes[..., 0], changes[..., 1]
    wins_without = served.sum(axis=1, keepdims=True) - served > 0
    print("| change | first stage, mean | served, mean | served, range | chosen without a set | and gains there |")
    print("|---|---:|---:|---:|---:|---:|")
    for variant, own_first, own, wins in zip(variants, first, served, wins_without, strict=True):
        figures = f"{own_first.mean():+.1f} | {own.mean():+.1f} | {own.min():+.1f} to {own.max():+.1f}"
        gain = f"{own[wins].mean():+.1f}" if wins.any() else ""
        print(f"| {variant} | {figures} | {wins.sum()} of {len(names)} times | {gain} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output", type=Path, default=Path("outputs/bench_defaults"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    ledger = options.output / "results.json"
    results = json.loads(ledger.read_text()) if ledger.exists() else {}
    for name in options.sets:
        for variant, changes in VARIANTS.items():
            applies = name not in SPARSE_SETS or not any(key.startswith("data.") for key in changes)
            if applies and f"{name}: {variant}" not in results:
                results[f"{name}: {variant}"] = scores_of(files_of(options.data, name), changes)
                write_text(ledger, json.dumps(results, indent=1))
    report(options.sets, results)


if __name__ == "__main__":
    main()
