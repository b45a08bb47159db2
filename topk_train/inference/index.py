"""Top-k search over the label vectors: exact, or through FAISS candidates that are then scored exactly."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from topk_train.errors import UserError
from topk_train.inference.index_tuning import tune

if TYPE_CHECKING:
    from topk_train.inference.faiss_index import CodeIndex

log = logging.getLogger(__name__)

KINDS = ("auto", "exact", "ivfpq")
MIN_LABELS_FOR_CODES = 256  # Under this, there is too little to train the codes on.
MIN_LABELS_FOR_AUTO = 5000  # Under this, exact search is about as quick.
MAX_TUNING_QUERIES = 2000
LARGE_TABLE_FLOATS = 2**26  # Above this, half as many queries: finding their exact answers dominates the build.
LARGEST_QUERY_VALUE = 1e15  # Far beyond real use, and far short of overflowing a score.
MAX_GATHERED_LABELS = 8192
MAX_UNSTREAMED_SCORES = 2**21
ROUNDING_MARGIN = 8  # A matrix product's rounding depends on the batch, so a few more labels are scored again.


def checked_queries(hidden: Any, dim: int) -> np.ndarray:
    queries = np.ascontiguousarray(hidden, np.float32)
    if queries.ndim != 2 or queries.shape[1] != dim:
        raise UserError(f"the label vectors have size {dim}, so queries must be (rows, {dim}), got {queries.shape}")
    in_range = np.abs(queries) < LARGEST_QUERY_VALUE  # False for NaN too.
    if np.count_nonzero(in_range) < in_range.size:
        raise UserError(f"row {in_range.all(axis=1).argmin()}: it encodes to NaN or a huge number; check its values")
    return queries


def _best_ids(scores: np.ndarray, count: int) -> np.ndarray:
    """In no order; among equal scores, the lowest ids."""
    if count >= len(scores):
        return np.arange(len(scores))
    last = np.partition(scores, -count)[-count]
    better = np.flatnonzero(scores > last)
    return np.concatenate([better, np.flatnonzero(scores == last)[: count - len(better)]])


def search_recall(found_scores: np.ndarray, exact_scores: np.ndarray) -> float:
    """The share of found labels that belong in the exact top k. A label that ties with the k-th one does."""
    tolerance = 1e-6 * np.abs(exact_scores).max(axis=1, keepdims=True)
    return float((found_scores >= exact_scores[:, -1:] - tolerance).mean())


@dataclass
class LabelIndex:
    """Each query is answered on its own, so an answer never depends on the rest of its batch."""

    vectors: np.ndarray  # float32 (labels, dim); shared with the caller, often memory-mapped
    k: int  # `recall` and `latency_ms` were measured at this k
    codes: "CodeIndex | None" = None
    probes: int = 0
    candidates: int = 0
    recall: float = 1.0
    latency_ms: float = 0.0
    device: torch.device | str = "cpu"  # where exact search runs

    @cached_property
    def _table(self) -> torch.Tensor:
        # DLPack shares a read-only memory map without the warning of `from_numpy`. Nothing writes to it.
        return torch.from_dlpack(self.vectors).to(self.device)

    @property
    def description(self) -> str:
        if self.codes is None:
            return f"exact search over {len(self.vectors):,} labels"
        return (
            f"FAISS IVF-PQ fast scan over {len(self.vectors):,} labels ({self.probes} of {self.codes.lists} lists, "
            f"{self.codes.code_bytes} bytes a label, {self.candidates} candidates scored exactly)"
        )

    def search(self, hidden: Any, k: int, *, at_least: int = 0, exact: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Scores and ids of each query's min(k, labels) best labels: best first, ties to the lowest id.

        `at_least` asks for more columns, from the candidates that a search for k has found anyway.
        """
        if k < 1:
            raise UserError(f"k must be 1 or more, got {k}")
        return self.search_checked(checked_queries(hidden, self.vectors.shape[1]), k, at_least=at_least, exact=exact)

    def search_checked(
        self, queries: np.ndarray, k: int, *, at_least: int, exact: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """`search`, for what `checked_queries` has returned."""
        width = min(max(k, at_least), len(self.vectors))
        count = max(self.candidates * max(k, self.k) // self.k, width)
        probes = math.ceil(self.probes * math.sqrt(k / self.k)) if k > self.k else None
        codes_save_work = count <= max(len(self.vectors) // 4, self.candidates)
        codes = self.codes if codes_save_work and not exact else None
        scores, ids = np.empty((len(queries), width), np.float32), np.empty((len(queries), width), np.int64)
        unanswered = []
        for row, query in enumerate(queries):
            if codes is not None:
                # A zero query ties all labels, and the codes would pick among them at random.
                proposed = codes.propose(query, count, probes) if np.count_nonzero(query) else np.arange(width)
                if len(proposed) >= width:
                    scores[row], ids[row] = self.rank(query, proposed, width)
                    continue
            unanswered.append(row)
        if unanswered:
            shortlists = self._shortlists(queries[unanswered], width + ROUNDING_MARGIN)
            for row, shortlist in zip(unanswered, shortlists, strict=True):
                scores[row], ids[row] = self.rank(queries[row], shortlist, width)
        return scores, ids

    def rank(self, query: np.ndarray, ids: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The k best of the distinct labels `ids`. One dot product each, which rounds alike wherever it is taken."""
        scores = np.empty(len(ids), np.float32)
        for start in range(0, len(ids), MAX_GATHERED_LABELS):
            part = slice(start, start + MAX_GATHERED_LABELS)
            np.vecdot(self.vectors.take(ids[part], axis=0), query, out=scores[part])
        order = np.lexsort((ids, -scores))[:k]
        return scores[order], ids[order]

    def scores_of(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each query's scores for its row of `ids`, best first, and rounded as `search` rounds them."""
        return np.array([self.rank(query, row, len(row))[0] for query, row in zip(queries, ids, strict=True)])

    def streamed_topk(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Exact search as training runs it, with no rows × labels array. A score's last bit may depend on the batch."""
        from topk_train.losses import linear_topk

        hidden = torch.from_dlpack(queries).to(self.device)
        scores, ids = linear_topk(hidden, self._table, min(k, len(self.vectors)))
        return scores.cpu().numpy(), ids.cpu().numpy()

    def _shortlists(self, queries: np.ndarray, count: int) -> Iterable[np.ndarray]:
        is_small = len(queries) == 1 or len(queries) * len(self.vectors) <= MAX_UNSTREAMED_SCORES
        if is_small and str(self.device) == "cpu":
            return [_best_ids(scores, count) for scores in queries @ self.vectors.T]
        return self.streamed_topk(queries, count)[1]

    def save(self, folder: Path) -> dict[str, Any]:
        """Write any codes into `folder`, and return JSON options for `load`. The vectors are the caller's to save."""
        if self.codes is not None:
            self.codes.save(folder)
        kind = "exact" if self.codes is None else "ivfpq"
        return {"kind": kind, "k": self.k, "probes": self.probes, "candidates": self.candidates, "recall": self.recall}

    @classmethod
    def load(
        cls, folder: Path, options: dict[str, Any], vectors: np.ndarray, device: torch.device | str = "cpu"
    ) -> Self:
        if options["kind"] == "exact":
            return cls(vectors, options["k"], device=device)
        from topk_train.inference.faiss_index import CodeIndex

        codes = CodeIndex.load(folder)
        codes.set_probes(options["probes"])
        return cls(
            vectors, options["k"], codes, options["probes"], options["candidates"], options["recall"], device=device
        )


def _median_latency_ms(index: LabelIndex, queries: np.ndarray) -> float:
    seconds: list[float] = []
    for query in queries[:100]:
        start = time.perf_counter()
        index.search(query[None], index.k)
        seconds.append(time.perf_counter() - start)
        if len(seconds) >= 3 and sum(seconds) > 0.1:
            break
    return 1000 * float(np.median(seconds)) if seconds else 0.0


def _tuned_index(
    vectors: np.ndarray, queries: np.ndarray, examples: np.ndarray | None, k: int, recall_target: float
) -> LabelIndex:
    from topk_train.inference.faiss_index import CodeIndex

    shuffled = queries[np.random.default_rng(0).permutation(len(queries))]
    queries = shuffled[: MAX_TUNING_QUERIES // (2 if vectors.size > LARGE_TABLE_FLOATS else 1)]
    scores, ids = LabelIndex(vectors, k).streamed_topk(queries, k + 1)
    codes = CodeIndex.build(vectors, shuffled if examples is None else examples, queries, scores[:, k - 1])
    # A label that ties with the first one left out has no claim to its place.
    wanted = np.where(scores[:, :k] > scores[:, k:], ids[:, :k], -1)
    effort = tune(codes, len(vectors), queries, wanted, recall_target)
    codes.set_probes(effort.probes)
    index = LabelIndex(vectors, k, codes, effort.probes, effort.candidates)
    index.recall = search_recall(index.search(queries, k)[0], index.scores_of(queries, ids[:, :k]))
    return index


def build_index(
    label_vectors: np.ndarray,
    queries: np.ndarray,
    k: int,
    *,
    recall_target: float = 0.99,
    kind: str = "auto",
    examples: np.ndarray | None = None,
) -> LabelIndex:
    """An index whose top k holds `recall_target` of the exact top k on `queries`, the encoder's validation outputs.

    `auto` is exact search for few labels, and whenever the codes cannot reach the target. C-ordered float32 vectors
    are never copied. The codes are fitted to the directions of `examples`, other outputs of the encoder. Without them
    the queries serve, which flatters the measured recall.
    """
    if kind not in KINDS:
        raise UserError(f"the index kind must be one of {', '.join(KINDS)}, got {kind!r}")
    if not 0 < recall_target <= 1:
        raise UserError(f"the index's recall target must be above 0 and at most 1, got {recall_target}")
    vectors = np.ascontiguousarray(label_vectors, np.float32)
    queries = checked_queries(queries, vectors.shape[1])
    index = LabelIndex(vectors, k)
    fewest_labels = max(MIN_LABELS_FOR_AUTO if kind == "auto" else MIN_LABELS_FOR_CODES, 4 * k, 4 * vectors.shape[1])
    if kind != "exact" and (len(vectors) < fewest_labels or len(queries) == 0):
        reason = f"{len(vectors):,} labels are too few for" if len(queries) else "there are no validation rows to tune"
        log.info("Search will be exact: %s a compressed index.", reason)
    elif kind != "exact":
        tuned = _tuned_index(vectors, queries, examples, k, recall_target)
        if tuned.recall >= recall_target or kind != "auto":
            index = tuned
        if tuned.recall < recall_target:
            outcome = "Set its kind to exact if that is too low" if index is tuned else "Search will be exact instead"
            log.warning(
                "The index reached recall@%d %.4f, under its target %g. %s.", k, tuned.recall, recall_target, outcome
            )
    index.latency_ms = _median_latency_ms(index, queries)
    log.info("Index: %s; recall@%d %.4f, %.2f ms a query.", index.description, k, index.recall, index.latency_ms)
    return index
