"""One training run in this process, from its config to its folder."""

import logging
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf

from topk_train.atomic import write_text
from topk_train.cli import builders, settings
from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.inference.saved_model import load_model, resolve_device
from topk_train.kernels.warm_up import warm_up
from topk_train.losses.surrogate import Surrogate
from topk_train.metrics import propensity_weights
from topk_train.models.encoder import Encoder
from topk_train.models.table import Table
from topk_train.parallel.job import join_job
from topk_train.parallel.ranks import Ranks
from topk_train.reports.html import write_report
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.callbacks.progress import ProgressCallback
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.callbacks.support import SupportCallback
from topk_train.training.loggers import finish_loggers
from topk_train.training.module import TopKModule
from topk_train.training.optimizer import CompositeOptimizer, DenseRule
from topk_train.training.resume import check_identity, find_checkpoint
from topk_train.training.run import RunResult, export, fit_and_test, write_metrics
from topk_train.training.run_files import check_run_folder
from topk_train.training.table_optimizer import TableRule

log = logging.getLogger(__name__)

SHOWN_LABELS = 10  # The least depth of the rankings that calibration and the report get.


def _label_weights(config: DictConfig, dataset: Dataset) -> torch.Tensor | None:
    """Inverse propensities to a power, with a mean of 1 over the training labels."""
    if not config.rare_label_power:
        return None
    weights = propensity_weights(dataset.label_counts, len(dataset.train)) ** config.rare_label_power
    return torch.from_numpy(weights * dataset.label_counts.sum() / (weights @ dataset.label_counts))


def _dtype(config: DictConfig) -> torch.dtype:
    return torch.float64 if config.trainer.precision == "64-true" else torch.float32


def build_module(
    config: DictConfig, dataset: Dataset, encoder: Encoder, surrogate: Surrogate, ranks: Ranks, device: torch.device
) -> TopKModule:
    module = TopKModule(
        encoder,
        builders.build_head(config, dataset.num_labels, encoder.dim, ranks),
        surrogate,
        builders.build_schedule(config, len(dataset.train)),
        ranks,
        k=config.k,
        depth=max(SHOWN_LABELS, config.k, *config.callbacks.ranking.ks),
        label_reduction=config.label_reduction,
        label_weights=_label_weights(config, dataset),
    )
    module.to(device, _dtype(config))
    tables = config.optim.tables
    # Gradients are means over a step's rows, so the damping is scaled to mean the same at any batch size.
    one_row = 1 / (config.data.batch_size * config.trainer.accumulate_grad_batches) ** 2 / encoder.dim
    label_rule = TableRule(tables.name, tables.lr, tables.weight_decay, tables.damping * one_row)
    feature_rule = replace(label_rule, lr=tables.lr * tables.feature_lr_ratio)
    rules = {table: feature_rule for table in encoder.modules() if isinstance(table, Table)}
    module.optimizer = CompositeOptimizer(
        module,
        DenseRule(**settings.plain(config.optim.dense)),
        rules | {module.head.table: label_rule},
        ranks,
        sharded=module.head.table if module.is_sharded else None,
        max_norm=config.trainer.gradient_clip_val,
    )
    return module


def _check_combination(config: DictConfig) -> None:
    surrogate = None if config.loss.name == settings.AUTO else builders.build_surrogate(config)
    if config.head.name == "shortlist" and surrogate is not None and not surrogate.is_sparse:
        raise UserError(
            f"head=shortlist needs a sparse loss, and every score counts in {surrogate.name}; use head=auto"
        )
    if config.strategy.name == "single" and config.trainer.devices * config.trainer.num_nodes > 1:
        raise UserError("strategy=single uses one device; choose strategy=ddp or strategy=sharded")


