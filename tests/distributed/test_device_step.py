"""Whole runs on a pretended accelerator: they train as on the CPU, and a step seldom waits or sends."""

from unittest.mock import patch

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from tests.distributed.jobs import EXACT, SHORT, config_for, dense_rows, placed
from tests.distributed.test_equivalence import sparse_rows  # noqa: F401
from tests.pretended_device import DEVICE, pretended_device
from topk_train.cli.settings import typed_config
from topk_train.models.heads import clustering
from topk_train.parallel.exchange import summing_ddp
from topk_train.training.fit import fit

FEW_STEPS = {"trainer.max_steps": 4, "trainer.log_every_n_steps": 2, "callbacks.regret": None}
FEW_STEPS |= {"checkpoint.monitor": "val/r@3"}
SHORTLIST = {"head.cluster_size": 4, "head.probes": 2, "head.audit_every": 2, "head.refresh_every": 2}
HEADS = {
    "dense": ("head=dense loss=cross_entropy", {}),
    "fused": ("head=fused loss=lk_ranked", {"trainer.gradient_clip_val": 0.1}),
    "shortlist": ("head=shortlist loss=lk", SHORTLIST),
}


class Counter(pl.Callback):
    """Notes what happens from the end of one step to the end of the next, so with batches and the other callbacks."""

    def __init__(self, device):
        self.device, self.waits, self.collectives = device, [], []

    def on_train_batch_end(self, trainer, module, *_):
        if self.device is not None:
            self.waits.append(self.device.waits)
            self.collectives.append(self.device.collectives)
            self.device.waits, self.device.collectives = [], []

    def on_train_end(self, trainer, module):
        self.weights = {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def counted_run(config):
    """The waits and the collectives of each step but the first, after checking the run against one on the CPU."""
    config, on_host = typed_config(config), Counter(None)
    expected = fit(config, callbacks=[on_host], build_model=False).result
    with pretended_device() as device:

        def with_buckets_on_device(*arguments):
            with device.allocating_floats():
                return summing_ddp(*arguments)

        counter, options = Counter(device), {"device": str(DEVICE), "output_dir": f"{config.output_dir}-device"}
        with patch("topk_train.training.module.summing_ddp", with_buckets_on_device):
            found = fit(config.with_options(options), callbacks=[counter], build_model=False).result
    for name, weight in on_host.weights.items():
        np.testing.assert_allclose(counter.weights[name], weight, rtol=0, atol=1e-9, err_msg=name)
    for entry, expected_entry in zip(found.history, expected.history, strict=True):
        for key in ("train/loss", "train/support", "shortlist/support_found", "shortlist/labels_scored", "val/r@3"):
            assert entry.get(key) == pytest.approx(expected_entry.get(key)), key
    return counter.waits[1:], counter.collectives[1:]


def check_counts(waits, collectives, ranks):
    assert [len(step) for step in waits] == [1, 1, 1], waits
    assert all(0 < len(step) <= 6 if ranks > 1 else not step for step in collectives), collectives


@pytest.mark.parametrize(
    "model, head, strategy",
    [("mlp", head, strategy) for head in HEADS for strategy in ("single", "ddp", "sharded")]
    + [("bag", "dense", "sharded"), ("bag", "fused", "ddp"), ("bag", "shortlist", "sharded")],
)
def test_a_step_waits_once_and_runs_at_most_six_collectives(model, head, strategy, workers, sparse_rows, tmp_path):  # noqa: F811
    groups, options = HEADS[head]
    options = options | FEW_STEPS | {"optim.tables.name": "adagrad", "optim.dense.name": "adamw"}
    config = dense_rows(groups, options)
    if model == "bag":
        config = config_for(f"data=files model=bag {groups}", sparse_rows, SHORT, EXACT, options)
    if strategy == "single":
        check_counts(*counted_run(placed(config, tmp_path / "run")), ranks=1)
        return
    for counts in workers.run(2, counted_run, placed(config, tmp_path / "run", 2, strategy)):
        check_counts(*counts, ranks=2)


@pytest.mark.parametrize("loss", ["lk_smooth", "lk_sparse", "l3", "bce"])
def test_the_other_losses_do_so_too(loss, workers, tmp_path):
    config = dense_rows(f"head=fused loss={loss}", FEW_STEPS, {"optim.tables.name": "adam"})
    for counts in workers.run(2, counted_run, placed(config, tmp_path / "run", 2, "sharded")):
        check_counts(*counts, ranks=2)


@pytest.mark.parametrize("loss, strategy", [("lk", "ddp"), ("lk_smooth", "sharded")])
def test_a_step_starts_again_if_the_candidates_did_not_suffice(loss, strategy, workers, tmp_path):
    flat = {"data.num_labels": 1500, "head.init": "random", "head.init_norm": 1e-3, "optim.tables.lr": 1e-3}
    config = dense_rows(f"head=fused loss={loss}", FEW_STEPS, flat, {"model.dropout": 0.2, "trainer.max_steps": 2})
    for waits, _ in workers.run(2, counted_run, placed(config, tmp_path / "run", 2, strategy)):
        assert len(waits[0]) > 1, "no row needed more than its candidates"


def test_clustering_keeps_the_vectors_on_the_device(monkeypatch):
    monkeypatch.setattr(clustering, "NUM_LONGEST", 100)
    weight = torch.randn(600, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = clustering.cluster_labels(weight, 16, seed=0)
    with pretended_device() as device:
        members = clustering.cluster_labels(weight.to(DEVICE), 16, seed=0)
        assert members.device == DEVICE
        assert sum("to the host" in wait for wait in device.waits) == 1  # The sizes of the first level's groups.
        assert torch.equal(members.cpu(), expected)


def test_the_pretended_device_notices_waits_and_misplaced_tensors():
    with pretended_device() as device:
        values = torch.arange(4.0).to(DEVICE, non_blocking=True) + torch.ones(4, device=DEVICE)
        assert not device.waits and not values.is_cpu
        for wait in (values.tolist, values.sum().item, values.nonzero, values.unique, lambda: values[values > 1]):
            device.waits.clear()
            wait()
            assert len(device.waits) == 1
        with pytest.raises(AssertionError, match="mixes"):
            values + torch.ones(4)
