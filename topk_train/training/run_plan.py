"""The first part of a run: reads the data, gives every `auto` its value, and refuses what cannot work."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from topk_train.data.dataset import Dataset
from topk_train.data.torch_datasets import from_torch
from topk_train.errors import UserError
from topk_train.inference.saved_model import SavedModel
from topk_train.training import continuation
from topk_train.training.config import TrainConfig
from topk_train.training.defaults import Statistics
from topk_train.training.resolve import resolve
from topk_train.training.resume import check_identity, run_identity, saved_identity
from topk_train.training.sources import load_dataset
from topk_train.training.updating.update import Update, plan_update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    """All that is decided before anything is built.

    Attributes:
        config: The resolved settings.
        dataset: The data as it was read.
        own_encoder: The user's module, if any.
        update: How the run continues a model, if it does.
        checkpoint: What it resumes from, if anything.
        identity: What a later run must share with this one to resume it.
        may_keep_rows: Whether the user allows the model to hold features of training rows.
    """

    config: TrainConfig
    dataset: Dataset
    own_encoder: nn.Module | None
    update: Update | None
    checkpoint: Path | None
    identity: dict[str, Any]
    may_keep_rows: bool

    @property
    def start(self) -> SavedModel | None:
        """The model that the run continues."""
        return None if self.update is None else self.update.start


def plan_run(
    config: TrainConfig, given: object, encoder: nn.Module | None, start: SavedModel | None, checkpoint: Path | None
) -> RunPlan:
    """Plan the run of `fit`'s arguments, of which `given` is the dataset, and log the choices that matter most."""
    start = start or continuation.load_start(config, encoder)
    dataset, as_given, update = _as_dataset(given, config, start), config, None
    if start is not None:
        continuation.check_data_continues(dataset, start)
        update = plan_update(config, dataset, start)
        dataset, config = update.dataset, update.with_defaults(continuation.with_model_of(update.start, config))
    elif encoder is not None:
        config = config.with_options({"model.kind": "external"})
    # A resumed run keeps the automatic choices that it began with, even if it is now given more epochs.
    config = resolve(config, Statistics.of(dataset), None if checkpoint is None else saved_identity(checkpoint))
    if update is not None:
        config = update.with_gentler_rates(config, as_given)
    _log_choices(config, dataset)

    identity = run_identity(config, dataset, encoder)
    if checkpoint is not None:
        check_identity(checkpoint, identity)
    return RunPlan(config, dataset, encoder, update, checkpoint, identity, may_keep_rows=as_given.rerank != "none")


def _as_dataset(given: object, config: TrainConfig, start: SavedModel | None) -> Dataset:
    if given is None:
        return load_dataset(config, start)
    if isinstance(given, torch.utils.data.Dataset):
        return from_torch(given, **config.data.options)
    if not isinstance(given, Dataset):
        raise UserError(f"dataset must come from from_arrays, or be a torch Dataset; got {type(given).__name__}")
    if config.data.options and config.data.import_path is None:
        key = next(iter(config.data.options))
        raise UserError(f"data.{key} has no effect on a dataset that is made already; pass {key}= to from_arrays")
    return given


def _log_choices(config: TrainConfig, dataset: Dataset) -> None:
    log.info(
        "Training %s with loss=%s, k=%d, head=%s, strategy=%s on %s rows and %s labels; batch %d, %g epochs.",
        *(config.model.import_path or config.model.kind, config.loss.name, config.k, config.head.name),
        *(config.strategy.name, f"{len(dataset.train):,}", f"{dataset.num_labels:,}"),
        *(config.data.batch_size, config.trainer.max_epochs),
    )
    if config.head.name == "shortlist" and config.head.probes * config.head.cluster_size >= dataset.num_labels:
        log.info("With so few labels, the shortlist's probes reach all clusters, and it scores about all labels.")
