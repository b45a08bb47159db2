"""`fit`: one run, from its settings and its data to a trained model. The commands and the estimator all call it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.inference.saved_model import SavedModel
from topk_train.inference.tables import VectorTable
from topk_train.parallel.job import choose_device, join_job
from topk_train.training import builders, run_files
from topk_train.training.baseline import with_baseline
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.checks import check_monitor, check_setup
from topk_train.training.config import TrainConfig
from topk_train.training.export import export_model
from topk_train.training.first_stage import FirstStage, train_first_stage
from topk_train.training.host import automatic_threads, training_process
from topk_train.training.loggers import finish_loggers
from topk_train.training.presets import AUTO
from topk_train.training.reranking.fitting import add_second_stage
from topk_train.training.result import RunResult, TrainedModel
from topk_train.training.resume import (
    find_checkpoint,
    with_text_options_of,
)
from topk_train.training.run_plan import RunPlan, plan_run
from topk_train.training.updating.memory import gather_gradient_roots
from topk_train.training.updating.update import with_memory

NO_SECOND_STAGE = {"rerank": "none", "rerank_encoder": None}
FIGURES_ALONE = {**NO_SECOND_STAGE, "table_bits": 32}  # For a run that builds no model.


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
    checkpoint = None
    if folder is not None:
        run_files.check_run_folder(folder)
        checkpoint = find_checkpoint(config.resume, folder)
    if checkpoint is not None:
        config = with_text_options_of(checkpoint, config)

    trainer = config.trainer
    threads = automatic_threads(trainer.devices) if trainer.threads == AUTO else trainer.threads
    job = join_job(choose_device(config.device), trainer.devices, trainer.num_nodes, trainer.timeout_minutes)  # type: ignore[arg-type]
    with job as (ranks, device), training_process(threads, ranks.rank, device, trainer.kernels, trainer.tf32):
        given = {"device": device.type, "trainer.threads": threads} | ({} if build_model else FIGURES_ALONE)
        plan = plan_run(config.with_options(given), dataset, encoder, start, checkpoint)
        check_monitor(plan.config, callbacks, knows_p=plan.dataset.val.p is not None)
        first = train_first_stage(plan, callbacks, folder, ranks, device)
        gradient_roots = gather_gradient_roots(first.module) if build_model else {}
        label_vectors = first.tables.gather_labels(folder) if build_model else None

    # Rank 0 alone makes the model and writes the files. The others have left, so that none waits into a timeout.
    config, result, predictor = plan.config, first.result, None
    if label_vectors is not None:
        with training_process(threads, ranks.rank, device, config.trainer.kernels):
            config, result, predictor = _make_model(plan, first, label_vectors, gradient_roots, callbacks)
    result = with_baseline(result, first.data, config.k, warn=ranks.rank == 0)
    if plan.update is not None:
        result = plan.update.without_empty_figures(result)
    if folder is not None and ranks.rank == 0:
        run_files.write_results(folder, config, result.metrics, predictor)
        if write_report is not None:
            shown_rows = plan.dataset.test or plan.dataset.val
            write_report(folder / "report.html", result, first.data, config.to_tree(), shown_rows)
        finish_loggers(first.loggers, result, first.data)
    return TrainedModel(config, result, predictor)


def _make_model(
    plan: RunPlan,
    first: FirstStage,
    label_vectors: VectorTable,
    gradient_roots: dict[str, np.ndarray],
    callbacks: Sequence[pl.Callback],
) -> tuple[TrainConfig, RunResult, Predictor]:
    """Add the index, the second stage and what updates need. The config then says what became of its last `auto`s."""
    config, update, samples = plan.config, plan.update, first.deep_samples
    retrieval = next((part for part in callbacks if isinstance(part, RetrievalCallback)), RetrievalCallback("exact"))
    retrieval.earlier_queries = None if update is None else update.memory.index_queries
    loss, encoder = {"name": config.loss.name, **config.loss.options}, first.tables.row_encoder()
    model, result = export_model(first.module, label_vectors, first.data, first.result, retrieval, loss, encoder)
    if getattr(config.callbacks.get("retrieval"), "kind", None) == AUTO:
        config = config.with_options({"callbacks.retrieval.kind": "ivfpq" if model.index.codes else "exact"})

    if update is not None:
        model, result = update.finish(config, model, result, samples, callbacks)
    if config.rerank != "none":
        if update is None or update.fits_second_stage(config):
            sources = None if update is None else update.extended_sources()
            parts = (samples, callbacks, first.sentence_encoder, sources)
            model, result = add_second_stage(config, model, first.data, result, *parts)
        config = config.with_options({"rerank": "always"} if model.second_stage else NO_SECOND_STAGE)

    keeps_rows = plan.may_keep_rows
    model = with_memory(model, config, plan.dataset, gradient_roots, samples["val"], update, may_keep_rows=keeps_rows)
    return config, result, Predictor(model)
