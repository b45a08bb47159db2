"""Makes one run of a comparison."""

import hashlib
import logging
from dataclasses import replace

import numpy as np
from omegaconf import DictConfig

from topk_train.cli.compare_plan import Plan
from topk_train.cli.settings import typed_config
from topk_train.errors import DivergenceError
from topk_train.reports.comparison.ledger import Record
from topk_train.reports.comparison.study import Job
from topk_train.training.callbacks.best_weights import LOWER_IS_BETTER
from topk_train.training.callbacks.cpu_time import CPU_SECONDS, CpuTimeCallback, cpu_seconds
from topk_train.training.checkpoint import remove_checkpoints
from topk_train.training.fit import fit
from topk_train.training.host import log_level
from topk_train.training.presets import flatten
from topk_train.training.run_files import read_config
from topk_train.training.sources import load_dataset


def is_lower_better(metric: str) -> bool:
    """Whether `metric` is an error, a regret or a time."""
    return metric.endswith(LOWER_IS_BETTER)


def describe_data(config: DictConfig) -> tuple[str, bool]:
    """A digest of the data, test rows included, and whether there are any."""
    dataset = load_dataset(typed_config(config))
    digest = hashlib.sha256(dataset.fingerprint.encode())
    if (test := dataset.test) is not None:
        inputs = test.features.dense if test.features.bags is None else test.features.bags.ids
        for array in (test.labels.offsets, test.labels.ids, inputs):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest(), test is not None


def train_job(plan: Plan, job: Job) -> Record:
    """Train as `job` says. A trial is not given the test rows, so that tuning cannot see them."""
    base = typed_config(plan.configs[job.loss])
    place = {"output_dir": job.folder, "resume": job.finished_in or "auto"}
    config = base.with_options({**job.settings, **place, "seed": base.seed + job.seed_offset})
    if job.finished_in is not None:
        remove_checkpoints(job.folder / "checkpoints")  # What an interrupted test has left.
    with log_level(logging.WARNING, "topk_train"):  # A comparison logs one line a run.
        dataset = load_dataset(config)
        dataset = dataset if job.sees_test else replace(dataset, test=None)
        try:
            model = fit(config, dataset, callbacks=[CpuTimeCallback()], build_model=False)
            config, metrics = model.config, model.metrics | {CPU_SECONDS: cpu_seconds(model.history)}
        except DivergenceError:
            config, metrics = read_config(job.folder), {}  # The search needs the rates that `auto` stood for.
    used = dict(flatten(config.to_tree()))
    values = {key: used[key] for key in plan.searched_keys if used.get(key) is not None}
    return Record(config.seed, config.checkpoint.monitor, values, metrics)
