"""Writes small data files, and reads them back as plain values."""

from pathlib import Path

import numpy as np

from topk_train.data.reading.streams import ReadOptions, read_chunks

SAMPLES = Path(__file__).parents[2] / "data" / "samples"


def write(folder, content, name="rows.txt"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rows_of(path, need_labels=True, **options):
    """(input, labels) for each row."""
    chunks = read_chunks(path, ReadOptions(**options), need_labels=need_labels)
    return [
        (row.tolist() if isinstance(row, np.ndarray) else row, labels)
        for chunk in chunks
        for row, labels in zip(chunk.inputs, chunk.labels, strict=True)
    ]


def lists(ragged):
    return [ragged.row(row).tolist() for row in range(len(ragged))]


def matrix(bags, width):
    dense = np.zeros((len(bags), width))
    dense[np.repeat(np.arange(len(bags)), bags.lengths), bags.ids] = bags.values
    return dense


def named_labels(dataset, split):
    return [[dataset.label_names[label] for label in row] for row in lists(split.labels)]
