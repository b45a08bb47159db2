"""Fits the second stage to held-out rows, and keeps it if those rows show that it helps."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import join_rows
from topk_train.inference.calibration import fit_calibration
from topk_train.inference.saved_model import SavedModel
from topk_train.inference.second_stage import SecondStage
from topk_train.metrics import find_hits
from topk_train.models.reranking.network_fitting import fit_ensemble, left_out_by
from topk_train.models.reranking.pool import Pool, first_stage_candidates
from topk_train.models.reranking.reranker import Reranker, build_sources, order_pool
from topk_train.models.reranking.source import Source
from topk_train.training import builders
from topk_train.training.callbacks.ranking import RankingCallback
from topk_train.training.callbacks.sample import Sample
from topk_train.training.config import TrainConfig
from topk_train.training.effort import EFFORTS
from topk_train.training.reranking.held_out import held_out_by_folds, held_out_for_validation, needs_folds
from topk_train.training.reranking.measuring import measure_second_stage
from topk_train.training.result import RunResult

log = logging.getLogger(__name__)

MIN_HELD_OUT_ROWS = 100  # Fewer can neither fit the networks nor show that they help.


def add_second_stage(
    config: TrainConfig,
    model: SavedModel,
    dataset: Dataset,
    result: RunResult,
    samples: dict[str, Sample],
    callbacks: Sequence[object],
    sentence_encoder: object = None,
    sources: Sequence[Source] | None = None,
) -> tuple[SavedModel, RunResult]:
    """Give a trained model its second stage, on one rank.

    Args:
        config: The resolved settings, with `rerank` as `auto` or `always`.
        model: The first stage.
        dataset: The data in the form that the encoder reads.
        result: The first stage's figures.
        samples: Its rankings, at least `first_stage_candidates` deep.
        callbacks: Those of the run, whose `RankingCallback` says which figures to measure.
        sentence_encoder: What `load_sentence_encoder` gave for `config.rerank_encoder`.
        sources: Those of a model that is continued, in place of new ones.

    Returns:
        The model and the figures of both stages together, or else `model` and `result` as they are.
    """
    started, is_optional = time.perf_counter(), config.rerank == "auto"
    uses_folds = needs_folds(config, dataset)
    if is_optional and len(dataset.val) + uses_folds * len(dataset.train) < MIN_HELD_OUT_ROWS:
        log.info("No second stage: it needs %d rows that can be held out.", MIN_HELD_OUT_ROWS)
        return model, result
    if is_optional and _is_perfect(samples["val"], dataset, config.k):
        log.info("No second stage: the first ranks every validation row perfectly.")
        return model, result
    if not (sources := sources or build_sources(dataset, sentence_encoder)):
        log.info("No second stage: the data has neither weighted features nor label names that stand in its texts.")
        return model, result

    candidates = min(first_stage_candidates(config.k), dataset.num_labels)
    validation = held_out_for_validation(model, dataset, samples["val"], sources, candidates)
    parts = [validation, *(held_out_by_folds(config, dataset, sources, candidates, model.device) if uses_folds else ())]
    pool, labels = Pool.join([part.pool for part in parts]), join_rows([part.labels for part in parts])

    label_weights = builders.label_weights(config, dataset)
    weights = np.ones(dataset.num_labels) if label_weights is None else label_weights.numpy()
    row_weights = 1 / labels.lengths.clip(1) if config.label_reduction == "mean" else np.ones(len(labels))
    targets = find_hits(pool.ids, labels) * weights[pool.ids] * row_weights[:, None]
    networks = fit_ensemble(pool, targets, config.k, config.seed, max_steps=EFFORTS[config.effort].network_steps)
    if networks is None:
        log.info("No second stage: too few held-out rows have a true label among their candidates.")
        return model, result

    # Each row is ranked by the member that was not fitted to it.
    scores, ids = order_pool(pool, networks.scores(pool.evidence, left_out_by(len(labels))))
    hits = find_hits(ids, labels)
    gained = hits * weights[ids] * row_weights[:, None] - targets
    first_gains, top_k_gains = gained[:, 0] / row_weights, gained[:, : config.k].sum(axis=1)
    gains = f"{first_gains.mean():+.3f} at 1 and {top_k_gains.mean():+.3f} at {config.k}, on {len(ids):,} held-out rows"
    if is_optional and not helps(first_gains, top_k_gains):
        log.info("No second stage: it does not clearly help (%s).", gains)
        return model, result

    shown = ~pool.is_blind, slice(max(builders.SHOWN_LABELS, config.k))
    stage = SecondStage(Reranker(tuple(sources), networks, candidates), fit_calibration(scores[shown], hits[shown]))
    model = model.changed(second_stage=stage)
    ranking = next((part for part in callbacks if isinstance(part, RankingCallback)), RankingCallback())
    result = measure_second_stage(model, dataset, result, samples, validation, ranking)
    result.metrics["train/second_stage_seconds"] = time.perf_counter() - started
    log.info("Second stage, from %s: %s.", stage.description, gains)
    if any(source.holds_rows for source in sources):
        log.info("This model holds the features and labels of its training rows. To leave them out, set rerank=none.")
    return model, result


def helps(first_gains: np.ndarray, top_k_gains: np.ndarray) -> bool:
    """Whether rows gain more than a standard error at 1 and at k together, and lose nothing at k.

    >>> helps(np.array([1, 1, 0, 0]), np.zeros(4)), helps(np.array([1, 1, -1, 0]), np.zeros(4))
    (True, False)
    """
    gains = first_gains + top_k_gains
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)) and top_k_gains.mean() > -1e-12)


def _is_perfect(sample: Sample, dataset: Dataset, k: int) -> bool:
    """Whether each row's best k labels start with as many true ones as they can."""
    labels = dataset.val.labels.take(sample.rows)
    hits = find_hits(sample.ids[:, :k], labels)
    return bool((hits == (np.arange(hits.shape[1]) < labels.lengths[:, None])).all())
