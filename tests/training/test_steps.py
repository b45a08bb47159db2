"""The trainer's steps against plain torch."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.losses.reference import row_losses
from tests.runs import configure, run
from topk_train.cli.settings import typed_config
from topk_train.kernels.rows import RowGradient
from topk_train.models.inputs import to_inputs
from topk_train.models.table import random_rows
from topk_train.training import builders
from topk_train.training.resolve import build_loss
from topk_train.training.sources import load_dataset
from topk_train.training.table_optimizer import TableRule

SETTINGS = [
    *("data.num_labels=20", "data.train_rows=14", "data.val_rows=5", "data.test_rows=5", "data.dim=4", "k=3"),
    *("data.batch_size=4", "trainer.accumulate_grad_batches=2", "trainer.max_epochs=2", "trainer.precision=64"),
    *("trainer.check_val_every_n_epoch=2", "trainer.gradient_clip_val=0.2", "model=mlp", "model.width=8"),
    *("head.init=random", "head.init_norm=1", "optim.warmup=0", "optim.dense.momentum=0"),
    *("optim.tables.name=sgd", "optim.tables.lr=0.5", "optim.dense.name=sgd", "optim.dense.lr=0.5"),
]


@pytest.mark.parametrize("loss", ["lk", "l3", "cross_entropy"])
@pytest.mark.parametrize("head", ["dense", "fused"])
def test_accumulated_and_clipped_steps_match_autograd(loss, head, tmp_path):
    overrides = [*SETTINGS, f"loss={loss}", f"head={head}"]
    run(tmp_path, *overrides)

    config = typed_config(configure(*overrides))
    encoder, dataset = builders.build_encoder(config, load_dataset(config))
    weight = random_rows(range(20), encoder.dim, 1.0, 0).double().requires_grad_()
    parameters, schedule = [weight, *encoder.double().parameters()], builders.build_schedule(config, 14)
    for step in range(4):
        optimizer = torch.optim.SGD(parameters, lr=0.5 * (1 - step / 4))
        optimizer.zero_grad()
        batch = dataset.train.take(torch.cat([torch.tensor(rows) for rows in schedule.batches(step)]).numpy())
        scores = encoder(to_inputs(batch.features)) @ weight.T
        row_losses(build_loss(config.loss, config.k), scores, torch.tensor(batch.labels.ids)).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(parameters, 0.2) > 0.2
        optimizer.step()

    (checkpoint,) = (tmp_path / "checkpoints").glob("step-*")
    assert_close(
        load_file(checkpoint / "labels-0-20.safetensors")["head.table.weight"], weight.detach(), atol=1e-10, rtol=0
    )
    assert_close(
        load_file(checkpoint / "shared.safetensors")["encoder.layers.0.weight"],
        parameters[1].detach(),
        atol=1e-10,
        rtol=0,
    )


def test_table_adam_is_adamw_when_every_row_is_touched():
    torch.manual_seed(0)
    weight, rule = torch.randn(3, 4).double(), TableRule("adam", 0.1, weight_decay=0.2)
    reference, state = weight.clone().requires_grad_(), rule.new_state(weight)
    optimizer = torch.optim.AdamW([reference], 0.1, weight_decay=0.2)
    for step in range(3):
        reference.grad = torch.randn(3, 4).double()
        rule.apply(
            weight,
            state,
            RowGradient(torch.arange(3), torch.arange(3), torch.ones(3).double(), reference.grad),
            1.0,
            step,
        )
        optimizer.step()
    assert_close(weight, reference.detach())
