"""A loss with a dense gradient needs that gradient, and nothing else of the label table's size."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from topk_train.kernels import rows
from topk_train.losses import CrossEntropy, sources
from topk_train.losses.surrogate import Targets
from topk_train.models.heads.exact import Head
from topk_train.parallel.ranks import ALONE
from topk_train.training.optimizer import CompositeOptimizer, DenseRule
from topk_train.training.table_optimizer import TableRule


class PeakMemory(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside the block and still alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize("rule", ["adagrad", "adam"])
def test_an_accumulated_and_clipped_step_of_cross_entropy(rule, kernels, monkeypatch):
    monkeypatch.setattr(sources, "CPU_TILE_SCORES", 2**13)
    monkeypatch.setattr(rows, "DENSE_BLOCK_ENTRIES", 2**15)
    head = Head(torch.randn(10_000, 64) / 8, 10_000)
    optimizer = CompositeOptimizer(head, DenseRule("sgd", 1), {head.table: TableRule(rule, 0.1)}, ALONE, max_norm=0.1)
    before, truth = head.table.weight.clone(), Targets(torch.arange(4)[:, None], torch.ones(4, 1).double())
    with PeakMemory() as memory:
        for _ in range(2):
            head(CrossEntropy(), torch.randn(4, 64), truth)[0].sum().backward()
        optimizer.exchange()
        optimizer.step()
    assert (head.table.weight != before).any(dim=1).all()
    assert 1 <= memory.peak / before.nbytes < 1.7
