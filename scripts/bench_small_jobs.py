"""The fixed costs: the README's sample beside the imports alone, and a warm `fit` beside omikuji's training.

DATA is as for bench_peers.py. The contenders take turns, and each figure is the median of the rounds.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from bench_peers import run_peer
from benchmark_sets import files_of
from run_peer import read

from topk_train import TopKClassifier

SAMPLE = Path(__file__).resolve().parent.parent / "data/samples/kitchen.csv"


def seconds_of(arguments: list[str], caches: str) -> float:
    environment, start = os.environ | {"NUMBA_CACHE_DIR": caches, "TOPK_TRAIN_DATA": caches}, time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    cooking, seconds = files_of(options.data, "cooking"), defaultdict(list)
    texts, labels = read(cooking["train"])
    TopKClassifier(options={"effort": "quick", "trainer.enable_progress_bar": False}).fit(texts, labels)  # The warm-up.
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as empty:
            seconds["importing torch and Lightning"].append(seconds_of(["-c", "import pytorch_lightning"], empty))
            sample = ["-m", "topk_train", "data=files", f"data.train={SAMPLE}", "k=3", f"output_dir={empty}/sample"]
            seconds["the sample's command, with empty caches"].append(seconds_of(sample, empty))
            peer = run_peer("omikuji", cooking, os.cpu_count() or 1, Path(empty, "omikuji"))
            seconds["cooking: omikuji's training"].append(peer["training"])
        for effort in ("normal", "quick"):
            start = time.perf_counter()
            TopKClassifier(options={"effort": effort, "trainer.enable_progress_bar": False}).fit(texts, labels)
            seconds[f"cooking: TopKClassifier.fit, effort={effort}"].append(time.perf_counter() - start)
    print("| | seconds |\n|---|---:|")
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times):.2f} |")


if __name__ == "__main__":
    main()
