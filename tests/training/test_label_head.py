"""The public head and its optimiser, against a plain linear layer."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.losses.reference import row_losses
from topk_train import LabelHead, RowOptimizer
from topk_train.errors import UserError
from topk_train.losses import L3, CrossEntropy, Lk


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 6), LabelHead(6, 40, k=3, **options)
        self.double()

    def forward(self, inputs, targets):
        return self.head(self.body(inputs), targets)


def batch(seed, rows=8):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=generator).double(), torch.randint(40, (rows,), generator=generator)


def step(model, optimizer, *batches):
    optimizer.zero_grad()
    for inputs, targets in batches:
        model(inputs, targets).backward()
    optimizer.step()


# With a probe for every cluster, the shortlist scores all labels.
@pytest.mark.parametrize(
    "options", [{"loss": Lk(3)}, {"loss": L3(3)}, {"loss": CrossEntropy()}, {"kind": "shortlist", "probes": 40}]
)
def test_accumulated_and_scheduled_steps_match_autograd(options, kernels):
    model = Model(**options)
    body, weight = copy.deepcopy(model.body), model.head.weight.detach().clone().requires_grad_()
    ours = RowOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1), lr=0.5, rule="sgd")
    plain = torch.optim.SGD([{"params": [weight], "lr": 0.5}, {"params": body.parameters(), "lr": 0.1}])
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (ours, plain)]
    for seed in range(3):
        step(model, ours, batch(seed), batch(seed + 10))
        reference = lambda x, y: row_losses(model.head.loss, body(x) @ weight.T, y).mean()  # noqa: E731
        step(reference, plain, batch(seed), batch(seed + 10))
        for scheduler in schedulers:
            scheduler.step()
    assert_close([model.head.weight, model.body.weight], [weight, body.weight], atol=1e-10, rtol=0)
    inputs, targets = batch(99)
    assert_close(model.eval()(inputs, targets), reference(inputs, targets))
    assert_close(model.head.topk(body(inputs)), tuple((body(inputs) @ weight.T).topk(3)))


def test_state_dicts_resume_both_optimisers():
    def make():
        model = Model()
        return model, RowOptimizer(model, torch.optim.AdamW(model.parameters(), lr=0.1))

    first, second = make(), make()
    step(*first, batch(0))
    for saved, restored in zip(first, second, strict=True):
        restored.load_state_dict(copy.deepcopy(saved.state_dict()))
    for pair in (first, second):
        step(*pair, batch(1))
    assert_close(first[0].state_dict(), second[0].state_dict(), atol=0, rtol=0)


def test_padded_rows_average_their_labels_and_unlabelled_rows_do_not_count():
    model, (inputs, _) = Model(), batch(0, rows=2)
    singles = [model(inputs[:1], torch.tensor([label])) for label in (1, 2)]
    assert_close(model(inputs, torch.tensor([[1, 2], [-100, -100]])), sum(singles) / 2)


def test_a_forgotten_row_optimiser_is_noticed():
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer, batch(0))
    with pytest.raises(UserError, match="wrap your optimiser in RowOptimizer"):
        step(model, optimizer, batch(1))


def trained_on_share():
    """Two steps on this rank's share of each batch, under DistributedDataParallel if there is a job."""
    model = Model()
    optimizer = RowOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    is_job = torch.distributed.is_initialized()
    own = slice(torch.distributed.get_rank(), None, 2) if is_job else slice(None)
    wrapped = nn.parallel.DistributedDataParallel(model) if is_job else model
    for seed in range(2):
        step(wrapped, optimizer, [part[own] for part in batch(seed)])
    return [item.detach().numpy() for item in model.parameters()]
