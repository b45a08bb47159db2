"""Trains a few steps on sharded labels, exports the model with its index, and watches each process's own memory.

    python scripts/check_large_export.py [--labels 10000000] [--dim 64] [--ranks 4] [KEY=VALUE ...]

A process's own memory is its anonymous and shared resident pages, read from /proc (so on Linux) 50 times a second for
the whole command. Pages of mapped files do not count, since the kernel drops them when memory is short. The check
fails unless every process stays under the size of the float32 head, and the saved model answers.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from topk_train import Predictor

GIB = 2**30


def own_bytes(pid: int) -> dict[int, int]:
    """The own memory of a process and of each of its descendants, by process id."""
    found = {}
    with suppress(OSError):  # A process may end while it is read.
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        found[pid] = 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                found |= own_bytes(int(child))
    return found


def peaks_of(command: list[str]) -> dict[int, int]:
    """Run the command, and return the most own memory that each of its processes had."""
    peaks: dict[int, int] = {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            for pid, size in own_bytes(process.pid).items():
                peaks[pid] = max(size, peaks.get(pid, 0))
            time.sleep(0.02)
    if process.returncode:
        sys.exit("the run has failed; see its message above")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--labels", type=int, default=10_000_000)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", default=".", help="where the run's files go for its duration; not a RAM disk")
    parser.add_argument("overrides", nargs="*", help="further settings, such as table_bits=32")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        settings = {
            **{"data": "synthetic", "data.num_labels": arguments.labels, "data.dim": arguments.dim - 1},  # And a bias.
            **{"data.train_rows": 64, "data.val_rows": 16, "data.test_rows": 16, "data.batch_size": 32},
            **{"model": "linear", "head": "fused", "trainer.max_epochs": 1, "rerank": "none", "device": "cpu"},
            **{"strategy": "sharded", "trainer.devices": arguments.ranks, "output_dir": Path(folder, "run")},
            # After two steps the vectors are nearly random, so no index is good. This one is there for its memory.
            **{"callbacks.retrieval.kind": "ivfpq", "callbacks.retrieval.recall_target": 0.1},
        }
        overrides = [*(f"{key}={value}" for key, value in settings.items()), *arguments.overrides]
        peaks = peaks_of([sys.executable, "-m", "topk_train", *overrides])
        predictor = Predictor.load(Path(folder, "run", "model"))
        (found,) = predictor.predict(np.ones((1, arguments.dim - 1)))
        saved = sum(path.stat().st_size for path in Path(folder, "run", "model").rglob("*"))

    head = 4 * predictor.num_labels * predictor.model.row_encoder.dim
    print(f"\n{predictor.model.index.description}; a query gives {found.labels}")
    print(f"The head takes {head / GIB:.2f} GiB, and the saved model {saved / GIB:.2f} GiB.\n")
    print("| process | peak own GiB | ÷ the head |\n|---|---|---|")
    for pid, peak in sorted(peaks.items(), key=lambda item: -item[1])[: arguments.ranks]:
        print(f"| {pid} | {peak / GIB:.2f} | {peak / head:.2f} |")
    if max(peaks.values()) >= head:
        sys.exit("a process had as much memory of its own as the whole head takes")


if __name__ == "__main__":
    main()
