"""A shard must not be taken for the whole label set."""

import numpy as np
import torch

from tests.distributed.test_equivalence import LOSSES
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.losses.surrogate import Targets
from topk_train.models.heads.exact import DenseHead, Head
from topk_train.parallel.ranks import Ranks
from topk_train.training.config import TrainConfig
from topk_train.training.defaults import Statistics
from topk_train.training.resolve import build_loss, resolve

SCORES = [2.0, 0.0, -1.0, 1.0, 0.0, 3.0]


def losses_and_gradients(configs):
    """With the embedding [1], each label's vector is its score."""
    ranks, found = Ranks.world(), []
    own = ranks.share(len(SCORES))
    truth = Targets(torch.tensor([[1]]), torch.ones(1, 1, dtype=torch.float64))
    for config in configs:
        for kind in (DenseHead, Head):
            head = kind(torch.tensor(SCORES, dtype=torch.float64)[own.start : own.stop, None], len(SCORES), ranks)
            loss, _ = head(build_loss(config.loss, config.k), torch.ones(1, 1, dtype=torch.float64), truth)
            loss.sum().backward()
            gradient = torch.cat(ranks.gather_uneven(head.table.pending[0].to_dense(len(own))))
            found.append([loss.item(), *gradient[:, 0].tolist()])
    return np.array(found), head.topk(torch.ones(1, 1, dtype=torch.float64), 5)[1].tolist()


def test_losses_gradients_and_rankings_on_1_2_and_4_shards(workers):
    data = Statistics.of(load_synthetic(len(SCORES), 5, 1, 1, 2))
    configs = [resolve(TrainConfig.from_options({"loss": loss, "k": 3}), data) for loss in LOSSES]
    expected, _ = losses_and_gradients(configs)
    assert (np.abs(expected[:, 1:]).sum(axis=1) > 0).all()
    for size in (2, 4):
        for found, ranking in workers.run(size, losses_and_gradients, configs):
            np.testing.assert_allclose(found, expected, atol=1e-12)
            assert ranking == [[5, 0, 3, 1, 4]]  # Labels 1 and 4 tie, on different shards.
