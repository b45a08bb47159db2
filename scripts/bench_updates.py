"""Updates in a row with `init_from`, beside the first model and one trained anew on all the rows so far.

DATA is as for bench_peers.py. Ten labels of middling frequency are kept out of the first rows, and each update brings
the rows of one of them, with other rows. "New labels" is the share of the test rows' true labels that are among the
best 5, of those labels that the first model has no row of and the updates have. Every model passes through its folder.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import yaml

from topk_train import Predictor, from_arrays
from topk_train.data.reading.label_files import read_label_texts
from topk_train.data.reading.streams import read_chunks
from topk_train.training.config import TrainConfig
from topk_train.training.continuation import data_start
from topk_train.training.fit import fit

K = 5
LATE_LABELS = 10
FILES = {"cooking": ("cooking.train", "cooking.valid"), "bibtex": ("train.xmc.txt.gz", "test.xmc.txt.gz")}
Rows = list[tuple[object, list[str]]]


def read(path: Path) -> Rows:
    return [row for chunk in read_chunks(path) for row in zip(chunk.inputs, chunk.labels, strict=True)]


def in_order_of_arrival(rows: Rows, first: int, updates: int, size: int) -> list[Rows]:
    """The first model's rows, and then those of each update."""
    rows = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))[: first + updates * size]]
    counts = Counter(label for _, labels in rows for label in labels)
    late = [label for label, count in counts.most_common() if count <= size // LATE_LABELS][:LATE_LABELS]
    parts, others = [[] for _ in range(updates)], []
    for row in rows:
        places = [place for place, label in enumerate(late) if label in row[1]]
        (parts[max(places) % updates] if places else others).append(row)
    for part in parts:
        part += [others.pop() for _ in range(size - len(part))]
    return [others, *parts]


def train(rows: Rows, texts: dict[str, str] | None, options: dict, folder: Path) -> float:
    """Train and save a model, and return the CPU seconds. A label's text comes with its first row."""
    started, (inputs, labels) = time.process_time(), map(list, zip(*rows, strict=True))
    config = TrainConfig.from_options({"k": K, "trainer.enable_progress_bar": False, **options})
    texts = texts and {label: texts.get(label, label) for row in labels for label in row}
    fit(config, from_arrays(inputs, labels, label_texts=texts, start=data_start(config))).save(folder)
    return time.process_time() - started


def figures(folder: Path, test: Rows, new_labels: set[str]) -> str:
    answers = Predictor.load(folder).predict([row[0] for row in test], K, probabilities=True)
    pairs = [(set(labels), answer.labels) for (_, labels), answer in zip(test, answers, strict=True)]
    recall = np.mean([len(true.intersection(shown)) / max(1, len(true)) for true, shown in pairs])
    found_new = [label in shown for true, shown in pairs for label in true & new_labels]
    precision = np.mean([label in true for true, shown in pairs for label in shown])
    probability = np.mean([answer.probabilities for answer in answers])
    return f"{100 * recall:.1f} | {100 * np.mean(found_new):.1f} | {100 * precision:.1f} / {100 * probability:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", default=["tib-en", "stackexchange"])
    parser.add_argument("--first", type=int, default=12_000, help="the first model's rows")
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--size", type=int, default=500, help="the rows of an update")
    parser.add_argument("--on", choices=["val", "test"], default="test", help="the file to measure on")
    parser.add_argument("--options", type=yaml.safe_load, default={}, help="for every run, as '{rerank: none}'")
    arguments = parser.parse_args()

    print("| Set | Model | R@5 | New labels | P@5 / mean probability | CPU s |\n|---|---|---|---|---|---|")
    for name in arguments.sets:
        folder, texts = arguments.data / name, None
        rows, test = (read(folder / file) for file in FILES.get(name, ("train.jsonl.xz", f"{arguments.on}.jsonl.xz")))
        if (folder / "label_texts.tsv").exists():
            listed = read_label_texts(str(folder / "label_texts.tsv"), None)
            texts = dict(zip(listed.names, listed.texts, strict=True))
        parts = in_order_of_arrival(rows, arguments.first, arguments.updates, arguments.size)
        everything = [row for part in parts for row in part]
        new_labels = {label for row in everything for label in row[1]} - {label for row in parts[0] for label in row[1]}
        with tempfile.TemporaryDirectory() as scratch:
            start = None
            for number, part in enumerate([*parts, everything]):
                title = "first" if number == 0 else "anew" if part is everything else f"update {number}"
                options = arguments.options | ({} if part is everything else {"init_from": start})
                start = Path(scratch, str(number))
                seconds = train(part, texts, options, start)
                print(f"| {name} | {title} | {figures(start, test, new_labels)} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
