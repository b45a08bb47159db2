"""Test accuracy of the default command on ten real sets: as served, of the first stage alone, and of the baseline.

DATA holds a folder for each set. Each result is added to OUTPUT/results.json as it comes, so an interrupted run
continues. A run is known by its set and its overrides; delete the file to measure changed code.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from topk_train.atomic import write_text

WITH_VALIDATION = {"train": "train.jsonl.xz", "val": "val.jsonl.xz", "test": "test.jsonl.xz"}
WORDNET = {"train": "train.jsonl.gz", "test": "test.jsonl.gz"}
XMC = {"train": "train.xmc.txt.gz", "test": "test.xmc.txt.gz"}
LABEL_TEXTS = {"label_texts": "label_texts.tsv"}
SETS = {
    "tib-en": WITH_VALIDATION | LABEL_TEXTS,
    "wordnet-hypernym": WORDNET | LABEL_TEXTS,
    "stackexchange": WITH_VALIDATION | LABEL_TEXTS,
    "finna": WITH_VALIDATION | LABEL_TEXTS,
    "codiesp": WITH_VALIDATION,
    "yeast": {"train": "train.txt.xz", "test": "test.txt.xz"},
    "cooking": {"train": "cooking.train", "test": "cooking.valid"},
    "bibtex": XMC,
    "delicious": XMC,
    "wordnet-related": WORDNET,  # Its links are symmetric, so label texts would give the answers away.
}
COLUMNS = ("set", "served", "first stage", "baseline", "seconds", "CPU seconds", "second stage, s", "model MB")


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(folder: Path, files: dict[str, str], overrides: list[str]) -> dict[str, Any]:
    """Run the whole command, with an empty cache of datasets, and return its metrics with its cost."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "run"
        settings = [f"data.{key}={json.dumps(str(folder / name))}" for key, name in files.items()]
        command = [sys.executable, "-m", "topk_train", "data=files", *settings, f"output_dir={output}", *overrides]
        started, cpu_before = time.perf_counter(), children_cpu_seconds()
        done = subprocess.run(command, env=os.environ | {"TOPK_TRAIN_DATA": scratch}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{folder.name} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        return {
            "seconds": time.perf_counter() - started,
            "cpu_seconds": children_cpu_seconds() - cpu_before,
            "model_bytes": sum(path.stat().st_size for path in (output / "model").rglob("*") if path.is_file()),
            "metrics": json.loads((output / "metrics.json").read_text()),
        }


def table_row(name: str, result: dict[str, Any]) -> str:
    metrics = result["metrics"]

    def accuracy(prefix: str) -> str:
        keys = [f"test/{prefix}p@1", f"test/{prefix}r@5"]
        return " / ".join(f"{100 * metrics[key]:.1f}" for key in keys) if keys[0] in metrics else ""

    second_stage = metrics.get("train/second_stage_seconds")
    cells = [name, accuracy(""), accuracy("first_stage_") or "the same", accuracy("baseline_")]
    cells += [f"{result['seconds']:.0f}", f"{result['cpu_seconds']:.0f}", f"{second_stage:.0f}" if second_stage else ""]
    return "| " + " | ".join([*cells, f"{result['model_bytes'] / 1e6:,.1f}"]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output", type=Path, default=Path("outputs/bench_accuracy"))
    parser.add_argument("--overrides", nargs="*", default=[], metavar="KEY=VALUE", help="for every run")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    ledger = options.output / "results.json"
    results = json.loads(ledger.read_text()) if ledger.exists() else {}

    print("Test P@1 / R@5, in percent.\n\n| " + " | ".join(COLUMNS) + " |\n|---" + "|---:" * (len(COLUMNS) - 1) + "|")
    for name in options.sets:
        key = " ".join([name, *options.overrides])
        if key not in results:
            results[key] = run(options.data.resolve() / name, SETS[name], options.overrides)
            write_text(ledger, json.dumps(results, indent=1) + "\n")
        print(table_row(name, results[key]), flush=True)


if __name__ == "__main__":
    main()
