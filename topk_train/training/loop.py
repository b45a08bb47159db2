"""Runs Lightning's loop: trains, goes back to the best weights, and tests them."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment

from topk_train.data.dataset import Dataset
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.callbacks.sample import SampleCallback
from topk_train.training.datamodule import TopKDataModule
from topk_train.training.host import OwnSigtermHandler, quiet_lightning
from topk_train.training.loggers import replay_history
from topk_train.training.module import TopKModule
from topk_train.training.result import RunResult
from topk_train.training.resume import check_ranks_agree, restore_run
from topk_train.training.strategy import strategy_for

log = logging.getLogger(__name__)


def _build_trainer(
    module: TopKModule, callbacks: list[pl.Callback], loggers: Sequence[Logger], precision: str, nodes: int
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
        logger=list(loggers) or False,
        # One of Lightning's epochs lasts until the next validation, and a callback ends the run.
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


def train_and_test(
    module: TopKModule,
    dataset: Dataset,
    best: BestWeightsCallback,
    callbacks: Sequence[pl.Callback],
    loggers: Sequence[Logger],
    *,
    precision: str = "32-true",
    nodes: int = 1,
    resume_from: Path | None = None,
    finish_labels: Callable[[torch.Tensor, range], None] | None = None,
) -> RunResult:
    """Train `module`, leave its best weights in it, and measure those on the validation and test rows.

    Args:
        module: The model, with its optimiser set.
        dataset: The data in the form that the encoder reads.
        best: Judges each validation and keeps the best weights, in memory or as checkpoints.
        callbacks: They run before `best`, which can therefore judge by their figures.
        loggers: Lightning's loggers; none on ranks above 0.
        precision: As `trainer.precision`.
        nodes: The machines of the job.
        resume_from: A checkpoint to continue from, for which `best` must be a `CheckpointCallback`.
        finish_labels: Changes the best label vectors in place before they are measured. Checkpoints do not see it.
    """
    check_ranks_agree(module, best, resume_from)
    sampler = SampleCallback()
    for callback in callbacks:
        if isinstance(callback, RetrievalCallback):
            callback.samples = sampler.samples
    data = TopKDataModule(dataset, module.schedule, module.ranks, module.device)
    with quiet_lightning():
        trainer = _build_trainer(module, [OwnSigtermHandler(), sampler, *callbacks, best], loggers, precision, nodes)
        if resume_from is not None:
            assert isinstance(best, CheckpointCallback)
            restore_run(resume_from, module, best, getattr(trainer.precision_plugin, "scaler", None))
            replay_history(module.history, loggers)
        if module.step < module.schedule.total_steps and not best.has_stalled:
            trainer.fit(module, datamodule=data)
        metrics: dict[str, Any] = {
            "train/seconds": module.seconds,
            "train/step_seconds": module.step_seconds,
            "train/steps": module.step,
        }
        if best.best_step not in (None, module.step):
            log.info("Testing the best weights, from step %d.", best.best_step)
            best.load_best(module)
            module.results = {}
        if best.best_step is None:  # The run resumed past its last step, from a checkpoint that was never validated.
            trainer.validate(module, datamodule=data, verbose=False)  # Saving needs the trainer, which this attaches.
            best.best_step = module.step
            best.save(module)
        if finish_labels is not None:
            finish_labels(module.head.table.weight, module.head.labels)
            module.results = {}
        if not module.results:
            trainer.validate(module, datamodule=data, verbose=False)
        metrics |= {"train/best_step": best.best_step, **module.results}
        if dataset.test is not None:
            trainer.test(module, datamodule=data, verbose=False)
            metrics |= module.results
    return RunResult(metrics, module.history, sampler.samples)
