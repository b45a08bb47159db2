"""Training runs that hand back every rank's tensors."""

import copy
import os
import signal
from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

import numpy as np
import pytorch_lightning as pl
import torch.distributed as dist
from omegaconf import OmegaConf

from tests import runs
from tests.runs import configure
from topk_train.training import first_stage
from topk_train.training.checkpoint import VECTORS

# 50 labels are uneven on 3 ranks. The last batch has one row, so that the other ranks idle.
SMALL = {
    "data.num_labels": 50, "data.train_rows": 41, "data.val_rows": 13, "data.test_rows": 7, "data.dim": 6,
    "model.width": 8, "model.depth": 1,
}  # fmt: skip
SHORT = {"k": 3, "data.batch_size": 10, "trainer.max_epochs": 2, "trainer.check_val_every_n_epoch": 2}
EXACT = {
    "trainer.precision": "64-true", "optim.tables.name": "sgd", "optim.tables.lr": 0.5, "optim.dense.name": "sgd",
    "optim.dense.lr": 0.05, "model.dropout": 0.0,
}  # fmt: skip


@cache
def _composed(groups):
    return configure("device=cpu", *groups.split())


def config_for(groups, *tables):
    """`groups` are overrides that choose config groups, and each table sets keys."""
    config = copy.deepcopy(_composed(groups))
    for key, value in (item for table in tables for item in table.items()):
        OmegaConf.update(config, key, value, force_add=key.startswith("callbacks."))
    return config


def dense_rows(groups, *tables):
    """Ten steps in float64 with SGD, unless `tables` say otherwise."""
    return config_for(f"data=synthetic model=mlp {groups}", SMALL, SHORT, EXACT, *tables)


def with_all_state():
    """Twenty steps that depend on everything a checkpoint must keep: dropout, moments, routing, and a best step."""
    shortlist = {"head.cluster_size": 4, "head.probes": 2, "head.min_support_found": 0.99, "head.max_probes": 6}
    upkeep = {"head.recluster_every": 7, "head.refresh_every": 4, "head.audit_every": 3}
    run = {"model.dropout": 0.2, "trainer.max_epochs": 4, "checkpoint.patience": None}
    rules = {"optim.tables.name": "adagrad", "optim.dense.name": "adamw"}
    return config_for("data=synthetic model=mlp loss=lk head=shortlist", SMALL, SHORT, shortlist, upkeep, run, rules)


def placed(config, folder, size=1, strategy="auto", **more):
    config = copy.deepcopy(config)
    config.output_dir, config.trainer.devices, config.strategy.name = str(folder), size, strategy
    config.update(more)
    return config


@dataclass
class Finish:
    """A rank at the end of a run."""

    metrics: dict
    history: list
    samples: dict
    labels: range
    start: dict
    tensors: dict
    has_spilled: bool
    bytes_sent: int


def _arrays(module):
    tensors = {**module.state_dict(), **module.optimizer.tensors()}
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}


def train(config, save_model=False):
    train_and_test, seen = first_stage.train_and_test, {}

    def watched(module, *arguments, **options):
        seen.update(module=module, start=_arrays(module))
        result = train_and_test(module, *arguments, **options)
        seen.update(tensors=_arrays(module))
        return result

    with patch.object(first_stage, "train_and_test", watched):
        result = runs.train(config, save_model=save_model)
    module = seen["module"]
    has_spilled = module.outcome is not None and module.outcome.spill is not None
    parts = (module.head.labels, seen["start"], seen["tensors"], has_spilled, module.ranks.bytes_sent)
    return Finish(result.metrics, result.history, result.samples, *parts)


def assert_same_tensors(finishes, expected, tolerance=0.0):
    """Every rank's replica, and its share of the labels, against the tensors of a whole model."""
    for finish in finishes:
        assert finish.tensors.keys() == expected.keys()
        for name, array in finish.tensors.items():
            rows = slice(finish.labels.start, finish.labels.stop) if name.startswith(VECTORS) else ...
            np.testing.assert_allclose(array, expected[name][rows], rtol=0, atol=tolerance, err_msg=name)


def joined(finishes):
    """The tensors of the whole model."""
    shards = {finish.labels.start: finish.tensors for finish in finishes if finish.labels}.values()
    return {
        name: np.concatenate([shard[name] for shard in shards]) if name.startswith(VECTORS) else array
        for name, array in finishes[0].tensors.items()
    }


def untimed(metrics):
    return {key: value for key, value in metrics.items() if not key.endswith(("seconds", "_ms"))}


class SignalAt(pl.Callback):
    """One rank signals itself as a step begins, or else at the start of the hook `during`."""

    def __init__(self, step, name, rank, during):
        self.step, self.number, self.rank, self.during = step, signal.Signals[name], rank, during

    def _reach(self, hook, step):
        rank = dist.get_rank() if dist.is_initialized() else 0
        if (hook, step, rank) == (self.during, self.step, self.rank):
            os.kill(os.getpid(), self.number)

    def on_train_batch_start(self, trainer, module, *_):
        self._reach("step", module.step + 1)

    def on_validation_start(self, trainer, module):
        self._reach("validation", module.step)

    def on_test_start(self, trainer, module):
        self._reach("test", module.step)


def with_signal(config, step, name="SIGTERM", rank=0, during="step"):
    config = copy.deepcopy(config)
    node = {"_target_": f"{__name__}.SignalAt", "step": step, "name": name, "rank": rank, "during": during}
    OmegaConf.update(config, "callbacks.signal", node, force_add=True)
    return config
