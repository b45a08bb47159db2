"""A whole run: fit, test the best checkpoint, and write the model and its figures."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.loggers import CSVLogger
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment

from topk_train.atomic import write_text
from topk_train.data.dataset import Dataset
from topk_train.inference.calibration import fit_calibration
from topk_train.inference.saved_model import save_model
from topk_train.metrics import find_hits
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.callbacks.sample import Sample, SampleCallback
from topk_train.training.checkpoint import load_tensors, read_label_vectors
from topk_train.training.datamodule import TopKDataModule
from topk_train.training.module import TopKModule
from topk_train.training.resume import check_ranks, restore
from topk_train.training.strategy import strategy_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """`samples` holds "val", and "test" if there is one. `index` is empty on all ranks but the first."""

    metrics: dict[str, float]
    history: list[dict[str, float]]
    samples: dict[str, Sample]
    index: str = ""


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Its advice on workers, logging and cloud services does not apply to this trainer."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(pytorch_lightning|lightning_fabric).*")
        yield


def _trainer(
    module: TopKModule, callbacks: list[pl.Callback], loggers: list[Logger], precision: str, nodes: int
) -> pl.Trainer:
    # Left to guess its environment, Lightning would act on Slurm's signals.
    plugins: list[Any] = [LightningEnvironment()] if module.ranks.size == 1 else []
    if precision == "16-mixed":
        plugins.append(MixedPrecision("16-mixed", module.device.type, torch.amp.GradScaler(module.device.type)))
    elif precision == "bf16-mixed":
        plugins.append(MixedPrecision("bf16-mixed", module.device.type))
    return pl.Trainer(
        accelerator=module.device.type,
        devices=1,  # Of this process; the strategy knows the job.
        strategy=strategy_for(module.ranks, module.device, nodes),
        plugins=plugins,
        callbacks=callbacks,
        logger=loggers or False,
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        log_every_n_steps=0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        inference_mode=False,
    )


def fit_and_test(
    module: TopKModule,
    dataset: Dataset,
    keeper: CheckpointCallback,
    callbacks: list[pl.Callback],
    loggers: list[Logger],
    *,
    precision: str = "32-true",
    nodes: int = 1,
    resume_from: Path | None = None,
) -> RunResult:
    """Leaves the best checkpoint's weights in `module`. `callbacks` run before `keeper` judges their figures."""
    check_ranks(module, keeper, resume_from)
    sampler = SampleCallback()
    for callback in callbacks:
        if isinstance(callback, RetrievalCallback):
            callback.samples = sampler.samples
    data = TopKDataModule(dataset, module.schedule, module.ranks, module.device)
    with _quiet_lightning():
        trainer = _trainer(module, [sampler, *callbacks, keeper], loggers, precision, nodes)
        if resume_from is not None:
            restore(resume_from, module, keeper, getattr(trainer.precision_plugin, "scaler", None))
        replay_history(module.history, loggers)
        if module.step < module.schedule.total_steps and not keeper.has_stalled:
            trainer.fit(module, datamodule=data)
        metrics = {
            "train/seconds": module.seconds,
            "train/step_seconds": module.step_seconds,
            "train/steps": module.step,
        }
        is_best_loaded = keeper.best_step in (None, module.step)
        if not is_best_loaded:
            log.info("Testing the best checkpoint, from step %d.", keeper.best_step)
            load_tensors(keeper.best, module)
        if not (is_best_loaded and module.results):
            trainer.validate(module, datamodule=data, verbose=False)
        if keeper.best_step is None:  # Resumed past the last step, from a checkpoint that was never validated.
            keeper.best_step = module.step
            keeper.save(module)
        metrics |= {"train/best_step": keeper.best_step, **module.results}
        if dataset.test is not None:
            trainer.test(module, datamodule=data, verbose=False)
            metrics |= module.results
    return RunResult(metrics, module.history, sampler.samples)


def replay_history(history: list[dict[str, float]], loggers: list[Logger]) -> None:
    """A CSV logger starts its file anew, so it gets the checkpoint's history again; wandb continues by itself."""
    for logger in loggers:
        if isinstance(logger, CSVLogger):
            for entry in history:
                logger.log_metrics({key: value for key, value in entry.items() if key != "step"}, int(entry["step"]))


def export(
    folder: Path,
    module: TopKModule,
    dataset: Dataset,
    result: RunResult,
    best: Path,
    retrieval: RetrievalCallback,
    loss: dict[str, Any],
) -> RunResult:
    """On one rank, after training: build and measure the index, calibrate, and save the model."""
    if module.is_sharded:
        vectors = read_label_vectors(best, dataset.num_labels, module.encoder.dim)
    else:
        vectors = module.head.table.weight.detach().float().cpu()
    retrieval.samples = result.samples
    index, metrics = retrieval.build(vectors.numpy(), module, dataset), dict(result.metrics)
    for stage in result.samples:
        metrics |= retrieval.measure(index, dataset, stage)
    validated = result.samples["val"]
    save_model(
        folder,
        encoder=module.encoder.float(),
        featurizer=dataset.featurizer,
        label_vectors=vectors,
        label_names=dataset.label_names,
        label_counts=dataset.label_counts,
        train_rows=len(dataset.train),
        k=module.k,
        loss=loss,
        index=index,
        calibration=fit_calibration(
            validated.scores, find_hits(validated.ids, dataset.val.labels.take(validated.rows))
        ),
    )
    return RunResult(metrics, result.history, result.samples, index.description)


def write_metrics(path: Path, metrics: dict[str, float]) -> None:
    write_text(path, json.dumps(dict(sorted(metrics.items())), indent=2) + "\n")
