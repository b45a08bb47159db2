"""Top-k retrieval from a FAISS index over the label vectors."""

import logging
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from topk_train.data.dataset import Dataset
from topk_train.data.features import Features
from topk_train.errors import UserError
from topk_train.inference.index import KINDS, LabelIndex, build_index, search_recall
from topk_train.inference.index_tuning import Effort, exact_cost
from topk_train.inference.tables import VectorTable
from topk_train.metrics import find_hits
from topk_train.metrics.hits import best_without
from topk_train.models.inputs import to_inputs
from topk_train.ragged import Ragged
from topk_train.training.callbacks.sample import Sample
from topk_train.training.module import TopKModule

log = logging.getLogger(__name__)

# Under this, exact search is no more work than the rest of a query, so codes cannot repay the seconds of building them.
LEAST_EXACT_COST_FOR_CODES = 2**24
EXAMPLE_ROWS = 8000
ASKED_LABELS = 300
MOST_ROWS_OF_A_RARE_LABEL = 4
TAIL_NAMES = {
    "rare": f"labels with 1 to {MOST_ROWS_OF_A_RARE_LABEL} rows:",
    "unseen": "labels with no row:",
    "unseen_by_text": "labels with no row, asked for by their text:",
}


def _spread(items: np.ndarray, most: int) -> np.ndarray:
    """At most so many of `items`, at even steps."""
    return items[:: max(1, -(-len(items) // most))]


def _unseen_labels(dataset: Dataset) -> np.ndarray:
    """The ids of the labels that have a text and no training row."""
    return np.flatnonzero((dataset.label_counts == 0) & (dataset.label_features is not None))


def _is_among(ids: np.ndarray, found: np.ndarray) -> np.ndarray:
    """For each of the (rows, n) `ids`, whether its row of `found` has it."""
    return (ids[:, :, None] == found[:, None, :]).any(axis=2)


def _search_without(index: LabelIndex, hidden: np.ndarray, excluded: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """The index's best k scores and ids for each row, less the row's `excluded` labels, as a prediction finds them."""
    scores, ids = np.empty((len(hidden), index.k), np.float32), np.empty((len(hidden), index.k), np.int64)
    for spare in np.unique(excluded.lengths).tolist():
        rows = np.flatnonzero(excluded.lengths == spare)
        found = index.search(hidden[rows], index.k + spare)
        scores[rows], ids[rows] = best_without(*found, excluded.take(rows), index.k)
    return scores, ids


def _encode(module: TopKModule, features: Features, rows: np.ndarray) -> np.ndarray:
    """The encoder's outputs for these rows, as it gives them outside training."""
    batches = np.array_split(rows, -(-len(rows) // module.schedule.batch_size))
    was_training = module.encoder.training
    module.encoder.eval()
    outputs = [module.encoder(to_inputs(features.take(batch), module.device)) for batch in batches]
    module.encoder.train(was_training)
    return torch.cat(outputs).float().cpu().numpy()


class RetrievalCallback(pl.Callback):
    """Measures the index that is saved with the model: tuned on validation rows, and checked on up to `rows` more.

    With `every_validation`, an index is also built and measured at each validation, which needs the whole table.
    """

    def __init__(
        self, kind: str = "auto", recall_target: float = 0.99, rows: int = 2000, every_validation: bool = False
    ) -> None:
        if kind not in KINDS or not 0 < recall_target <= 1 or rows < 1:
            raise UserError(
                f"callbacks.retrieval needs a kind among {', '.join(KINDS)}, a recall_target in (0, 1] and rows "
                f"of at least 1; got {kind!r}, {recall_target} and {rows}"
            )
        self.kind, self.recall_target, self.rows, self.every_validation = kind, recall_target, rows, every_validation
        self.samples: dict[str, Sample] = {}
        self._latest: Any = None
        self.earlier_queries: np.ndarray | None = None  # For an update, whose own validation rows may be few.

    def figures(self, k: int, knows_p: bool) -> list[str]:
        """The keys that a validation gets from this callback."""
        names = ("recall", f"top{k}_error", "latency_ms") if self.every_validation else ()
        return [f"val/faiss_{name}" for name in names]

    @torch.no_grad()
    def build(self, vectors: VectorTable, module: TopKModule, dataset: Dataset) -> LabelIndex:
        """Build the index of the (labels, dim) `vectors`, and tune it on the latest validation's rows."""
        is_small = exact_cost(*vectors.shape) < LEAST_EXACT_COST_FOR_CODES
        kind, examples = "exact" if self.kind == "auto" and is_small else self.kind, None
        queries = self.samples["val"].hidden
        if self.earlier_queries is not None and len(self.earlier_queries):
            queries = np.concatenate([queries, self.earlier_queries])
        if kind != "exact" and len(dataset.train) >= min(len(queries), dataset.train_rows):
            # Codes fitted to the validation rows would look better on those than they are on new rows.
            examples = _encode(module, dataset.train.features, _spread(np.arange(len(dataset.train)), EXAMPLE_ROWS))
        index = build_index(
            vectors,
            queries,
            module.k,
            recall_target=self.recall_target,
            kind=kind,
            examples=examples,
            unseen=_unseen_labels(dataset),
        )
        if kind == "auto" and index.codes is not None and not index.beats_exact(Effort(index.probes, index.candidates)):
            log.info("Search will be exact instead, since that index saves too little work.")
            return build_index(vectors, queries, module.k, kind="exact")
        return index

    def _search(self, index: LabelIndex, dataset: Dataset, stage: str) -> tuple[slice, np.ndarray, np.ndarray]:
        """Some of a sample's rows, and their scores and ids by the index. The latest search is kept for reuse."""
        sample = self.samples[stage]
        if self._latest is None or self._latest[0] is not index or self._latest[1] is not sample:
            picked = slice(None, None, -(-len(sample.rows) // self.rows))
            if (excluded := getattr(dataset, stage).excluded) is None:
                found = index.search(sample.hidden[picked], index.k)
            else:
                found = _search_without(index, sample.hidden[picked], excluded.take(sample.rows[picked]))
            self._latest = index, sample, (picked, *found)
        return self._latest[2]

    @torch.no_grad()
    def measure_tail(self, index: LabelIndex, module: TopKModule, dataset: Dataset) -> dict[str, float]:
        """The index's recall on rare and on unseen labels, which its overall recall hides. It is logged too.

        Validation rows seldom rank an unseen label high, so such labels are also asked for by their own texts.
        """
        if index.codes is None:
            return {}
        counts, sample = dataset.label_counts, self.samples["val"]
        picked, _, found_ids = self._search(index, dataset, "val")
        wanted = sample.ids[picked, : index.k]
        is_found = _is_among(wanted, found_ids)
        outcomes = {
            "rare": is_found[(counts[wanted] > 0) & (counts[wanted] <= MOST_ROWS_OF_A_RARE_LABEL)],
            "unseen": is_found[counts[wanted] == 0],
        }
        asked = _spread(_unseen_labels(dataset), ASKED_LABELS)
        if len(asked) and dataset.label_features is not None:
            hidden = _encode(module, dataset.label_features, asked)
            is_wanted = _is_among(asked[:, None], index.streamed_topk(hidden, index.k)[1])
            outcomes["unseen_by_text"] = _is_among(asked[:, None], index.search(hidden, index.k)[1])[is_wanted]
        outcomes = {name: found for name, found in outcomes.items() if found.size}
        if outcomes:
            phrases = (f"{TAIL_NAMES[name]} {found.mean():.4f} of {found.size:,}" for name, found in outcomes.items())
            log.info("The index's recall@%d on %s.", index.k, "; ".join(phrases))
        return {f"val/faiss_recall_{name}": float(found.mean()) for name, found in outcomes.items()}

    def measure(self, index: LabelIndex, dataset: Dataset, stage: str) -> dict[str, float]:
        """The index's recall against exact search, its error and its latency, on the rows of "val" or "test"."""
        sample = self.samples[stage]
        picked = slice(None, None, -(-len(sample.rows) // self.rows))
        hidden = sample.hidden[picked]
        ids, recall = sample.ids[picked, : index.k], 1.0
        if index.codes is not None:  # Exact search would find again what the sample holds.
            exact_scores = np.vecdot(index.vectors[ids], hidden[:, None])
            _, scores, ids = self._search(index, dataset, stage)
            recall = search_recall(scores, exact_scores)
        hits = find_hits(ids, getattr(dataset, stage).labels.take(sample.rows[picked]))
        return {
            f"{stage}/faiss_recall": recall,
            f"{stage}/faiss_top{index.k}_error": float(1 - hits.any(axis=1).mean()),
            f"{stage}/faiss_latency_ms": index.latency_ms,
        }

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self.every_validation and pl_module.is_sharded:
            raise UserError("callbacks.retrieval.every_validation needs all label vectors, which no sharded rank holds")

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.every_validation and trainer.state.fn == "fit":
            index = self.build(
                pl_module.head.table.weight.detach().float().cpu().numpy(), pl_module, trainer.datamodule.dataset
            )
            pl_module.results |= self.measure(index, trainer.datamodule.dataset, "val")
