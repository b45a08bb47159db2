"""Whole runs with each kind of kernel, and with bfloat16 tables."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from tests.distributed.conftest import workers  # noqa: F401
from topk_train import TrainConfig, fit, from_arrays
from topk_train.errors import UserError
from topk_train.kernels import runtime
from topk_train.models.table import Table, move_with_tables
from topk_train.training.defaults import Statistics
from topk_train.training.resolve import resolve

QUICK = {"k": 2, "device": "cpu", "model.dim": 16, "trainer.max_steps": 3, "trainer.log_every_n_steps": 1}
QUICK |= {"data.batch_size": 6, "trainer.enable_progress_bar": False}


class Tables(pl.Callback):
    def on_train_end(self, trainer, module):
        self.weights = [table.weight.detach().clone() for table in module.modules() if isinstance(table, Table)]


def trained(options):
    """The run, and its last tables."""
    texts, labels = [f"own{row % 12} noise{row % 5}" for row in range(36)], [row % 12 for row in range(36)]
    tables, dataset = Tables(), from_arrays(texts, labels, validation=(texts[:2], labels[:2]))
    return fit(
        TrainConfig.from_options(QUICK | options), dataset, callbacks=[tables], build_model=False
    ), tables.weights


def test_a_small_job_never_reaches_for_numba(monkeypatch):
    monkeypatch.setattr(runtime, "_module", lambda name: pytest.fail(f"{name} was loaded"))
    assert trained({})[0].config.trainer.kernels == "torch"
    assert runtime.backend(torch.ones(1)) == "numba"  # The choice ends with the run.


@pytest.mark.parametrize("length", [{}, {"trainer.max_steps": 1}, {"trainer.max_epochs": 1000}])
def test_the_choice_follows_the_data_and_not_the_length_of_the_run(length):
    def chosen(rows, device="cpu"):
        data = Statistics("text", rows, labels=700, features=9000, labels_per_row=2, features_per_row=30, knows_p=False)
        return resolve(TrainConfig.from_options({"device": device, **length}), data).trainer.kernels

    assert (chosen(100), chosen(12_000), chosen(100, "cuda")) == ("torch", "numba", "auto")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("head", ["fused", "shortlist"])
@pytest.mark.parametrize("kernels", ["numba", "triton"])
def test_all_kinds_of_kernel_train_alike(kernels, head):
    if kernels == "triton":
        pytest.importorskip("triton", reason="Triton is not installed")
    options = {"head": head, "trainer.max_steps": 2}
    torch.testing.assert_close(*(trained(options | {"trainer.kernels": kind})[1] for kind in (kernels, "torch")))


@pytest.mark.parametrize("head", ["dense", "shortlist"])
def test_bfloat16_tables_follow_float32(head):
    narrow, wide = (trained({"head": head, "trainer.table_dtype": dtype}) for dtype in ("bfloat16", "float32"))
    assert [table.dtype for table in narrow[1]] == [torch.bfloat16] * 2
    curves = ([entry["train/loss"] for entry in run.history if "train/loss" in entry] for run, _ in (narrow, wide))
    np.testing.assert_allclose(*curves, rtol=0.02)


def replica_bits():
    options = {"trainer.devices": 2, "strategy": "ddp", "trainer.table_dtype": "bfloat16"}
    return [table.view(torch.int16).numpy() for table in trained(options)[1]]


def test_replicas_round_alike(workers):  # noqa: F811
    for first, second in zip(*workers.run(2, replica_bits), strict=True):
        assert np.array_equal(first, second)


def test_a_narrow_table_is_not_widened_on_its_way_to_the_device():
    weight = torch.ones(4, 2, dtype=torch.bfloat16)
    model = torch.nn.ModuleList([Table(weight), torch.nn.Linear(2, 2).half()])
    move_with_tables(model, torch.device("cpu"), torch.float32, torch.bfloat16)
    assert model[0].weight.data_ptr() == weight.data_ptr() and model[1].weight.dtype == torch.float32


@pytest.mark.parametrize(
    "options", [{"trainer.kernels": "cuda"}, {"trainer.table_dtype": "bfloat16", "trainer.precision": 64}]
)
def test_impossible_choices_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        TrainConfig.from_options(options)
