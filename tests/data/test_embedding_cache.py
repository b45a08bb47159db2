import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from topk_train.data.featurizers import embedding_cache
from topk_train.data.featurizers.embedding_cache import EmbeddingCache, content_key, network_key


def fetch(numbers, computed, network="net", fail_at=None):
    """Embeds n as (n, -n), and adds what it had to compute to `computed`."""

    def embed(rows):
        values = [numbers[row] for row in rows]
        if fail_at in values:
            raise KeyboardInterrupt
        computed.extend(values)
        return np.array([[value, -value] for value in values], np.float32)

    vectors = EmbeddingCache(network, 2).fetch([content_key(str(number).encode()) for number in numbers], embed)
    assert vectors.tolist() == [[number, -number] for number in numbers]
    return vectors


def test_each_input_is_embedded_once_per_network():
    computed = []
    fetch([3, 1, 3], computed)
    fetch([2, 1, 3, 2], computed)
    fetch([], computed)
    assert computed == [3, 1, 2]
    fetch([1], computed, network="other")
    assert computed == [3, 1, 2, 1]


def test_keys_that_end_in_zero_bytes_are_found():
    computed, numbers = [], [n for n in range(2000) if content_key(str(n).encode()).endswith(b"\0")]
    fetch(numbers, computed)
    fetch(numbers, computed)
    assert computed == numbers != []


def test_an_interrupted_fill_resumes(monkeypatch):
    monkeypatch.setattr(embedding_cache, "SHARD_ROWS", 2)
    computed = []
    with pytest.raises(KeyboardInterrupt):
        fetch(range(7), computed, fail_at=5)
    fetch(range(7), computed)
    assert computed == list(range(7))


def test_ranks_that_start_together_each_embed_a_part(monkeypatch):
    monkeypatch.setattr(embedding_cache, "SHARD_ROWS", 2)
    all_are_embedding = threading.Barrier(3, timeout=60)

    class Computed(list):
        def extend(self, values):
            if not self:
                all_are_embedding.wait()
            super().extend(values)

    shares = [Computed() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda share: fetch(range(40), share), shares))
    assert all(shares) and sorted(number for share in shares for number in share) == list(range(40))


def test_many_vectors_are_mapped_from_one_file(monkeypatch):
    monkeypatch.setattr(embedding_cache, "SHARD_ROWS", 3)
    monkeypatch.setattr(embedding_cache, "PRIVATE_BYTES", 0)
    computed, numbers = [], [5, 1, 2, 5, 7, 8, 1]
    fetch(numbers, computed)
    (joined,) = EmbeddingCache("net", 2).folder.glob("joined/*")
    joined.write_bytes(b"damaged")
    assert isinstance(fetch(numbers, computed).base, np.memmap) and computed == [5, 1, 2, 7, 8]


def test_a_damaged_file_is_made_again(caplog):
    computed = []
    fetch([1, 2], computed)
    (path,) = EmbeddingCache("net", 2).folder.glob("*.npy")
    path.write_bytes(path.read_bytes()[:-1])
    fetch([1, 2], computed)
    assert computed == [1, 2, 1, 2]
    assert "damaged" in caplog.text


def test_the_key_follows_weights_and_settings():
    network = torch.nn.Linear(2, 2)
    before = network_key(network, "mean")
    assert before == network_key(network, "mean") != network_key(network, "cls")
    network.bias.data += 1
    assert before != network_key(network, "mean")
