"""The second part of a run, which every rank makes: builds the encoder and the head, trains them and tests them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger

from topk_train.data.dataset import Dataset
from topk_train.kernels.runtime import choose_kernels
from topk_train.kernels.warm_up import warm_up
from topk_train.models.reranking.pool import first_stage_candidates
from topk_train.models.reranking.sources.sentences import load_sentence_encoder
from topk_train.parallel.ranks import Ranks
from topk_train.training import builders, run_files
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.callbacks.progress import ProgressCallback
from topk_train.training.callbacks.sample import Sample
from topk_train.training.callbacks.support import SupportCallback
from topk_train.training.loop import train_and_test
from topk_train.training.memory import check_memory
from topk_train.training.module import TopKModule
from topk_train.training.resolve import build_loss
from topk_train.training.result import RunResult
from topk_train.training.run_plan import RunPlan
from topk_train.training.served_tables import ServedTables
from topk_train.training.updating.memory import resume_adagrad


@dataclass(frozen=True)
class FirstStage:
    """A trained encoder and head, with what the rest of the run needs of their training.

    Attributes:
        module: Holds the best weights, rounded as they will be served.
        tables: Their served form.
        data: The dataset in the form that the encoder reads.
        result: The figures.
        deep_samples: The rankings of `result`, as deep as a second stage needs them.
        loggers: They are still open.
        sentence_encoder: That of `rerank_encoder`, on rank 0. It is loaded early, so that a wrong name fails at once.
    """

    module: TopKModule
    tables: ServedTables
    data: Dataset
    result: RunResult
    deep_samples: dict[str, Sample]
    loggers: list[Logger]
    sentence_encoder: Any


def train_first_stage(
    plan: RunPlan, callbacks: Sequence[pl.Callback], folder: Path | None, ranks: Ranks, device: torch.device
) -> FirstStage:
    """Train by `plan`. With a `folder`, checkpoints and logs go there."""
    config, trainer, update = plan.config, plan.config.trainer, plan.update

    # The parts are built. A pretrained encoder replaces the data's features with its own.
    choose_kernels(trainer.kernels)
    check_memory(config, plan.dataset, ranks, device)
    encoder, data = builders.build_encoder(config, plan.dataset, plan.start, plan.own_encoder)
    check_memory(config, data, ranks, device, encoder.dim)  # Only now is the size of every encoder's output known.
    if device.type == "cpu":
        warm_up(builders.table_dtype(config), with_clusters=config.head.name == "shortlist")
    module = builders.build_module(config, data, encoder, build_loss(config.loss, config.k), ranks, device)
    shown_depth, sentence_encoder = module.depth, None
    if config.rerank != "none":  # The second stage takes its candidates from the rankings that evaluation makes anyway.
        module.depth = min(max(shown_depth, first_stage_candidates(config.k)), data.num_labels)
    if config.rerank_encoder is not None and ranks.rank == 0:
        sentence_encoder = load_sentence_encoder(config.rerank_encoder, data)
    if plan.checkpoint is None:
        with module.stepping():
            builders.start_labels(config, module.head, encoder, data, plan.start)
        if update is not None:
            resume_adagrad(module, update.memory.gradient_roots)

    best, loggers = BestWeightsCallback(config.checkpoint.monitor, config.checkpoint.patience), []
    if folder is not None:
        best = CheckpointCallback(folder / "checkpoints", plan.identity, **config.checkpoint.to_tree())
        if ranks.rank == 0:
            run_files.write_config(folder, config)
            run = {"output_dir": folder, "config": config.to_tree(), "is_resumed": plan.checkpoint is not None}
            loggers = builders.build_component(config.logger, "logger", **run)

    # Lightning trains and tests. In between, the best label vectors get their last changes and their served form.
    displays = [SupportCallback(trainer.log_every_n_steps), ProgressCallback(trainer.enable_progress_bar)]
    tables, finish_labels = ServedTables(module, config.table_bits), builders.label_finisher(config, encoder, data)
    result = train_and_test(
        module,
        data,
        best,
        [*callbacks, *displays],
        loggers,
        precision=trainer.precision,
        nodes=trainer.num_nodes,
        resume_from=plan.checkpoint,
        finish_labels=tables.after(finish_labels if update is None else update.label_finisher(finish_labels)),
    )
    shown = replace(result, samples={stage: sample.best(shown_depth) for stage, sample in result.samples.items()})
    return FirstStage(module, tables, data, shown, result.samples, loggers, sentence_encoder)
