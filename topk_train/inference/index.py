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

from topk_train.errors import RowError, UserError
from topk_train.inference.exact_search import best_places, column_scores, shortlists
from topk_train.inference.index_tuning import Effort, exact_cost, tune
from topk_train.inference.manifest import checked_number
from topk_train.inference.tables import NarrowTable, VectorTable

if TYPE_CHECKING:
    import torch

    from topk_train.inference.faiss_index import CodeIndex, FlatCodes

log = logging.getLogger(__name__)

KINDS = ("auto", "exact", "ivfpq")
MIN_LABELS_FOR_CODES = 256  # Under this, there is too little to train the codes on.
MIN_LABELS_FOR_AUTO = 5000  # Under this, exact search is quicker at any dimension.
MAX_TUNING_QUERIES = 1000  # Finding their exact answers is much of the build.
LARGEST_QUERY_VALUE = 1e15  # Far beyond real use, and far short of overflowing a score.
MAX_GATHERED_LABELS = 8192
UNSEEN_CANDIDATES_PER_PLACE = 4
ROUNDING_MARGIN = 8  # A matrix product's rounding depends on the batch, so a few more labels are scored again.


def checked_queries(hidden: Any, dim: int) -> np.ndarray:
    """`hidden` as a C-ordered float32 array of shape (rows, dim). Raises `UserError` for NaN and huge values."""
    queries = np.ascontiguousarray(hidden, np.float32)
    if queries.ndim != 2 or queries.shape[1] != dim:
        raise UserError(f"the label vectors have size {dim}, so queries must be (rows, {dim}), got {queries.shape}")
    in_range = np.abs(queries) < LARGEST_QUERY_VALUE  # False for NaN too.
    if np.count_nonzero(in_range) < in_range.size:
        raise RowError(int(in_range.all(axis=1).argmin()), "it encodes to NaN or a huge number; check its values")
    return queries


def search_recall(found_scores: np.ndarray, exact_scores: np.ndarray) -> float:
    """The share of found labels that belong in the exact top k. A label that ties with the k-th one does."""
    tolerance = 1e-6 * np.abs(exact_scores).max(axis=1, keepdims=True)
    return float((found_scores >= exact_scores[:, -1:] - tolerance).mean())


