"""Measures both stages together, on rows that neither was fitted to."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.machine import in_threads
from topk_train.inference.saved_model import SavedModel
from topk_train.metrics import RankingMetrics, drop_pairs, find_hits, propensity_weights
from topk_train.models.reranking.network import ALL_MEMBERS
from topk_train.models.reranking.network_fitting import left_out_by
from topk_train.models.reranking.pool import ROWS_PER_PASS, FirstStageOutput
from topk_train.models.reranking.reranker import order_pool
from topk_train.ragged import Ragged
from topk_train.training.callbacks.ranking import RankingCallback
from topk_train.training.callbacks.sample import Sample
from topk_train.training.reranking.held_out import HeldOut, pools_of
from topk_train.training.result import RunResult

ROWS_THROUGH_INDEX = 1000  # For the error with the index in place of exact search.


@dataclass(frozen=True)
class _SplitRanker:
    """Ranks rows of one split by both stages."""

    model: SavedModel
    split: Split
    sample: Sample
    fitted: HeldOut | None  # Those of its rows that the networks were fitted to, ahead of any others.

    def first_stage(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' vectors and exact best labels, which the sample already has unless the split is very large."""
        if len(self.sample.rows) == len(self.split):
            return self.sample.hidden[rows], self.sample.ids[rows]
        hidden = self.model.row_encoder.encode(self.split.features.take(rows))
        return hidden, self.model.index.streamed_topk(hidden, self.sample.ids.shape[1])[1]

    def rank(self, rows: np.ndarray, depth: int, *, exact: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of the rows' `depth` best labels. Those from outside the pool have the score -inf."""
        model, fitted = self.model, self.fitted
        assert model.second_stage is not None
        reranker, members = model.second_stage.reranker, np.full(len(rows), ALL_MEMBERS)
        hidden, first_ids = self.first_stage(rows)
        if not exact:
            first_ids = model.second_stage.search(model.index, hidden, exact=False)[1]
        if fitted is not None:
            places = np.searchsorted(fitted.rows, rows).clip(max=len(fitted.rows) - 1)
            members = np.where(fitted.rows[places] == rows, left_out_by(len(fitted.rows))[places], ALL_MEMBERS)
        if fitted is not None and exact and ALL_MEMBERS not in members:
            pool = fitted.pool.take(places)
        else:
            first = FirstStageOutput(
                hidden, first_ids[:, : reranker.candidates], model.index.vectors, model.label_counts
            )
            pool = pools_of(self.split, rows, first, reranker.sources, None if fitted is None else fitted.barred)
        scores, ids = order_pool(pool, reranker.networks.scores(pool.evidence, members))

        if (ids[:, :depth] >= 0).all() and depth <= ids.shape[1]:
            return scores[:, :depth], ids[:, :depth]
        rest = drop_pairs(first_ids, Ragged.from_matrix(ids.clip(0) + (ids < 0) * len(model.label_counts)))
        scores, ids = np.hstack([scores, np.full(rest.shape, -np.inf, np.float32)]), np.hstack([ids, rest])
        filled_first = np.argsort(ids < 0, axis=1, kind="stable")[:, :depth]
        return np.take_along_axis(scores, filled_first, axis=1), np.take_along_axis(ids, filled_first, axis=1)


def _passes(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // ROWS_PER_PASS))


def measure_second_stage(
    model: SavedModel,
    dataset: Dataset,
    result: RunResult,
    samples: dict[str, Sample],
    validation: HeldOut | None,
    ranking: RankingCallback,
) -> RunResult:
    """`result` with the figures and rankings of both stages. Its own figures get the prefix `first_stage_`."""
    metrics, reranked = dict(result.metrics), {}
    weights = propensity_weights(dataset.label_counts, dataset.train_rows, *ranking.propensity)
    for stage, shown in result.samples.items():
        split, sums = getattr(dataset, stage), RankingMetrics([*ranking.ks, model.k], weights)
        ranker = _SplitRanker(model, split, samples[stage], validation if stage == "val" else None)
        kept, passes = [], _passes(np.arange(len(split)))
        rankings = in_threads(partial(ranker.rank, depth=shown.ids.shape[1]), passes)
        for rows, (scores, ids) in zip(passes, rankings, strict=True):
            sums.update(ids, split.labels.take(rows))
            is_shown = shown.rows[np.searchsorted(shown.rows, rows).clip(max=len(shown.rows) - 1)] == rows
            kept.append((scores[is_shown], ids[is_shown]))
        scores, ids = map(np.concatenate, zip(*kept, strict=True))
        reranked[stage] = replace(shown, scores=scores, ids=ids)

        figures = {name: value for name, value in sums.compute().items() if not name.endswith("rows")}
        error = figures[f"top{model.k}_error"]
        if model.index.codes is not None:
            # The index's effect is measured on a sample, as a difference, which is far less noisy than the error.
            places = np.arange(0, len(shown.rows), -(-len(shown.rows) // ROWS_THROUGH_INDEX))
            rows = shown.rows[places]
            by_index = np.concatenate([ranker.rank(part, model.k, exact=False)[1] for part in _passes(rows)])
            found = [
                find_hits(top, split.labels.take(rows)).any(axis=1).mean() for top in (ids[places, : model.k], by_index)
            ]
            error = float(np.clip(error + found[0] - found[1], 0, 1))
        figures[f"faiss_top{model.k}_error"] = error
        metrics |= {
            f"{stage}/first_stage_{name}": metrics[key] for name in figures if (key := f"{stage}/{name}") in metrics
        }
        metrics |= {f"{stage}/{name}": value for name, value in figures.items()}
    return replace(result, metrics=metrics, samples=reranked)
