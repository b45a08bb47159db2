"""Adapts a run to few labels and few rows, which are usual in scikit-learn and rare in extreme classification."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing, indexable

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.ragged import Ragged
from topk_train.training.config import CheckpointConfig, TrainConfig
from topk_train.training.presets import AUTO

log = logging.getLogger(__name__)

# On fewer rows, a recall has a standard error of over 3 points, so the best validation is mostly the luckiest.
MIN_ROWS_TO_CHOOSE_WEIGHTS = 200
# With more such labels the data has a long tail. New rows will then often have an unseen label, and validation rows
# must be allowed one too, or the figures and the probabilities would be too high.
MAX_LABELS_TO_RESCUE = 100
AFTER_THE_LAST_EPOCH = 10**9


def adapted_config(config: TrainConfig, dataset: Dataset) -> TrainConfig:
    """`config` with a k that the labels allow, and a choice of the best weights that the validation rows can support.

    Apart from k, only settings that the user has left alone are changed.
    """
    if dataset.num_labels < 2:
        raise UserError("y holds only one class; a classifier needs at least two")
    k = min(config.k, dataset.num_labels - 1)
    if k < config.k:
        log.info("With %d labels, any top %d is right, so training and scoring use k=%d.", k + 1, config.k, k)
    changes: dict[str, Any] = {"k": k}
    if config.checkpoint.monitor == AUTO:
        if 2 * k >= dataset.num_labels:  # Recall@k is soon perfect, long before the order within the top k is good.
            changes["checkpoint.monitor"] = f"val/ndcg@{k}"
        has_usual_patience = config.checkpoint.patience == CheckpointConfig().patience
        has_usual_checks = has_usual_patience and config.trainer.check_val_every_n_epoch == AUTO
        if has_usual_checks and len(dataset.val) < MIN_ROWS_TO_CHOOSE_WEIGHTS:
            log.info("%d validation rows are too few to choose weights by, so the last are kept.", len(dataset.val))
            changes["trainer.check_val_every_n_epoch"] = AFTER_THE_LAST_EPOCH
    return config.with_options(changes)


def has_rare_labels_to_rescue(dataset: Dataset, first_new_label: int = 0) -> bool:
    """Whether the random split has given all the rows of a few new labels to validation."""
    held_out = np.unique(dataset.val.labels.ids[dataset.val.labels.ids >= first_new_label])
    num_lost = int(np.count_nonzero(dataset.label_counts[held_out] == 0))
    return 0 < num_lost <= MAX_LABELS_TO_RESCUE


def spare_rows(labels: Ragged, wanted: int, seed: int) -> np.ndarray:
    """Up to `wanted` random labelled rows, sorted, without which every label still has a row.

    Example:
        >>> spare_rows(Ragged.from_lists([[0], [0, 1], [2], []]), wanted=3, seed=0)
        array([0])
    """
    rows_left, chosen = np.bincount(labels.ids), list[int]()
    for row in np.random.default_rng(seed).permutation(len(labels)).tolist():
        if len(chosen) == wanted:
            break
        ids, repeats = np.unique(labels.ids[labels.offsets[row] : labels.offsets[row + 1]], return_counts=True)
        if len(ids) and (rows_left[ids] > repeats).all():
            rows_left[ids] -= repeats
            chosen.append(row)
    return np.sort(np.array(chosen, np.int64))


def split_again(X: Any, y: Any, held_out: np.ndarray, make_dataset: Callable[..., Dataset]) -> Dataset:
    """`make_dataset(X, y, validation=…)` with the rows `held_out` as validation rows."""
    X, y = indexable(X, y)
    if len(held_out) == 0:
        log.warning("No row can be spared for validation, so the training rows serve, and flatter the model.")
        return make_dataset(X, y, validation=(X, y))
    training = np.delete(np.arange(y.shape[0] if hasattr(y, "shape") else len(y)), held_out)
    validation = _safe_indexing(X, held_out), _safe_indexing(y, held_out)
    return make_dataset(_safe_indexing(X, training), _safe_indexing(y, training), validation=validation)
