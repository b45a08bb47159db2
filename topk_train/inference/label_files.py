"""The files of a saved model that describe its labels: their vectors, counts, names, texts and subsets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from topk_train.inference.label_names import LabelNames, write_label_names
from topk_train.inference.mapped_arrays import map_arrays, write_arrays
from topk_train.inference.tables import VectorTable, table_arrays, table_from

LABELS_FILE, NAMES_FILE, TEXTS_FILE = "labels.safetensors", "label_names.jsonl", "label_texts.jsonl"
SUBSET_PREFIX = "subset."


class Labels(NamedTuple):
    """What `SavedModel` holds under the same names, with `label_` before all but `subsets`."""

    vectors: VectorTable
    counts: np.ndarray
    names: Sequence[str] | None
    texts: Sequence[str] | None
    subsets: Mapping[str, np.ndarray]


def write_labels(folder: Path, labels: Labels) -> None:
    """Write the files into `folder`."""
    arrays = {**table_arrays("vectors", labels.vectors), "counts": np.asarray(labels.counts, np.int64)}
    if labels.names is not None:
        arrays["name_offsets"] = write_label_names(folder / NAMES_FILE, labels.names)
    if labels.texts is not None:
        arrays["text_offsets"] = write_label_names(folder / TEXTS_FILE, labels.texts)
    arrays |= {SUBSET_PREFIX + name: np.asarray(ids, np.int64) for name, ids in sorted(labels.subsets.items())}
    write_arrays(folder / LABELS_FILE, arrays)


def read_labels(folder: Path, dim: int) -> Labels:
    """Map what `write_labels` wrote. Raises `ValueError` if the files disagree, or the vectors' size is not `dim`."""
    arrays = map_arrays(folder / LABELS_FILE)
    labels = Labels(
        table_from(arrays, "vectors", dim),
        arrays["counts"],
        LabelNames(folder / NAMES_FILE, arrays["name_offsets"]) if "name_offsets" in arrays else None,
        LabelNames(folder / TEXTS_FILE, arrays["text_offsets"]) if "text_offsets" in arrays else None,
        {key.removeprefix(SUBSET_PREFIX): ids for key, ids in arrays.items() if key.startswith(SUBSET_PREFIX)},
    )
    if any(
        part is not None and len(part) != len(labels.vectors) for part in (labels.counts, labels.names, labels.texts)
    ):
        raise ValueError("its label vectors, counts, names and texts differ in size")
    return labels
