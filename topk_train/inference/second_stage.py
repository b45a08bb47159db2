"""Ranks all labels with a second stage: the pool in the reranker's order, and then the rest in the first stage's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from topk_train.inference.calibration import Calibration
from topk_train.inference.index import LabelIndex
from topk_train.models.reranking.pool import ROWS_PER_PASS, FirstStageOutput
from topk_train.models.reranking.reranker import Reranker
from topk_train.models.reranking.source import RowContent
from topk_train.ragged import Ragged


@dataclass(frozen=True)
class RowRanking:
    """One row's order of all labels. No `k`, `exclude` or `only` changes it, or any label's score."""

    scores: np.ndarray  # Of the pool, best first.
    ids: np.ndarray
    hidden: np.ndarray
    pool_threshold: float  # The first-stage score that took a label into the pool.
    is_blind: bool  # If so, all scores are the first stage's.
    index: LabelIndex
    exact: bool

    def best(
        self, k: int, excluded: np.ndarray | None = None, allowed: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of the k best labels that are among `allowed` and not among `excluded`."""
        is_wanted = np.ones(len(self.ids), bool) if allowed is None else np.isin(self.ids, allowed)
        if excluded is not None:
            is_wanted &= ~np.isin(self.ids, excluded)
        scores, ids = self.scores[is_wanted][:k], self.ids[is_wanted][:k]
        if len(ids) == k:
            return scores, ids

        taken = self.ids if excluded is None else np.union1d(self.ids, excluded)
        if allowed is not None:
            rest_scores, rest_ids = self.index.rank(self.hidden, np.setdiff1d(allowed, taken), k - len(ids))
        else:
            found = self.index.search_checked(
                self.hidden[None], k - len(ids) + len(taken), at_least=0, exact=self.exact
            )
            kept = np.flatnonzero(~np.isin(found[1][0], taken))[: k - len(ids)]
            rest_scores, rest_ids = found[0][0, kept], found[1][0, kept]
        return np.concatenate([scores, self._outside_pool(rest_scores)]), np.concatenate([ids, rest_ids])

    def all_scores(self) -> np.ndarray:
        """The score of every label, by id."""
        scores = self._outside_pool(self.index.vectors @ self.hidden)
        scores[self.ids] = self.scores
        return scores

    def _outside_pool(self, first_scores: np.ndarray) -> np.ndarray:
        """Other labels fall below the whole pool, by about as much as they missed it."""
        return first_scores if self.is_blind else self.scores[-1] - np.logaddexp(0, self.pool_threshold - first_scores)


@dataclass(frozen=True)
class SecondStage:
    """A reranker, with the calibration of its scores."""

    reranker: Reranker
    calibration: Calibration

    @property
    def description(self) -> str:
        return ", ".join(source.kind for source in self.reranker.sources)

    def search(self, index: LabelIndex, hidden: np.ndarray, *, exact: bool) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of the first stage's candidates for the pool."""
        return index.search_checked(hidden, index.k, at_least=self.reranker.candidates, exact=exact)

    def rank(
        self, index: LabelIndex, label_counts: np.ndarray, hidden: np.ndarray, rows: RowContent, *, exact: bool
    ) -> list[RowRanking]:
        """The ranking of each row.

        Args:
            index: The first stage's search.
            label_counts: The training rows of each label.
            hidden: The rows' vectors, as `checked_queries` returns them.
            rows: Their content.
            exact: Whether the first stage scores every label, instead of using its index.
        """
        rankings = []
        for start in range(0, len(hidden), ROWS_PER_PASS):
            places = np.arange(start, min(start + ROWS_PER_PASS, len(hidden)))
            queries = hidden[places]
            top_scores, top_ids = self.search(index, queries, exact=exact)
            first = FirstStageOutput(queries, top_ids, index.vectors, label_counts)
            scores, ids = self.reranker.rank(first, rows if len(places) == len(hidden) else rows.take(places))
            is_blind = first.is_blind.tolist()
            for row, size in enumerate((ids >= 0).sum(axis=1).tolist()):
                pool, threshold = (scores[row, :size], ids[row, :size]), float(top_scores[row, -1])
                rankings.append(RowRanking(*pool, queries[row], threshold, is_blind[row], index, exact))
        return rankings

    def reasons(
        self, rows: RowContent, ids: Sequence[np.ndarray], label_texts: Sequence[str] | None
    ) -> list[list[dict[str, Any]]]:
        """For each row and each of its `ids`, the JSON fields `similar_rows` and `name_match`, where they apply.

        `label_texts` are the labels' texts, or their own strings if the model has none.
        """
        reasons: list[list[dict[str, Any]]] = [[{} for _ in labels] for labels in ids]
        padded = Ragged.from_lists([labels.tolist() for labels in ids]).padded()[0]
        for source in self.reranker.sources:
            for row, place, fields in source.reasons(rows, padded, label_texts):
                if place < len(reasons[row]):
                    reasons[row][place] |= fields
        return reasons

    def save(self, folder: Path) -> dict[str, Any]:
        """Write a new `folder`, and return JSON options for `load`."""
        return {**self.reranker.save(folder), "calibration": asdict(self.calibration)}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        fitted = options["calibration"]
        return cls(
            Reranker.load(folder, options), Calibration(tuple(fitted["weights"]), fitted["bias"], fitted["rows"])
        )
