"""Accuracy against time: topk_train with its defaults beside omikuji, PECOS and napkinXC, on the same files and cores.

DATA holds a folder for each set, with train.xmc.txt.gz and test.xmc.txt.gz, or fastText's NAME.train and NAME.valid.
The methods take turns, and each figure is the median of the repeats.
Results are added to OUTPUT/results.json as they come, so an interrupted run continues.
"""

import argparse
import gzip
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from peers import peer_python

from topk_train.data.dataset import Dataset, Split
from topk_train.data.files import load_files
from topk_train.metrics import RankingMetrics, propensity_weights
from topk_train.ragged import Ragged

METRICS = ("p@1", "p@5", "r@5", "psp@5")
PEERS = ("omikuji", "pecos", "napkinxc")
SLOW_PEERS = ("bonsai", "linearsvc")  # They run only when --peers names them.
SETS = ("wordnet-hypernym", "wordnet-related", "cooking", "bibtex", "delicious")


def write_sparse(path: Path, parts: list[Split], dataset: Dataset, labels: int) -> None:
    with path.open("w") as file:
        file.write(f"{sum(map(len, parts))} {dataset.num_features} {labels}\n")
        for part in parts:
            bags: Any = part.features.bags
            for row in range(len(part)):
                pairs = sorted(zip(bags.row(row), bags.values[bags.offsets[row] :], strict=False))
                fields = [",".join(map(str, sorted(part.labels.row(row)))), *(f"{i}:{x:.6f}" for i, x in pairs)]
                file.write(" ".join(fields) + "\n")


def prepare(folder: Path, scratch: Path) -> tuple[list[Path], list[Path]]:
    """The training and test files for us and for the peers. They read no text, so they get our TF-IDF of it."""
    plain = [scratch / "train.txt", scratch / "test.txt"]
    if (folder / "train.xmc.txt.gz").exists():
        for path in plain:
            path.write_bytes(gzip.decompress((folder / f"{path.stem}.xmc.txt.gz").read_bytes()))
        return plain, plain
    texts = [folder / f"{folder.name}.train", folder / f"{folder.name}.valid"]
    plain_words = {"word_pieces": False, "fold_marks": False, "mend_typos": False, "start_weight": 0}
    dataset = load_files(str(texts[0]), str(texts[1]), cache=False, **plain_words)
    labels = max(dataset.num_labels, int(dataset.val.labels.ids.max()) + 1)
    for path, part in zip(plain, (dataset.train, dataset.val), strict=True):
        write_sparse(path, [part], dataset, labels)
    return texts, plain


def true_labels(path: Path) -> tuple[Ragged, int]:
    header, *lines = path.read_text().splitlines()
    rows = [[int(label) for label in line.partition(" ")[0].split(",") if label] for line in lines]
    return Ragged.from_lists(rows), int(header.split()[2])


def timed(command: list[Any], threads: int, scratch: Path) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "TOPK_TRAIN_DATA": str(scratch)}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.perf_counter() - start


def run_peer(peer: str, files: list[Path], threads: int, scratch: Path) -> dict[str, float]:
    output = scratch / "peer.npz"
    command = [peer_python(), Path(__file__).with_name("run_peer.py"), peer, *files, output, str(threads)]
    wall, saved = timed(command, threads, scratch), np.load(output)
    (train, labels), (test, _) = map(true_labels, files)
    metrics = RankingMetrics([1, 5], propensity_weights(np.bincount(train.ids, minlength=labels), len(train)))
    metrics.update(saved["ids"], test)
    return {"seconds": float(saved["seconds"]), "wall": wall} | {name: metrics.compute()[name] for name in METRICS}


def run_ours(overrides: list[str], files: list[Path], threads: int, scratch: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"data.train={files[0]}", f"data.test={files[1]}", f"output_dir={folder}"]
        command = [sys.executable, "-m", "topk_train", "data=files", "data.cache=false", *paths, *overrides]
        wall = timed(command, threads, scratch)
        metrics = json.loads(Path(folder, "metrics.json").read_text())
    times = {"seconds": metrics["train/step_seconds"], "with_validation": metrics["train/seconds"], "wall": wall}
    return times | {name: metrics[f"test/{name}"] for name in METRICS}


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = [
        "| set | method | P@1 | P@5 | R@5 | PSP@5 | training s | with validation s | command s |",
        "|---" * 9 + "|",
    ]
    for name, methods in results.items():
        for method, row in methods.items():
            times = [f"{row[key]:.1f}" if key in row else "" for key in ("seconds", "with_validation", "wall")]
            lines.append(f"| {' | '.join([name, method, *(f'{100 * row[key]:.1f}' for key in METRICS), *times])} |")
    return "\n".join(lines)


def plot(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {name: methods for name, methods in results.items() if sum("topk_train" in key for key in methods) > 1}
    if not shown:
        return
    figure = Figure(figsize=(4.8 * len(shown), 3.6), layout="constrained")
    for axes, (name, methods) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown.items(), strict=True):
        points = {method: (row["seconds"], 100 * row["r@5"]) for method, row in methods.items()}
        ours = sorted(point for method, point in points.items() if method == "topk_train" or "max_epochs" in method)
        axes.plot(*zip(*ours, strict=True), "o-", label="topk_train, by epoch budget")
        for method, marker in zip(PEERS, "s^D", strict=True):
            if method in points:
                axes.plot(*points[method], marker, label=method)
        axes.set(title=name, xlabel="training seconds", ylabel="test R@5, %", xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=1 + len(PEERS))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/peers"))
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--also", nargs="*", default=[], help="further runs of ours, each a string of overrides")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    ledger = options.output / "results.json"
    results = json.loads(ledger.read_text()) if ledger.exists() else {}
    for name in options.sets:
        with tempfile.TemporaryDirectory() as folder:
            scratch, methods = Path(folder), results.setdefault(name, {})
            ours, theirs = prepare(options.data / name, scratch)
            wanted = [*options.peers, *(f"topk_train {extra}".strip() for extra in [*options.also, ""])]
            for repeat, method in itertools.product(range(options.repeats), wanted):
                if len(methods.get(method, [])) <= repeat:
                    figures = (
                        run_peer(method, theirs, options.threads, scratch)
                        if method in PEERS + SLOW_PEERS
                        else run_ours(method.split()[1:], ours, options.threads, scratch)
                    )
                    methods.setdefault(method, []).append(figures)
                    print(name, method, figures, file=sys.stderr)
                    ledger.write_text(json.dumps(results, indent=1))
    summary = {name: {method: medians(runs) for method, runs in methods.items()} for name, methods in results.items()}
    plot(summary, options.output / "accuracy_against_time.png")
    print(table(summary))


if __name__ == "__main__":
    main()
