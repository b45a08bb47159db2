import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.losses.reference import SURROGATES
from topk_train import LkLoss, linear_lk_loss, lk_loss
from topk_train.losses import surrogate_loss

SCORES = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
TARGET = torch.tensor([1, 0, 2])


@pytest.mark.parametrize("name", SURROGATES)
def test_row_weights_scale_each_row_and_its_gradient(name):
    scores, weights = (SCORES / 4).requires_grad_(), torch.tensor([0, 2, 0.5])
    plain = surrogate_loss(SURROGATES[name], scores, TARGET, "none")
    weighted = surrogate_loss(SURROGATES[name], scores, TARGET, "none", row_weights=weights)
    (gradient,) = torch.autograd.grad(weighted.sum(), scores)
    assert_close(weighted, plain * weights)
    assert_close(gradient, torch.autograd.grad(plain.sum(), scores)[0] * weights[:, None])
    assert gradient.any(dim=1).tolist() == [False, True, True]
    assert_close(surrogate_loss(SURROGATES[name], scores, TARGET, row_weights=weights), weighted.sum() / 2.5)


def test_ignored_rows_add_nothing_even_when_fully_masked():
    scores = torch.cat([SCORES, torch.full((1, 6), -torch.inf)]).requires_grad_()
    loss = lk_loss(scores, torch.tensor([1, 0, 2, 4]), k=2, ignore_index=4)
    loss.backward()
    assert_close(loss, lk_loss(SCORES, TARGET, k=2))
    assert not scores.grad[3].any()
    assert lk_loss(SCORES, torch.full((3,), -100), k=2) == 0
    assert lk_loss(SCORES[:0], TARGET[:0], k=2) == 0


@pytest.mark.parametrize("name", ["lk", "l3", "cross_entropy"])
def test_forms_of_several_labels_agree(name):
    ids = torch.tensor([[1, 4], [0, -100], [5, 2]])
    mask = torch.tensor([[0, 1, 0, 0, 1, 0], [1, 0, 0, 0, 0, 0], [0, 0, 1, 0, 0, 1]]).bool()

    def loss(target, **options):
        return surrogate_loss(SURROGATES[name], SCORES, target, "none", **options)

    assert_close(loss(mask), loss(ids))
    assert_close(loss(mask / mask.sum(dim=1, keepdim=True)), loss(ids))
    assert_close(loss(ids, label_reduction="sum"), loss(ids) * torch.tensor([2, 1, 2]))


def test_batch_axes_and_integer_types():
    expected = lk_loss(SCORES, TARGET, k=2, reduction="none")
    assert_close(lk_loss(SCORES.expand(2, 3, 6), TARGET.int().expand(2, 3), k=2, reduction="none")[1], expected)
    assert_close(lk_loss(SCORES[1], TARGET[1], k=2, reduction="none"), expected[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_module_follows_the_input_type(dtype):
    scores = SCORES.to(dtype, copy=True).requires_grad_()
    loss = LkLoss(k=2, smoothing=0.5).to(dtype)(scores, TARGET)
    loss.backward()
    assert scores.grad.dtype == dtype and scores.grad.any()
    assert loss.item() == pytest.approx(lk_loss(scores.double(), TARGET, 2, 0.5).item(), rel=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 6}, "less than the number of labels, 6"),
        ({"k": 0}, "at least 1"),
        ({"k": 1.5}, "whole number"),
        ({"smoothing": -1.0}, "smoothing"),
        ({"smoother": "cubic"}, "smoother"),
        ({"reduction": "max"}, "reduction"),
        ({"rank_weights": [1.0]}, "k=2 finite weights"),
        ({"row_weights": torch.ones(2)}, "row_weights must have shape"),
        ({"target": torch.tensor([1.5, 0, 2])}, "integer type"),
        ({"target": torch.tensor([1, 6, 2])}, "row 1 holds 6"),
        ({"target": torch.tensor([1, 0])}, "must have shape"),
        ({"target": torch.eye(3, 6).long()}, "repeats a label"),
        ({"target": -torch.eye(3, 6)}, "not negative"),
        ({"scores": SCORES.index_fill(1, torch.tensor([2]), -torch.inf)}, "row 2 has a true label that is masked"),
        ({"scores": torch.full((3, 6), -torch.inf)}, "row 0 .* masked"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        lk_loss(**{"scores": SCORES, "target": TARGET, "k": 2, **change})


def test_losses_work_under_autocast_and_compile():
    torch.manual_seed(0)
    layer, weight = torch.nn.Linear(6, 6), torch.randn(9, 6)

    def model(inputs):
        hidden = layer(inputs)
        return lk_loss(hidden, TARGET, k=2) + linear_lk_loss(hidden, weight, TARGET, k=2)

    def loss_and_gradient(function):
        loss = function(SCORES)
        return loss, *torch.autograd.grad(loss, layer.weight)

    expected = loss_and_gradient(model)
    assert_close(loss_and_gradient(torch.compile(model, backend="aot_eager")), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(loss_and_gradient(model), expected, atol=0.05, rtol=0.05)


def test_the_library_imports_neither_lightning_nor_hydra():
    code = (
        "import sys; from topk_train import lk_loss, linear_lk_loss, linear_topk, LkLoss, Predictor;"
        "print(sorted({'pytorch_lightning', 'hydra', 'wandb', 'numba', 'faiss'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
