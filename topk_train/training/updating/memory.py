"""What a model remembers of its training, in `SavedModel.history`, so that an update can go on from there."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.rows import row_of_each
from topk_train.models.table import Table
from topk_train.ragged import Ragged
from topk_train.training.config import TrainConfig
from topk_train.training.module import TopKModule
from topk_train.training.presets import flatten

LABEL_BITS = 22  # Of a row's key. With the other 42, a new input passes for one of 10⁸ old ones once in 44,000 times.
ROWS_PER_PASS = 4096
LABEL_TABLE = "head.table.weight"
ROOTS_PREFIX = "adagrad."
# An update takes these from the run that trained the model, since its own few rows would suggest others.
KEPT_SETTINGS = ("trainer.max_epochs", "data.batch_size", "optim.tables.", "optim.dense.")


def _input_bytes(split: Split, rows: np.ndarray, is_text: bool) -> Iterator[bytes]:
    if is_text and split.texts is not None:  # A text's features change as the vocabulary grows.
        yield from (text.encode(errors="replace") for text in split.texts[int(rows[0]) : int(rows[-1]) + 1])
        return
    features = split.features.take(rows)
    if (bags := features.bags) is None:
        assert features.dense is not None
        yield from (row.tobytes() for row in features.dense)
        return
    for start, stop in pairwise(bags.offsets.tolist()):
        yield bags.ids[start:stop].tobytes() + (b"" if bags.values is None else bags.values[start:stop].tobytes())


def row_keys(dataset: Dataset, split: Split) -> np.ndarray | None:
    """An int64 for each row: a hash of its input in the upper bits, and of its labels' names in the lower ones.

    None for a torch `Dataset`, whose items may differ each time that they are read, and for histories.
    """
    if dataset.kind in ("tensor", "history"):
        return None
    keys, names = np.empty(len(split), np.int64), dataset.label_names
    label_hashes = np.zeros(dataset.num_labels + 1)  # The last is for labels that the model cannot know.
    for start in range(0, len(split), ROWS_PER_PASS):
        rows = np.arange(start, min(start + ROWS_PER_PASS, len(split)))
        inputs = _input_bytes(split, rows, dataset.kind == "text")
        digests = np.frombuffer(b"".join(hashlib.blake2b(item, digest_size=8).digest() for item in inputs), "<i8")
        labels = split.labels.take(rows)
        ids = labels.ids.clip(max=dataset.num_labels)
        unhashed = np.unique(ids[(label_hashes[ids] == 0) & (ids < dataset.num_labels)]).tolist()
        label_hashes[unhashed] = [
            zlib.crc32(str(label if names is None else names[label]).encode(errors="replace")) for label in unhashed
        ]
        sums = np.bincount(row_of_each(labels), label_hashes[ids], len(rows)).astype(np.int64)
        keys[rows] = digests >> LABEL_BITS << LABEL_BITS | sums % (1 << LABEL_BITS)
    return keys


def has_input_among(keys: np.ndarray, known_keys: np.ndarray) -> np.ndarray:
    """For each row, whether one of the sorted `known_keys` has its input, with any labels."""
    lowest = keys >> LABEL_BITS << LABEL_BITS
    return known_keys.searchsorted(lowest + ((1 << LABEL_BITS) - 1), "right") > known_keys.searchsorted(lowest)


def _sample_arrays(sample: Split) -> dict[str, np.ndarray]:
    arrays = {"sample.dense": sample.features.dense}
    for name, rows in {"labels": sample.labels, "bags": sample.features.bags}.items():
        arrays |= {f"sample.{name}.{part}": array for part, array in (vars(rows) if rows else {}).items()}
    return {name: array for name, array in arrays.items() if array is not None}


def _sample_from(history: Mapping[str, np.ndarray]) -> Split:
    def rows(name: str) -> Any:
        parts: list[Any] = [history.get(f"sample.{name}.{part.name}") for part in fields(Ragged)]
        return None if parts[0] is None else Ragged(*parts)

    return Split(Features(rows("bags"), history.get("sample.dense")), rows("labels"))


def _no_keys() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Memory:
    """Only `sample` holds any row's content. A model of format 1 has an empty memory.

    Attributes:
        trained_rows: The sorted `row_keys` of the rows that any run has trained on.
        reranked_rows: Those of the validation rows that the second stage's networks were fitted to.
        index_queries: The vectors of some validation rows, if the model has a compressed index to tune.
        gradient_roots: For each table by name, the roots of Adagrad's sums, as they would be for batches of one row.
        sample: Some training rows to train on again, if no second stage stores them and `rerank` is not `none`.
        settings: The values of `KEPT_SETTINGS`, by dotted key.
        retired_labels: The labels that stay out of the model, even if new rows have them.
    """

    trained_rows: np.ndarray = field(default_factory=_no_keys)
    reranked_rows: np.ndarray = field(default_factory=_no_keys)
    index_queries: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float16))
    gradient_roots: Mapping[str, np.ndarray] = field(default_factory=dict)
    sample: Split | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    retired_labels: tuple[str, ...] = ()

    @classmethod
    def of(cls, history: Mapping[str, np.ndarray]) -> Self:
        """What `to_history` wrote."""
        notes = json.loads(history["notes"].tobytes()) if "notes" in history else {}
        roots = {name.removeprefix(ROOTS_PREFIX): history[name] for name in history if name.startswith(ROOTS_PREFIX)}
        arrays: dict[str, Any] = {part.name: history[part.name] for part in fields(cls) if part.name in history}
        retired = tuple(notes.get("retired_labels", ()))
        sample = _sample_from(history) if "sample.labels.ids" in history else None
        return cls(
            **arrays, gradient_roots=roots, sample=sample, settings=notes.get("settings", {}), retired_labels=retired
        )

    def to_history(self) -> dict[str, np.ndarray]:
        """As named arrays."""
        notes = json.dumps({"settings": self.settings, "retired_labels": self.retired_labels}, sort_keys=True)
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray) and value.size}
        roots = {ROOTS_PREFIX + name: value for name, value in self.gradient_roots.items()}
        sample = {} if self.sample is None else _sample_arrays(self.sample)
        return {**arrays, **roots, **sample, "notes": np.frombuffer(notes.encode(), np.uint8)}


def kept_settings(config: TrainConfig) -> dict[str, Any]:
    """The values of `KEPT_SETTINGS` in a resolved config, by dotted key."""
    return {key: value for key, value in flatten(config.to_tree()) if key.startswith(KEPT_SETTINGS)}


def _adagrad_sums(module: TopKModule) -> Iterator[tuple[str, Table, torch.Tensor]]:
    optimizer = module.optimizer
    for name, table in optimizer.tables.items():
        if optimizer.table_rules[table].name == "adagrad":
            yield name, table, optimizer.table_state[table]["square"]


def _rows_per_step(module: TopKModule) -> int:
    return module.schedule.batch_size * module.schedule.accumulate


def gather_gradient_roots(module: TopKModule) -> dict[str, np.ndarray]:
    """`Memory.gradient_roots` of a trained module. Every rank calls this."""
    roots = {}
    for name, table, sums in _adagrad_sums(module):
        whole = torch.cat(module.head.shards.gather_uneven(sums)) if table is module.head.table else sums
        roots[name] = (
            (whole.sqrt() * _rows_per_step(module)).clamp(max=torch.finfo(torch.half).max).half().cpu().numpy()
        )
    return roots


def resume_adagrad(module: TopKModule, gradient_roots: Mapping[str, np.ndarray]) -> None:
    """Give Adagrad its old sums. A vector then moves less the more it has learnt, and a new one takes full steps."""
    for name, table, sums in _adagrad_sums(module):
        roots = gradient_roots.get(name, np.zeros(0))
        if table is module.head.table:
            roots = roots[module.head.labels.start : module.head.labels.stop]
        old_sums = torch.from_numpy((roots.astype(np.float64) / _rows_per_step(module)) ** 2).to(sums)
        sums[: len(old_sums)] = torch.maximum(sums[: len(old_sums)], old_sums)
