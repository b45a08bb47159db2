"""A run's figures are those of its narrowed tables, which can be continued and gathered from any number of ranks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from topk_train import TrainConfig, fit, from_arrays
from topk_train.inference.tables import NarrowTable
from topk_train.parallel.ranks import Ranks
from topk_train.training import served_tables
from topk_train.training.continuation import data_start
from topk_train.training.served_tables import ServedTables


def rows(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(60, size=count)
    texts = [f"w{label + rng.integers(8)} v{label + rng.integers(8)} n{rng.integers(99)}" for label in labels]
    return texts, [f"label{label}" for label in labels]


def test_the_reported_rankings_are_the_served_ones_and_the_model_can_be_continued(tmp_path):
    options = {"k": 2, "rerank": "none", "table_bits": 4, "trainer.max_epochs": 3}
    test = rows(100, 1)
    trained = fit(TrainConfig.from_options(options | {"model.dim": 16}), from_arrays(*rows(600, 0), test=test))
    model, sample = trained.predictor.model, trained.result.samples["test"]
    assert (model.row_encoder.table.bits, model.index.vectors.bits, model.index.codes) == (4, 8, None)
    np.testing.assert_allclose([found.scores for found in trained.predict(test[0])], sample.scores[:, :2], atol=1e-5)

    trained.save(tmp_path / "model")
    config = TrainConfig.from_options(options | {"init_from": str(tmp_path / "model"), "trainer.max_epochs": 1})
    continued = fit(config, from_arrays(*rows(100, 2), test=test, start=data_start(config)))
    before, after = model.label_vectors, continued.predictor.model.label_vectors
    assert torch.cosine_similarity(before, after).median() > 0.4  # Vectors that began anew would have about 0.


@dataclass
class ThreadRanks(Ranks):
    """Ranks that are threads, and note the largest tensor that they exchange."""

    barrier: Barrier = None
    slots: list = None
    largest: int = 0

    def gather(self, tensor):
        self.slots[self.rank], self.largest = tensor, max(self.largest, tensor.numel())
        self.barrier.wait(60)
        parts = list(self.slots)
        self.barrier.wait(60)
        return parts


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("num_labels", [2, 100])
def test_uneven_shards_reach_rank_0_in_small_blocks(bits, num_labels, tmp_path, monkeypatch):
    monkeypatch.setattr(served_tables, "ENTRIES_PER_EXCHANGE", 3 * 24)
    whole, barrier, slots = torch.randn(num_labels, 8, generator=torch.Generator().manual_seed(0)), Barrier(3), [0] * 3

    def export(rank):
        ranks = ThreadRanks(rank, 3, barrier=barrier, slots=slots)
        weight = whole[list(ranks.share(num_labels))]
        head = SimpleNamespace(num_labels=num_labels, shards=ranks, table=SimpleNamespace(weight=weight))
        encoder = SimpleNamespace(kind="mlp", dim=8)
        module = SimpleNamespace(head=head, encoder=encoder, ranks=ranks, is_sharded=True, device="cpu")
        tables = ServedTables(module, bits)
        if finish := tables.after(None):
            finish(weight, ranks.share(num_labels))
        gathered = tables.gather_labels(tmp_path)
        assert ranks.largest <= 24
        return gathered

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(export, range(3))
    assert np.array_equal(first, whole.numpy() if bits == 32 else NarrowTable.of(whole.numpy(), 8, 2))
    assert others == [None, None] and list(tmp_path.iterdir()) == []
