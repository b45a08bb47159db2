"""`fit`: one run, from its settings and its data to a trained model. The commands and the estimator all call it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn

from topk_train.data.dataset import Dataset
from topk_train.data.torch_datasets import from_torch
from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.inference.saved_model import SavedModel
from topk_train.kernels.runtime import choose_kernels
from topk_train.kernels.warm_up import warm_up
from topk_train.models.reranking.pool import first_stage_candidates
from topk_train.models.reranking.sources.sentences import load_sentence_encoder
from topk_train.parallel.job import choose_device, join_job
from topk_train.training import builders, continuation, run_files
from topk_train.training.baseline import with_baseline
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.callbacks.progress import ProgressCallback
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.callbacks.support import SupportCallback
from topk_train.training.checks import check_monitor, check_setup
from topk_train.training.config import TrainConfig
from topk_train.training.defaults import Statistics
from topk_train.training.export import export_model
from topk_train.training.host import automatic_threads, training_process
from topk_train.training.loggers import finish_loggers
from topk_train.training.loop import train_and_test
from topk_train.training.memory import check_memory
from topk_train.training.presets import AUTO
from topk_train.training.reranking.fitting import add_second_stage
from topk_train.training.resolve import build_loss, resolve
from topk_train.training.result import TrainedModel
from topk_train.training.resume import (
    check_identity,
    find_checkpoint,
    run_identity,
    saved_identity,
    with_text_options_of,
)
from topk_train.training.served_tables import ServedTables
from topk_train.training.sources import load_dataset
from topk_train.training.updating.memory import gather_gradient_roots, resume_adagrad
from topk_train.training.updating.update import Update, plan_update, with_memory

log = logging.getLogger(__name__)

NO_SECOND_STAGE = {"rerank": "none", "rerank_encoder": None}


def fit(
    config: TrainConfig,
    dataset: Dataset | torch.utils.data.Dataset | None = None,
    *,
    encoder: nn.Module | None = None,
    callbacks: Sequence[pl.Callback] = (),
    build_model: bool = True,
    write_report: Callable[..., None] | None = None,
    start: SavedModel | None = None,
) -> TrainedModel:
    """Train a model, test its best weights, and return it in memory.

    No file is written unless `config.output_dir` is set, and the process keeps its seeds, threads, logging and signal
    handlers. In a job of several ranks, which torchrun or srun has started, every rank makes the same call.

    Args:
        config: The settings; see `TrainConfig.from_options`.
        dataset: From `from_arrays`, or a torch `Dataset` of (input, labels). None reads what `config.data` names.
        encoder: Your own module, in place of `config.model`; see `ExternalEncoder`. A copy of it is trained.
        callbacks: Lightning callbacks, beside those of `config.callbacks`.
        build_model: If False, the run ends with its figures, and builds no index and no model.
        write_report: `topk_train.reports.html.write_report`, to add `report.html` to `config.output_dir`.
        start: A model in memory to update, in place of the folder that `config.init_from` names. It is not changed.

    Raises:
        UserError: For a bad setting or bad data, before any training. `DivergenceError` if the loss stops being finite.

    Example:
        >>> from topk_train import from_arrays
        >>> texts, labels = ["green tea", "black ink", "oak desk"] * 8, ["drink", "pen", "wood"] * 8
        >>> model = fit(TrainConfig.from_options({"k": 1, "trainer.max_epochs": 2}), from_arrays(texts, labels))
        >>> model.predict(["tea"])[0].labels
        ['drink']
    """
    # Everything that can be refused without the data is refused first.
    if not isinstance(config, TrainConfig):
        raise UserError(f"config must be a TrainConfig, as from TrainConfig.from_options; got {type(config).__name__}")
    named = {f"callbacks.{name}": part for name, part in config.callbacks.items() if part is not None}
    callbacks = [*(builders.build_component(part, key) for key, part in named.items()), *callbacks]
    if start is not None:
        config = config.with_options({"init_from": config.init_from or "a model in memory"})
    check_setup(config, callbacks, encoder)
    folder = None if config.output_dir == AUTO else Path(config.output_dir).expanduser()
    checkpoint, may_keep_rows = None, config.rerank != "none"
    if folder is not None:
        run_files.check_run_folder(folder)
        checkpoint = find_checkpoint(config.resume, folder)
    if checkpoint is not None:
        config = with_text_options_of(checkpoint, config)

    trainer = config.trainer
    threads = automatic_threads(trainer.devices) if trainer.threads == AUTO else trainer.threads
    job = join_job(choose_device(config.device), trainer.devices, trainer.num_nodes, trainer.timeout_minutes)  # type: ignore[arg-type]
    with job as (ranks, device), training_process(threads, ranks.rank, device, trainer.kernels, trainer.tf32):
        # The data settles every `auto`.
        start = start or continuation.load_start(config, encoder)
        as_read = _as_dataset(dataset, config, start)
        update = None if start is None else plan_update(config, as_read, start)
        if update is not None:
            start, as_read = update.start, update.dataset
        given = {"device": device.type, "trainer.threads": threads} | ({} if build_model else NO_SECOND_STAGE)
        config = _settle(config.with_options(given), as_read, update, checkpoint, has_own_encoder=encoder is not None)
        check_monitor(config, callbacks, knows_p=as_read.val.p is not None)
        identity = run_identity(config, as_read, encoder)
        if checkpoint is not None:
            check_identity(checkpoint, identity)

        # The parts are built. A pretrained encoder replaces the data's features with its own.
        choose_kernels(config.trainer.kernels)
        check_memory(config, as_read, ranks, device)
        built_encoder, data = builders.build_encoder(config, as_read, start, encoder)
        check_memory(config, data, ranks, device, built_encoder.dim)
        if device.type == "cpu":
            warm_up(builders.table_dtype(config), with_clusters=config.head.name == "shortlist")
        module = builders.build_module(config, data, built_encoder, build_loss(config.loss, config.k), ranks, device)
        shown_depth, may_rerank = module.depth, config.rerank != "none"
        if may_rerank:  # The second stage takes its candidates from the rankings that evaluation makes anyway.
            module.depth = min(max(shown_depth, first_stage_candidates(config.k)), data.num_labels)
        sentence_encoder = None
        if may_rerank and config.rerank_encoder is not None and ranks.rank == 0:  # A wrong name fails before training.
            sentence_encoder = load_sentence_encoder(config.rerank_encoder, data)
        if checkpoint is None:
            with module.stepping():
                builders.start_labels(config, module.head, built_encoder, data, start)
            if update is not None:
                resume_adagrad(module, update.memory.gradient_roots)
        best = BestWeightsCallback(config.checkpoint.monitor, config.checkpoint.patience)
        loggers = []
        if folder is not None:
            best = CheckpointCallback(folder / "checkpoints", identity, **config.checkpoint.to_tree())
            if ranks.rank == 0:
                run_files.write_config(folder, config)
                run = {"output_dir": folder, "config": config.to_tree(), "is_resumed": checkpoint is not None}
                loggers = builders.build_component(config.logger, "logger", **run)

        # Lightning trains and tests.
        displays = [SupportCallback(trainer.log_every_n_steps), ProgressCallback(trainer.enable_progress_bar)]
        tables = ServedTables(module, config.table_bits if build_model else 32)
        finish_labels = builders.label_finisher(config, built_encoder, data)
        finish_labels = tables.after(finish_labels if update is None else update.label_finisher(finish_labels))
        result = train_and_test(
            module,
            data,
            best,
            [*callbacks, *displays],
            loggers,
            precision=trainer.precision,
            nodes=trainer.num_nodes,
            resume_from=checkpoint,
            finish_labels=finish_labels,
        )
        deep_samples = result.samples
        result = replace(result, samples={stage: sample.best(shown_depth) for stage, sample in deep_samples.items()})
        gradient_roots = gather_gradient_roots(module) if build_model else {}
        label_vectors = tables.gather_labels(folder) if build_model else None

    # Rank 0 alone makes the model and writes the files. The others have left, so that none waits into a timeout.
    predictor = None
    if label_vectors is not None:
        with training_process(threads, ranks.rank, device, config.trainer.kernels):
            retrieval = next((c for c in callbacks if isinstance(c, RetrievalCallback)), RetrievalCallback("exact"))
            retrieval.earlier_queries = None if update is None else update.memory.index_queries
            loss = {"name": config.loss.name, **config.loss.options}
            model, result = export_model(module, label_vectors, data, result, retrieval, loss, tables.row_encoder())
            if update is not None:
                model, result = update.finish(config, model, result, deep_samples, callbacks)
            if may_rerank and (update is None or update.fits_second_stage(config)):
                parts = callbacks, sentence_encoder, update.extended_sources() if update else None
                model, result = add_second_stage(config, model, data, result, deep_samples, *parts)
            if may_rerank:
                config = config.with_options({"rerank": "always"} if model.second_stage else NO_SECOND_STAGE)
        predictor = Predictor(
            with_memory(
                model, config, as_read, gradient_roots, deep_samples["val"], update, may_keep_rows=may_keep_rows
            )
        )
        if getattr(config.callbacks.get("retrieval"), "kind", None) == AUTO:
            config = config.with_options({"callbacks.retrieval.kind": "ivfpq" if model.index.codes else "exact"})
    result = with_baseline(result, data, config.k, warn=ranks.rank == 0)
    if update is not None:
        result = update.without_empty_figures(result)
    if folder is not None and ranks.rank == 0:
        run_files.write_results(folder, config, result.metrics, predictor)
        if write_report is not None:
            write_report(folder / "report.html", result, data, config.to_tree(), as_read.test or as_read.val)
        finish_loggers(loggers, result, data)
    return TrainedModel(config, result, predictor)


def _as_dataset(given: object, config: TrainConfig, start: SavedModel | None) -> Dataset:
    if given is None:
        dataset = load_dataset(config, start)
    elif isinstance(given, torch.utils.data.Dataset):
        dataset = from_torch(given, **config.data.options)
    elif not isinstance(given, Dataset):
        raise UserError(f"dataset must come from from_arrays, or be a torch Dataset; got {type(given).__name__}")
    elif config.data.options and config.data.import_path is None:
        key = next(iter(config.data.options))
        raise UserError(f"data.{key} has no effect on a dataset that is made already; pass {key}= to from_arrays")
    else:
        dataset = given
    if start is not None:
        continuation.check_data_continues(dataset, start)
    return dataset


def _settle(
    config: TrainConfig, dataset: Dataset, update: Update | None, checkpoint: Path | None, *, has_own_encoder: bool
) -> TrainConfig:
    """Resolve `config` for this data and for any run that it continues, and log the choices that matter most."""
    as_given = config
    if update is not None:
        config = update.with_defaults(continuation.with_model_of(update.start, config))
    elif has_own_encoder:
        config = config.with_options({"model.kind": "external"})
    # A resumed run keeps the automatic choices that it began with, even if it is now given more epochs.
    earlier = None if checkpoint is None else saved_identity(checkpoint)
    config = resolve(config, Statistics.of(dataset), earlier)
    if update is not None:
        config = update.with_gentler_rates(config, as_given)
    log.info(
        "Training %s with loss=%s, k=%d, head=%s, strategy=%s on %s rows and %s labels; batch %d, %g epochs.",
        *(config.model.import_path or config.model.kind, config.loss.name, config.k, config.head.name),
        *(config.strategy.name, f"{len(dataset.train):,}", f"{dataset.num_labels:,}"),
        *(config.data.batch_size, config.trainer.max_epochs),
    )
    if config.head.name == "shortlist" and config.head.probes * config.head.cluster_size >= dataset.num_labels:
        log.info("With so few labels, the shortlist's probes reach all clusters, and it scores about all labels.")
    return config
