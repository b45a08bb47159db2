"""Times one query at a time through `Predictor`: by the index, by exact search, and beside PECOS.

    python scripts/bench_predict.py RUN/model QUERIES [--pecos-train TRAIN]

All run on one thread, and take turns in rounds after a warm-up, so that they meet the same load on the machine.
Each time runs from a raw input to named labels: ours with any second stage, and PECOS's (XR-Linear, default settings,
predict-only mode) with scikit-learn's TF-IDF.
Recall is the index's against exact search, on QUERIES, which should be rows that the run never saw.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Read when the libraries load.

import argparse
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from peers import peer_python

from topk_train import Predictor
from topk_train.data.reading.streams import ReadOptions, read_chunks
from topk_train.inference.index import search_recall

Contender = Callable[[range], list[float]]  # The seconds that each of these queries takes.
ROUNDS = 10
EXACT_QUERIES_PER_ROUND = 5


def ours(predictor: Predictor, queries: list[Any], k: int, exact: bool) -> Contender:
    def run(rows: range) -> list[float]:
        seconds = []
        for row in rows[:EXACT_QUERIES_PER_ROUND] if exact else rows:
            start = time.perf_counter()
            predictor.predict([queries[row]], k, exact=exact)
            seconds.append(time.perf_counter() - start)
        return seconds

    return run


@contextmanager
def pecos(queries: list[Any], train: str) -> Iterator[Contender]:
    command = [peer_python(), Path(__file__).with_name("bench_predict_pecos.py"), train]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask(rows: range) -> list[float]:
            assert peer.stdin and peer.stdout
            print(json.dumps([queries[row] for row in rows]), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline() or "null") or sys.exit("PECOS has failed; see its message above")

        yield ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir")
    parser.add_argument("queries", help="a file in any format that `predict` reads")
    parser.add_argument("--rows", type=int, default=5000, help="how many queries to draw")
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--pecos-train", help="the model's training file, of texts")
    arguments = parser.parse_args()

    predictor, k = Predictor.load(arguments.model_dir), arguments.k
    index, options = predictor.model.index, ReadOptions().for_model(predictor.model.featurizer)
    chunks = read_chunks(arguments.queries, options, need_labels=False)
    queries = [raw for chunk in chunks for raw in chunk.inputs]
    # Files are often sorted by topic, so their first rows are no fair sample.
    queries = random.Random(0).sample(queries, min(arguments.rows, len(queries)))
    hidden = predictor.encode(queries)
    recall = search_recall(index.search(hidden, k)[0], index.search(hidden, k, exact=True)[0])

    contenders = {"index": ours(predictor, queries, k, False), "exact search": ours(predictor, queries, k, True)}
    seconds = defaultdict(list)
    with ExitStack() as stack:
        if arguments.pecos_train:
            contenders["TF-IDF and PECOS"] = stack.enter_context(pecos(queries, arguments.pecos_train))
        for run in contenders.values():
            run(range(min(len(queries), 100)))
        for turn in range(min(ROUNDS, len(queries))):
            for name, run in contenders.items():
                seconds[name] += run(range(turn, len(queries), ROUNDS))

    print(f"{index.description}\nrecall@{k} on {len(queries):,} queries: {recall:.4f}\n")
    print("| one query | median ms | p99 ms | median ÷ the index's |\n|---|---|---|---|")
    for name, times in seconds.items():
        median, p99 = np.percentile(times, [50, 99])
        print(f"| {name} | {1000 * median:.3f} | {1000 * p99:.3f} | {median / np.median(seconds['index']):.2f} |")


if __name__ == "__main__":
    main()
