"""Makes one run of a comparison."""

import hashlib
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from topk_train.cli import builders, fitting
from topk_train.cli.compare_plan import Plan
from topk_train.data.assembly import ModelStart
from topk_train.data.dataset import Dataset
from topk_train.errors import DivergenceError
from topk_train.inference.saved_model import load_model
from topk_train.reports.comparison.ledger import Record
from topk_train.reports.comparison.study import Job
from topk_train.training.callbacks.checkpoints import LOWER_IS_BETTER
from topk_train.training.callbacks.cpu_time import CPU_SECONDS, CpuTimeCallback, cpu_seconds
from topk_train.training.checkpoint import remove_checkpoints


def is_lower_better(metric: str) -> bool:
    return metric.endswith(LOWER_IS_BETTER)


def describe_data(config: DictConfig) -> tuple[str, bool]:
    """A digest of the data, test rows included, and whether there are any."""
    dataset = builders.load_dataset(config, None if config.init_from is None else load_model(config.init_from))
    digest = hashlib.sha256(dataset.fingerprint.encode())
    if (test := dataset.test) is not None:
        inputs = test.features.dense if test.features.bags is None else test.features.bags.ids
        for array in (test.labels.offsets, test.labels.ids, inputs):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest(), test is not None


def without_test(source: str, start: ModelStart | None = None, **options: Any) -> Dataset:
    """The data source of a trial: the one named `source`, less its test split."""
    load = get_object(source)
    if start is not None and "start" in inspect.signature(load).parameters:
        options["start"] = start
    return replace(load(**options), test=None)


@contextmanager
def _warnings_only() -> Iterator[None]:
    """A comparison logs one line a run."""
    logger = logging.getLogger("topk_train")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _job_config(base: DictConfig, job: Job) -> DictConfig:
    config = deepcopy(base)
    changes: dict[str, Any] = {
        **job.settings,
        "seed": base.seed + job.seed_offset,
        "output_dir": str(job.folder),
        "resume": str(job.finished_in or "auto"),
        "callbacks.cpu_time": {"_target_": f"{CpuTimeCallback.__module__}.{CpuTimeCallback.__name__}"},
    }
    if not job.sees_test:
        changes |= {"data.source": base.data._target_, "data._target_": f"{__name__}.{without_test.__name__}"}
    for key, value in changes.items():
        OmegaConf.update(config, key, value, force_add=True)
    return config


def train_job(plan: Plan, job: Job) -> Record:
    config = _job_config(plan.configs[job.loss], job)
    if job.finished_in is not None:
        remove_checkpoints(job.folder / "checkpoints")  # What an interrupted test has left.
    try:
        with _warnings_only():
            result = fitting.train(config, save_model=False)
        metrics = result.metrics | {CPU_SECONDS: cpu_seconds(result.history)}
    except DivergenceError:
        metrics = {}
    values = {key: value for key in plan.searched_keys if (value := OmegaConf.select(config, key)) is not None}
    return Record(config.seed, config.checkpoint.monitor, values, metrics)
