"""Times the text featuriser beside scikit-learn's TF-IDF: fitting, a batch of test rows, and lone rows.

    python scripts/bench_text.py TRAIN_FILE TEST_FILE

Ours runs with its defaults, so it also counts pieces of words and mends typos. scikit-learn counts plain words.
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

from sklearn.feature_extraction.text import TfidfVectorizer

from topk_train.data.assembly import FeatureOptions
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.machine import usable_cores
from topk_train.data.reading.streams import read_chunks
from topk_train.data.texts import Texts

LONE_ROWS = 2000


def measure(name: str, fit: Callable[[], Any], test: Sequence[str]) -> list[float]:
    started = time.perf_counter()
    featurizer = fit()
    fitted = time.perf_counter()
    featurizer.transform(test)
    transformed = time.perf_counter()
    first, *rows = test[: LONE_ROWS + 1]
    featurizer.transform([first])  # This builds the dictionaries.
    ready = time.perf_counter()
    for row in rows:
        featurizer.transform([row])
    times = [fitted - started, transformed - fitted, (time.perf_counter() - ready) / len(rows)]
    print(f"{name:20} fit {times[0]:5.2f} s, test rows {times[1]:5.2f} s, a lone row {1000 * times[2]:.3f} ms")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    arguments = parser.parse_args()
    train, test = (
        [text for chunk in read_chunks(path) for text in chunk.inputs] for path in (arguments.train, arguments.test)
    )
    stored, options = Texts.of(train), FeatureOptions().for_text()
    theirs = measure("scikit-learn", lambda: TfidfVectorizer(sublinear_tf=True).fit(train), test)
    for threads in sorted({1, usable_cores()}):
        with patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
            ours = measure(f"ours, {threads} threads", lambda: TextFeaturizer.fit(stored, **options), test)
        print("  as a share of scikit-learn's:", ", ".join(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True)))


if __name__ == "__main__":
    main()
