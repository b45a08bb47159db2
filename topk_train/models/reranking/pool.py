"""Pools each row's candidates from the first stage and the sources, and gathers their evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from topk_train.models.reranking.source import RowContent, Source

FIRST_STAGE_COLUMNS = ("score", "gap_to_best", "gap_to_fifth", "rank", "training_rows")
ROWS_PER_PASS = 128  # Callers keep to this many rows at once, which bounds the temporary arrays.


def first_stage_candidates(k: int) -> int:
    """How many of the first stage's best labels enter the pool of a model that was trained for `k`."""
    return max(32, k + 16)


@dataclass(frozen=True)
class FirstStageOutput:
    """What the first stage makes of some rows."""

    hidden: np.ndarray  # (rows, dim)
    top_ids: np.ndarray  # (rows, candidates), in any order
    label_vectors: Any  # (labels, dim): an array, or a narrowed table that gives float32 rows.
    label_counts: np.ndarray

    @property
    def is_blind(self) -> np.ndarray:
        """Whether each row had no known feature. Its vector is then zero, but for any entry that marks it so."""
        return np.count_nonzero(self.hidden, axis=1) <= 1


@dataclass(frozen=True)
class Pool:
    """Each row's distinct candidates, in the first stage's order and padded at the end."""

    ids: np.ndarray  # (rows, width), padded with -1
    evidence: np.ndarray  # (rows, width, columns), padded with 0
    is_blind: np.ndarray  # (rows,), true where a row has no known feature

    @classmethod
    def join(cls, parts: Sequence["Pool"]) -> "Pool":
        return cls(
            *map(np.concatenate, zip(*((part.ids, part.evidence, part.is_blind) for part in parts), strict=True))
        )

    def take(self, rows: np.ndarray) -> "Pool":
        return Pool(self.ids[rows], self.evidence[rows], self.is_blind[rows])


def _distinct(ids: np.ndarray) -> np.ndarray:
    """Each row in ascending order, with -1 in place of repeats."""
    ids = np.sort(ids, axis=1)
    ids[:, 1:][ids[:, 1:] == ids[:, :-1]] = -1
    return ids


def gather_pool(
    first: FirstStageOutput, rows: RowContent, sources: Sequence[Source], barred: np.ndarray | None = None
) -> Pool:
    """The pool of each row, which does not depend on the other rows.

    Args:
        first: The first stage's output for the rows.
        rows: Their content.
        sources: What proposes candidates and describes them, besides the first stage.
        barred: A mask over the labels, true for those that must stay out of the pools.
    """
    findings = [source.look_up(rows) for source in sources]
    ids, is_blind = np.concatenate([first.top_ids, *(found.proposed for found in findings)], axis=1), first.is_blind
    ids[is_blind, first.top_ids.shape[1] :] = -1
    ids = _distinct(ids)
    if barred is not None:
        ids[barred[ids]] = -1
    scores = np.vecdot(first.label_vectors[ids], first.hidden[:, None])
    scores[ids < 0] = -np.inf
    each_row, order = np.arange(len(ids))[:, None], np.argsort(-scores, axis=1, kind="stable")
    ids, scores = ids[each_row, order], scores[each_row, order]
    is_padding = ids < 0
    scores[is_padding] = 0

    evidence = np.empty((*ids.shape, len(FIRST_STAGE_COLUMNS) + sum(len(each.columns) for each in sources)), np.float32)
    fifth = np.minimum(4, (~is_padding).sum(axis=1, keepdims=True) - 1)
    evidence[..., 0] = scores
    evidence[..., 1] = scores - scores[:, :1]
    evidence[..., 2] = scores - scores[each_row, fifth]
    evidence[..., 3] = np.log1p(np.arange(ids.shape[1], dtype=np.float32))
    # A label without a row counts as one with a single row, since held-out rows often cannot show the difference.
    evidence[..., 4] = np.log(np.maximum(first.label_counts[ids], 1), dtype=np.float32)
    column = len(FIRST_STAGE_COLUMNS)
    for source, found in zip(sources, findings, strict=True):
        evidence[..., column : column + len(source.columns)] = found.evidence(ids)
        column += len(source.columns)
    evidence[is_padding] = 0
    return Pool(ids, evidence, is_blind)
