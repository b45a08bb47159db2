"""Accuracy against the time of the whole command: topk_train beside its peers, from the same raw files to test answers.

DATA holds a folder for each set of benchmark_sets.py. The methods take turns, and each figure is the median of the
repeats. Results are added to OUTPUT/results.json as they come, so an interrupted run continues; delete that file to
measure changed code.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_sets import LARGE_SETS, SETS, files_of
from peers import peer_python

from topk_train.atomic import write_text
from topk_train.data.rows import offsets_of
from topk_train.metrics import RankingMetrics
from topk_train.ragged import Ragged

OURS = "topk_train"
COLUMNS = ("set", "method", "P@1 / R@5", "first stage", "baseline", "command, s", "CPU s", "training, s", "model MB")


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost_of(command: list[Any], threads: int, model: Path) -> dict[str, float]:
    """Run a command, with an empty cache of datasets, and return its time and the size of its model."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TOPK_TRAIN_DATA": str(model.parent.parent)}
    start, cpu_before = time.perf_counter(), children_cpu_seconds()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    times = {"wall": time.perf_counter() - start, "cpu": children_cpu_seconds() - cpu_before}
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return times | {"megabytes": sum(path.stat().st_size for path in model.rglob("*") if path.is_file()) / 1e6}


def run_peer(peer: str, files: dict[str, str], threads: int, folder: Path) -> dict[str, float]:
    folder.mkdir()
    command = [peer_python(), Path(__file__).with_name("run_peer.py"), peer, files["train"], files["test"], folder]
    cost, saved = cost_of([*command, str(threads)], threads, folder / "model"), np.load(folder / "answers.npz")
    metrics = RankingMetrics([1, 5], np.ones(max(saved["true"].max(), saved["ids"].max()) + 1))
    metrics.update(saved["ids"], Ragged(offsets_of(saved["lengths"]), saved["true"].astype(np.int32)))
    return cost | {"training": float(saved["seconds"])} | {name: metrics.compute()[name] for name in ("p@1", "r@5")}


def run_ours(overrides: list[str], files: dict[str, str], threads: int, folder: Path) -> dict[str, float]:
    settings = [f"data.{key}={json.dumps(path)}" for key, path in files.items()]
    command = [sys.executable, "-m", OURS, "data=files", *settings, f"output_dir={folder}", *overrides]
    cost, metrics = cost_of(command, threads, folder / "model"), json.loads((folder / "metrics.json").read_text())
    figures = {key.removeprefix("test/"): value for key, value in metrics.items() if key.startswith(("test/", "val/"))}
    return cost | {"training": metrics["train/step_seconds"]} | figures


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs if key in run) for key in runs[0]}


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = ["| " + " | ".join(COLUMNS) + " |", "|---|---" + "|---:" * (len(COLUMNS) - 2) + "|"]
    for name, methods in results.items():
        for method, row in methods.items():
            accuracies = [
                f"{100 * row[f'{prefix}p@1']:.1f} / {100 * row[f'{prefix}r@5']:.1f}" if f"{prefix}p@1" in row else ""
                for prefix in ("", "first_stage_", "baseline_")
            ]
            costs = [f"{row[key]:.1f}" for key in ("wall", "cpu", "training", "megabytes")]
            lines.append("| " + " | ".join([name, method, *accuracies, *costs]) + " |")
    return "\n".join(lines)


def plot(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (shown := [name for name in LARGE_SETS if name in results]):
        return
    figure, legend = Figure(figsize=(2.9 * len(shown), 3.4), layout="constrained"), {}
    peers = sorted({method for name in shown for method in results[name] if not method.startswith(OURS)})
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        points = {method: (row["wall"], 100 * row["r@5"]) for method, row in results[name].items()}
        ours = sorted(point for method, point in points.items() if method == OURS or "effort=" in method)
        if ours:
            legend[f"{OURS}, by effort"] = axes.plot(*zip(*ours, strict=True), "o-", color="C0")[0]
        for number, (peer, marker) in enumerate(zip(peers, itertools.cycle("s^Dvx+"), strict=False), 1):
            if peer in points:
                legend[peer] = axes.plot(*points[peer], marker, color=f"C{number}")[0]
        axes.set(title=name, xlabel="seconds of the whole command", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.supylabel("test R@5, %", fontsize="medium")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output", type=Path, default=Path("outputs/peers"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--peers", nargs="*", default=["omikuji", "pecos"], help="see run_peer.py")
    parser.add_argument("--also", nargs="*", default=[], help="further runs of ours, each a string of overrides")
    parser.add_argument("--no-default", action="store_true", help="leave out our run with the defaults")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    ledger = options.output / "results.json"
    results = json.loads(ledger.read_text()) if ledger.exists() else {}
    wanted = [*options.peers, *([] if options.no_default else [OURS]), *(f"{OURS} {extra}" for extra in options.also)]
    for name, repeat, method in itertools.product(options.sets, range(options.repeats), wanted):
        if len(results.get(name, {}).get(method, [])) <= repeat:
            with tempfile.TemporaryDirectory() as scratch:
                job = (files_of(options.data, name), options.threads, Path(scratch) / "run")
                figures = run_ours(method.split()[1:], *job) if method.startswith(OURS) else run_peer(method, *job)
            results.setdefault(name, {}).setdefault(method, []).append(figures)
            print(f"{name}, {method}: {figures['wall']:.1f} s", file=sys.stderr)
            write_text(ledger, json.dumps(results, indent=1))
    summary = {name: {method: medians(runs) for method, runs in methods.items()} for name, methods in results.items()}
    plot(summary, options.output / "accuracy_against_time.png")
    print(table(summary))


if __name__ == "__main__":
    main()
