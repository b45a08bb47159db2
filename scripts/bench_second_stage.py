"""Time and memory of the second stage's sources as the training rows and the labels grow, on generated texts.

Words follow Zipf's law. A label's name is one or two words, and a row mentions the name of its first label.
The first stage is left out: its candidates are random. Each size runs in a process of its own, on one thread.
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

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.rows import count_entries, inverse_document_frequency, weigh
from topk_train.data.texts import Texts
from topk_train.models.reranking.pool import ROWS_PER_PASS, FirstStageOutput, first_stage_candidates, gather_pool
from topk_train.models.reranking.reranker import build_sources
from topk_train.models.reranking.source import RowContent
from topk_train.ragged import Ragged

SIZES = ("100000,10000", "1000000,10000", "1000000,1000000")
VOCABULARY, WORDS_PER_ROW, LABELS_PER_ROW, QUERIES = 300_000, 20, 3, 1024
COLUMNS = ("rows", "labels", "build CPU s", "size MB", "peak MB added", "ms a row, batched", "ms a lone row")


def zipf(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Ids under `count`, each about as likely as 1 / (id + 1)."""
    return (np.exp(rng.random(shape, np.float32) * np.log(count + 1)) - 1).astype(np.int32).clip(0, count - 1)


def generate(rows: int, labels: int) -> Dataset:
    rng = np.random.default_rng(0)
    letters = np.frombuffer(b"eeeettaaooiinnsshrrdlcumwfgypbvk", np.uint8)
    spelling = np.column_stack([rng.choice(letters, (VOCABULARY, 7)), np.full(VOCABULARY, ord(" "), np.uint8)])
    name_words = rng.integers(VOCABULARY, size=(labels, 2))
    name_words[::2, 1] = name_words[::2, 0]
    names = [" ".join(dict.fromkeys(spelling[pair].tobytes().decode().split())) for pair in name_words]

    def split(count: int) -> Split:
        true, words = zipf(rng, labels, (count, LABELS_PER_ROW)), zipf(rng, VOCABULARY, (count, WORDS_PER_ROW))
        words[:, :2] = name_words[true[:, 0]]
        bags = count_entries(np.repeat(np.arange(count), WORDS_PER_ROW), words.ravel(), count)
        bags = weigh(bags, inverse_document_frequency(np.bincount(bags.ids, minlength=VOCABULARY), count))
        texts = Texts(np.arange(count + 1) * WORDS_PER_ROW * spelling.shape[1], spelling[words].ravel())
        row_labels = count_entries(np.repeat(np.arange(count), LABELS_PER_ROW), true.ravel(), count)
        return Split(Features(bags), Ragged(row_labels.offsets, row_labels.ids), texts=texts)

    return Dataset("text", split(rows), split(QUERIES), None, labels, VOCABULARY, None, "", label_texts=names)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def measure(rows: int, labels: int) -> list[float]:
    dataset, rng = generate(rows, labels), np.random.default_rng(1)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak that generating the data reached.
    before, started = resident_megabytes(), time.process_time()
    sources = build_sources(dataset)
    build_seconds = time.process_time() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    with tempfile.TemporaryDirectory() as scratch:
        for source in sources:
            (Path(scratch) / source.kind).mkdir()
            source.save(Path(scratch) / source.kind)
        size = sum(path.stat().st_size for path in Path(scratch).rglob("*.npy"))

    vectors, hidden = rng.random((labels, 8), np.float32), rng.random((QUERIES, 8), np.float32)
    top_ids = zipf(rng, labels, (QUERIES, first_stage_candidates(5)))
    content, milliseconds = RowContent(dataset.val.features.bags, dataset.val.texts), []
    counts = dataset.label_counts
    for batch in (ROWS_PER_PASS, 1):
        started = time.process_time()
        for part in np.arange(QUERIES).reshape(-1, batch):
            gather_pool(FirstStageOutput(hidden[part], top_ids[part], vectors, counts), content.take(part), sources)
        milliseconds.append(1000 * (time.process_time() - started) / QUERIES)
    return [rows, labels, build_seconds, size / 1e6, int(peak.split()[1]) * 1024 / 1e6 - before, *milliseconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="ROWS,LABELS")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        print(json.dumps(measure(*map(int, options.sizes[0].split(",")))))
        return
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---:" * len(COLUMNS) + "|", flush=True)
    for size in options.sizes:
        command = [sys.executable, __file__, size, "--in-process"]
        figures = json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
        print("| {:,} | {:,} | {:.1f} | {:.0f} | {:.0f} | {:.2f} | {:.2f} |".format(*figures), flush=True)


if __name__ == "__main__":
    main()
