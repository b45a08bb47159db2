"""The rows that the second stage learns from: those that the first stage and the sources have not seen."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from topk_train.data.dataset import Dataset, Split
from topk_train.data.machine import in_threads
from topk_train.inference.saved_model import SavedModel
from topk_train.models.reranking.pool import ROWS_PER_PASS, FirstStageOutput, Pool, gather_pool
from topk_train.models.reranking.source import RowContent, Source
from topk_train.parallel.ranks import ALONE
from topk_train.ragged import Ragged
from topk_train.training import builders
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.callbacks.ranking import RankingCallback
from topk_train.training.callbacks.sample import Sample
from topk_train.training.config import TrainConfig
from topk_train.training.effort import EFFORTS
from topk_train.training.host import log_level
from topk_train.training.loop import train_and_test
from topk_train.training.resolve import build_loss

log = logging.getLogger(__name__)

MAX_HELD_OUT_CANDIDATES = 2**18  # Of the first stage, over all validation rows: 8,192 rows at the usual 32 each.
FOLDS = 3


@dataclass(frozen=True)
class HeldOut:
    """Rows of a validation split, with their pools and their true labels."""

    rows: np.ndarray
    pool: Pool
    labels: Ragged
    barred: np.ndarray | None  # See `labels_to_bar`.

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray, first: FirstStageOutput, sources: Sequence[Source]) -> Self:
        barred = labels_to_bar(dataset)
        return cls(rows, pools_of(dataset.val, rows, first, sources, barred), dataset.val.labels.take(rows), barred)


def labels_to_bar(dataset: Dataset) -> np.ndarray | None:
    """The labels without a training row, as a mask, if they must stay out of the validation rows' pools.

    Where most of them are true in some validation row, they are on the list of labels because of those rows. Having no
    training row would then give a label away, which it does not on new rows.
    """
    has_no_row, true_ids = dataset.label_counts == 0, np.unique(dataset.val.labels.ids)
    given_away = has_no_row[true_ids[true_ids < dataset.num_labels]].sum()
    return has_no_row if 2 * given_away > has_no_row.sum() else None


def pools_of(
    split: Split, rows: np.ndarray, first: FirstStageOutput, sources: Sequence[Source], barred: np.ndarray | None
) -> Pool:
    """The pools of these rows of `split`, for which `first` holds the first stage's output."""
    content = RowContent(split.features.bags, split.texts)

    def pool_from(start: int) -> Pool:
        part = slice(start, start + ROWS_PER_PASS)
        first_of_part = replace(first, hidden=first.hidden[part], top_ids=first.top_ids[part])
        return gather_pool(first_of_part, content.take(rows[part]), sources, barred)

    return Pool.join(list(in_threads(pool_from, range(0, len(rows), ROWS_PER_PASS))))


def held_out_for_validation(
    model: SavedModel, dataset: Dataset, sample: Sample, sources: Sequence[Source], candidates: int
) -> HeldOut:
    """The run's own validation rows, or evenly spaced ones if they are many."""
    places = slice(None, None, -(-len(sample.rows) * candidates // MAX_HELD_OUT_CANDIDATES))
    hidden, top_ids = sample.hidden[places], sample.ids[places, :candidates]
    first = FirstStageOutput(hidden, top_ids, model.index.vectors, model.label_counts)
    return HeldOut.of(dataset, sample.rows[places], first, sources)


def held_out_by_folds(
    config: TrainConfig, dataset: Dataset, sources: Sequence[Source], candidates: int, device: torch.device
) -> Iterator[HeldOut]:
    """Training rows, each ranked by a first stage and by sources that were made without it."""
    log.info("To fit the second stage to more than the validation rows, folds of the training rows are held out too.")
    for fold in folds_of(dataset, config.seed, EFFORTS[config.effort].held_out_rows):
        first = train_on_fold(config, fold, candidates, device)
        yield HeldOut.of(fold, np.arange(len(fold.val)), first, [source.for_fold(fold) for source in sources])


def needs_folds(config: TrainConfig, dataset: Dataset) -> bool:
    """Whether the validation rows are too few to learn from, and folds of the training rows can make up for that."""
    # A random fold would part rows that belong together, and a model that is continued may have seen its rows.
    has_own_split = any(config.data.options.get(key) for key in ("group_column", "time_column"))
    can_train_anew = config.model.kind == "bag" and config.init_from is None and not has_own_split
    # A fold costs most of a training run, so it must at least double the rows to learn from.
    return can_train_anew and 2 * len(dataset.val) < min(EFFORTS[config.effort].held_out_rows, len(dataset.train))


def folds_of(dataset: Dataset, seed: int, wanted: int) -> Iterator[Dataset]:
    """Datasets that each validate on another part of the training rows, until `wanted` rows are held out."""
    order, held_out = np.random.default_rng(seed).permutation(len(dataset.train)), len(dataset.val)
    for part in np.array_split(order, FOLDS):
        if held_out >= wanted:
            return
        rows = np.sort(part[: max(2000, wanted - held_out)])
        held_out += len(rows)
        yield replace(
            dataset, train=dataset.train.take(np.setdiff1d(order, rows)), val=dataset.train.take(rows), test=None
        )


def train_on_fold(config: TrainConfig, fold: Dataset, candidates: int, device: torch.device) -> FirstStageOutput:
    """Train a first stage as the run's own was, in this process alone, and give its output for `fold.val`."""
    # One validation, at the end: no weights are chosen by the rows that are held out.
    config = config.with_options({"trainer.check_val_every_n_epoch": 2 * config.trainer.max_epochs})
    with log_level(logging.ERROR, "topk_train"):
        encoder, fold = builders.build_encoder(config, fold)
        module = builders.build_module(config, fold, encoder, build_loss(config.loss, config.k), ALONE, device)
        module.depth = candidates
        with module.stepping():
            builders.start_labels(config, module.head, encoder, fold, None)
        best = BestWeightsCallback(f"val/r@{config.k}")
        precision, finish = config.trainer.precision, builders.label_finisher(config, encoder, fold)
        result = train_and_test(module, fold, best, [RankingCallback()], [], precision=precision, finish_labels=finish)
    sample, vectors = result.samples["val"], module.head.table.weight.detach().float().cpu().numpy()
    return FirstStageOutput(sample.hidden, sample.ids, vectors, fold.label_counts)