@dataclass
class LabelIndex:
    """Finds the labels whose vectors have the largest inner products with a query. `build_index` makes a tuned one.

    Each query is answered on its own, so an answer never depends on the rest of its batch.

    Attributes:
        vectors: Shape (labels, dim), as float32 or in 8 bits. They are shared with the caller, and often memory-mapped.
        k: The cut-off at which the search was tuned and measured.
        codes: The compressed vectors that propose candidates, or None for exact search.
        probes: How many inverted lists of the codes a query scans.
        candidates: How many proposed labels a query scores exactly.
        recall: The share of the exact top k that the search found on validation rows.
        latency_ms: The median time of one query, when the index was built.
        device: Where exact search runs.
        unseen_codes: Beside `codes`, these propose the labels that have a text and no training row.

    Example:
        >>> LabelIndex(np.eye(3, dtype=np.float32), k=2).search([[1, 3, 2]], 2)
        (array([[3., 2.]], dtype=float32), array([[1, 2]]))
    """

    vectors: VectorTable
    k: int
    codes: "CodeIndex | None" = None
    probes: int = 0
    candidates: int = 0
    recall: float = 1.0
    latency_ms: float = 0.0
    device: "torch.device | str" = "cpu"
    unseen_codes: "FlatCodes | None" = None

    @cached_property
    def tensor(self) -> "torch.Tensor":
        """The vectors as a float32 tensor on the CPU. It shares their memory, unless they are in 8 bits."""
        import torch

        # DLPack shares a read-only memory map without the warning of `from_numpy`.
        return torch.from_dlpack(np.asarray(self.vectors))

    @cached_property
    def _tensor_on_device(self) -> "torch.Tensor":
        return self.tensor.to(self.device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if "tensor" not in name}  # They would be copies.

    @property
    def description(self) -> str:
        """How the search works, in a phrase for logs and reports."""
        if self.codes is None:
            return f"exact search over {len(self.vectors):,} labels"
        return (
            f"FAISS IVF-PQ fast scan over {len(self.vectors):,} labels ({self.probes} of {self.codes.lists} lists, "
            f"{self.codes.code_bytes} bytes a label, {self.candidates} candidates scored exactly)"
        )

    def search(self, hidden: Any, k: int, *, at_least: int = 0, exact: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each query's k best labels.

        Args:
            hidden: The queries, shape (rows, dim).
            k: How many labels to find. Above the index's own k, the search works harder.
            at_least: Return this many, if that is more, from the candidates that a search for k has found anyway.
            exact: Score every label, even if there are codes.

        Returns:
            Scores and ids, each of shape (rows, min(max(k, at_least), labels)). The best comes first, and a tie goes
            to the lowest id.
        """
        if k < 1:
            raise UserError(f"k must be 1 or more, got {k}")
        return self.search_checked(checked_queries(hidden, self.vectors.shape[1]), k, at_least=at_least, exact=exact)

    def search_checked(
        self, queries: np.ndarray, k: int, *, at_least: int, exact: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """`search`, for what `checked_queries` has returned."""
        width = min(max(k, at_least), len(self.vectors))
        # The effort was tuned for `self.k`. A larger k gets candidates in proportion, and probes by the square root.
        num_candidates = max(self.candidates * max(k, self.k) // self.k, width)
        probes = math.ceil(self.probes * math.sqrt(k / self.k)) if k > self.k else None
        is_tuned_for = k <= self.k and num_candidates <= max(len(self.vectors) // 4, self.candidates)
        is_worth_it = is_tuned_for or self.beats_exact(Effort(probes or self.probes, num_candidates))
        codes = self.codes if is_worth_it and not exact else None
        scores, ids = np.empty((len(queries), width), np.float32), np.empty((len(queries), width), np.int64)
        exact_rows = []
        for row, query in enumerate(queries):
            proposed = None
            if np.count_nonzero(query) <= 1:
                # A blind row scores by one column, or ties all labels. The codes know neither case.
                proposed = best_places(column_scores(self.vectors, query), width)
            elif codes is not None:
                proposed = codes.propose(query, num_candidates, probes)
                if self.unseen_codes is not None:
                    unseen = self.unseen_codes.propose(query, UNSEEN_CANDIDATES_PER_PLACE * max(k, self.k))
                    proposed = np.union1d(proposed, unseen)
            if proposed is not None and len(proposed) >= width:
                scores[row], ids[row] = self.rank(query, proposed, width)
            else:
                exact_rows.append(row)
        if exact_rows:
            found = self._shortlists(queries[exact_rows], width + ROUNDING_MARGIN)
            for row, shortlist in zip(exact_rows, found, strict=True):
                scores[row], ids[row] = self.rank(queries[row], shortlist, width)
        return scores, ids

    def beats_exact(self, effort: Effort) -> bool:
        """Whether the codes, searched with this effort, cost clearly less than scoring every label."""
        if self.codes is None:
            return False
        labels, dim = self.vectors.shape
        labels_scanned = labels * min(1, effort.probes / self.codes.lists)
        return 2 * effort.cost(labels_scanned, self.codes.code_bytes, dim) < exact_cost(labels, dim)

    def rank(self, query: np.ndarray, ids: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of the k best among the distinct labels `ids`, for one query of shape (dim,).

        Each score is a dot product of its own. Unlike a matrix product, that rounds alike in any batch.
        """
        scores = np.empty(len(ids), np.float32)
        for start in range(0, len(ids), MAX_GATHERED_LABELS):
            part = slice(start, start + MAX_GATHERED_LABELS)
            np.vecdot(self.vectors[ids[part]], query, out=scores[part])
        order = np.lexsort((ids, -scores))[:k]
        return scores[order], ids[order]

    def scores_of(self, queries: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Each query's scores for its row of `ids`, best first, and rounded as `search` rounds them."""
        return np.array([self.rank(query, row, len(row))[0] for query, row in zip(queries, ids, strict=True)])

    def streamed_topk(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of each query's k best labels, by exact search, with no rows × labels array."""
        return self.search(queries, k, exact=True)

    def _shortlists(self, queries: np.ndarray, count: int) -> Iterable[np.ndarray]:
        """For each query, label ids that include its `count` best, by exact search."""
        if str(self.device) == "cpu":
            return shortlists(self.vectors, queries, count)
        import torch

        from topk_train.losses import linear_topk

        hidden = torch.from_dlpack(queries).to(self.device)
        return linear_topk(hidden, self._tensor_on_device, min(count, len(self.vectors)))[1].cpu().numpy()

    def save(self, folder: Path) -> dict[str, Any]:
        """Write any codes into `folder`, and return JSON options for `load`. The vectors are the caller's to save."""
        if self.codes is not None:
            self.codes.save(folder)
        kind = "exact" if self.codes is None else "ivfpq"
        tuning = {"k": self.k, "probes": self.probes, "candidates": self.candidates, "recall": self.recall}
        if self.unseen_codes is None:
            return {"kind": kind, **tuning}
        self.unseen_codes.save(folder)
        return {"kind": kind, **tuning, "has_unseen_codes": True}

    @classmethod
    def load(
        cls, folder: Path, options: dict[str, Any], vectors: VectorTable, device: "torch.device | str" = "cpu"
    ) -> Self:
        """The index that `save` wrote into `folder`, over these `vectors`."""
        k = checked_number(options, "k", 1)
        if options["kind"] == "exact":
            return cls(vectors, k, device=device)
        from topk_train.inference.faiss_index import CodeIndex, FlatCodes

        codes = CodeIndex.load(folder)
        probes = checked_number(options, "probes", 1, codes.lists)
        candidates = checked_number(options, "candidates", 1, len(vectors))
        recall = checked_number(options, "recall", 0, 1, int | float)
        codes.set_probes(probes)
        unseen_codes = FlatCodes.load(folder) if options.get("has_unseen_codes") else None
        return cls(vectors, k, codes, probes, candidates, recall, device=device, unseen_codes=unseen_codes)


def _median_latency_ms(index: LabelIndex, queries: np.ndarray) -> float:
    seconds: list[float] = []
    for query in queries[:30]:
        start = time.perf_counter()
        index.search(query[None], index.k)
        seconds.append(time.perf_counter() - start)
        if len(seconds) >= 3 and sum(seconds) > 0.1:
            break
    return 1000 * float(np.median(seconds)) if seconds else 0.0


def _tuned_index(
    vectors: VectorTable,
    queries: np.ndarray,
    examples: np.ndarray | None,
    unseen: np.ndarray,
    k: int,
    recall_target: float,
) -> LabelIndex:
    """An index with codes, at the least effort that reaches the target, or else at the greatest."""
    from topk_train.inference.faiss_index import CodeIndex, FlatCodes

    shuffled = queries[np.random.default_rng(0).permutation(len(queries))]
    queries = shuffled[:MAX_TUNING_QUERIES]
    scores, ids = LabelIndex(vectors, k).streamed_topk(queries, k + 1)
    codes = CodeIndex.build(vectors, shuffled if examples is None else examples, queries, scores[:, k - 1])
    # A label that ties with the first one left out has no claim to its place.
    wanted = np.where(scores[:, :k] > scores[:, k:], ids[:, :k], -1)
    # The inverted lists need not find what `search_checked` finds by other means.
    wanted[np.isin(wanted, unseen) | (np.count_nonzero(queries, axis=1) <= 1)[:, None]] = -1
    effort = tune(codes, len(vectors), queries, wanted, recall_target)
    codes.set_probes(effort.probes)
    unseen_codes = FlatCodes.build(vectors, unseen) if len(unseen) else None
    index = LabelIndex(vectors, k, codes, effort.probes, effort.candidates, unseen_codes=unseen_codes)
    index.recall = search_recall(index.search(queries, k)[0], scores[:, :k])
    return index


def build_index(
    label_vectors: VectorTable,
    queries: np.ndarray,
    k: int,
    *,
    recall_target: float = 0.99,
    kind: str = "auto",
    examples: np.ndarray | None = None,
    unseen: np.ndarray | None = None,
) -> LabelIndex:
    """Build an index over the label vectors, and tune it to reach a recall.

    Args:
        label_vectors: Shape (labels, dim). They are not copied if they are C-ordered float32, or in 8 bits.
        queries: The encoder's outputs for validation rows, shape (rows, dim).
        k: The cut-off to tune for.
        recall_target: The share of the exact top k of `queries` that the search must find.
        kind: `exact`, `ivfpq` or `auto`, which is exact for few labels and whenever the codes miss the target.
        examples: Other outputs of the encoder, to whose directions the codes are fitted. Without them the queries
            serve, which flatters the measured recall.
        unseen: The ids of labels that have a text and no training row. Every query scans their codes.
    """
    if kind not in KINDS:
        raise UserError(f"the index kind must be one of {', '.join(KINDS)}, got {kind!r}")
    if not 0 < recall_target <= 1:
        raise UserError(f"the index's recall target must be above 0 and at most 1, got {recall_target}")
    is_narrow = isinstance(label_vectors, NarrowTable)
    vectors = label_vectors if is_narrow else np.ascontiguousarray(label_vectors, np.float32)
    queries = checked_queries(queries, vectors.shape[1])
    index = LabelIndex(vectors, k)
    fewest_labels = max(MIN_LABELS_FOR_AUTO if kind == "auto" else MIN_LABELS_FOR_CODES, 4 * k, 4 * vectors.shape[1])
    if kind != "exact" and (len(vectors) < fewest_labels or len(queries) == 0):
        if len(queries):
            log.info("Search will be exact: %s labels are too few for a compressed index.", f"{len(vectors):,}")
        else:
            log.info("Search will be exact: there are no validation rows to tune a compressed index.")
    elif kind != "exact":
        unseen_ids = np.asarray(() if unseen is None else unseen, np.int64)
        tuned = _tuned_index(vectors, queries, examples, unseen_ids, k, recall_target)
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