def _set_up_process(config: DictConfig, ranks: Ranks) -> None:
    torch.set_flush_denormal(True)
    if config.trainer.threads == settings.AUTO:
        shared = 1 if "OMP_NUM_THREADS" in os.environ else config.trainer.devices
        config.trainer.threads = max(1, torch.get_num_threads() // shared)
    torch.set_num_threads(config.trainer.threads)
    if ranks.rank > 0:
        logging.getLogger("topk_train").setLevel(logging.ERROR)


def train(config: DictConfig, overrides: Collection[str] = (), *, save_model: bool = True) -> RunResult:
    """Run this rank's part of a job; `config.output_dir` must be a path. Afterwards `config` holds no `auto`.

    `overrides` are the user's, which win over an experiment's `per_loss` table. Without `save_model`, the run ends
    with its metrics: no index, model or report is made.
    """
    settings.apply_per_loss(config, overrides)
    settings.check(config)
    _check_combination(config)
    nodes = {name: node for name, node in config.callbacks.items() if node is not None}
    callbacks: list[pl.Callback] = [builders.instantiate(node, f"callbacks.{name}") for name, node in nodes.items()]
    callbacks += [
        SupportCallback(config.trainer.log_every_n_steps),
        ProgressCallback(config.trainer.enable_progress_bar),
    ]
    folder = Path(config.output_dir)
    check_run_folder(folder)
    checkpoint = find_checkpoint(config.resume, folder)

    job = (config.trainer.devices, config.trainer.num_nodes, config.trainer.timeout_minutes)
    with join_job(resolve_device(config.device), *job) as (ranks, device):
        _set_up_process(config, ranks)
        config.device = device.type
        start = None if config.init_from is None else load_model(config.init_from)
        dataset = builders.load_dataset(config, start)
        builders.choose_loss(config, dataset)
        surrogate = builders.build_surrogate(config)
        surrogate.check_labels(dataset.num_labels)
        builders.resolve(config, dataset, surrogate, ranks, start)
        settings.check(config, resolved=True)
        identity = builders.identity(config, dataset)
        if checkpoint is not None:
            check_identity(checkpoint, identity)
        as_read = dataset.test or dataset.val  # A frozen encoder replaces the images that the report shows.
        encoder, dataset = builders.build_encoder(config, dataset, start)
        if device.type == "cpu":
            warm_up(_dtype(config), with_clusters=config.head.name == "shortlist")
        module = build_module(config, dataset, encoder, surrogate, ranks, device)
        if checkpoint is None:
            with module.stepping():
                builders.start_labels(config, module.head, encoder, dataset, start)

        loggers = []
        if ranks.rank == 0:
            write_text(folder / "config.yaml", OmegaConf.to_yaml(config, resolve=True))
            is_resumed = checkpoint is not None
            loggers = builders.instantiate(
                config.logger, "logger", output_dir=folder, config=settings.plain(config), is_resumed=is_resumed
            )
        keeper = CheckpointCallback(folder / "checkpoints", identity, **settings.plain(config.checkpoint))
        options = {"precision": config.trainer.precision, "nodes": config.trainer.num_nodes, "resume_from": checkpoint}
        result = fit_and_test(module, dataset, keeper, callbacks, loggers, **options)

    if ranks.rank == 0:
        if save_model:
            retrieval = next(
                (item for item in callbacks if isinstance(item, RetrievalCallback)), RetrievalCallback("exact")
            )
            loss = {key: value for key, value in settings.plain(config.loss).items() if key != "_target_"}
            result = export(folder / "model", module, dataset, result, keeper.best, retrieval, loss)
            is_exact = result.index.startswith("exact")
            settings.fill(config, {"callbacks.retrieval.kind": "exact" if is_exact else "ivfpq"})
            write_text(folder / "config.yaml", OmegaConf.to_yaml(config, resolve=True))
        write_metrics(folder / "metrics.json", result.metrics)
        if save_model:
            write_report(folder / "report.html", result, dataset, settings.plain(config), as_read)
        finish_loggers(loggers, result, dataset)
    return result
