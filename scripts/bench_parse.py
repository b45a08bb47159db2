"""Times our reader of Extreme Classification Repository text against scikit-learn's svmlight loader.

    python scripts/bench_parse.py [--rows 50000] [--repeats 3]

Both read the same rows from the page cache into arrays, on one thread: once at `--rows`, once at ten times that.
Our time includes telling the format and checking every id. Each time is the best of the repeats, after a warm-up;
the first use in a process, which loads numba and our compiled kernel, is reported by itself.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from topk_train.data.assembly import gather
from topk_train.data.chunk import Chunk, SparseRows
from topk_train.data.reading.streams import read_chunks

NUM_FEATURES, NUM_LABELS = 200_000, 100_000
FEATURES_PER_ROW, LABELS_PER_ROW = 50, 4


def random_lines(num_rows: int) -> str:
    rng = np.random.default_rng(0)

    def ascending(count: int, limit: int) -> list[int]:
        return np.cumsum(rng.integers(1, limit // count, count)).tolist()

    lines = []
    for _ in range(num_rows):
        pairs = zip(ascending(FEATURES_PER_ROW, NUM_FEATURES), rng.random(FEATURES_PER_ROW).tolist(), strict=True)
        labels = ",".join(map(str, ascending(LABELS_PER_ROW, NUM_LABELS)))
        lines.append(f"{labels} {' '.join(f'{feature}:{value:.6f}' for feature, value in pairs)}\n")
    return "".join(lines)


def read_ours(path: Path) -> Chunk:
    return gather((path, chunk) for chunk in read_chunks(path, chunk_rows=10**9))


def read_theirs(path: Path) -> Any:
    with path.open("rb") as file:
        file.readline()  # The loader does not know the header.
        return load_svmlight_file(file, n_features=NUM_FEATURES, multilabel=True, zero_based=True, dtype=np.float32)


def best_time(read: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = read()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def check_equal(ours: Chunk, features: Any, labels: list[tuple[float, ...]]) -> None:
    assert isinstance(ours.inputs, SparseRows)
    np.testing.assert_array_equal(ours.inputs.rows.offsets, features.indptr)
    np.testing.assert_array_equal(ours.inputs.rows.ids, features.indices)
    np.testing.assert_array_equal(ours.inputs.rows.values, features.data)
    np.testing.assert_array_equal(ours.labels.rows.ids, np.ravel(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    lines, our_times = random_lines(arguments.rows), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.txt"
        for copies in (1, 10):
            num_rows = copies * arguments.rows
            path.write_text(f"{num_rows} {NUM_FEATURES} {NUM_LABELS}\n" + lines * copies)
            if copies == 1:
                print(f"First use in this process: {best_time(partial(read_ours, path), 1)[0]:.2f} s\n")
                print("| rows | MB | topk_train, s | scikit-learn, s | speed-up |\n|---|---|---|---|---|")
            our_time, ours = best_time(partial(read_ours, path), arguments.repeats)
            their_time, theirs = best_time(partial(read_theirs, path), arguments.repeats)
            check_equal(ours, *theirs)
            our_times.append(our_time)
            megabytes, speed_up = path.stat().st_size / 1e6, their_time / our_time
            print(f"| {num_rows:,} | {megabytes:.0f} | {our_time:.2f} | {their_time:.2f} | {speed_up:.1f}× |")
    print(f"\nTen times the rows took {our_times[1] / our_times[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
