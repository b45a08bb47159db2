import pytest

from topk_train.training import defaults
from topk_train.training.config import TrainConfig
from topk_train.training.resolve import resolve

BAG = {"kind": "bag", "dim": 256, "rectify": False}


def statistics(labels, rows=100_000, labels_per_row=1.0):
    return defaults.Statistics("sparse", rows, labels, 50_000, labels_per_row, 12.0, knows_p=False)


def settings(data, k=5, epochs=None):
    return defaults.training_settings(data, BAG, {"name": "lk"}, k, defaults.batch_size(data, "bag"), epochs)


@pytest.mark.parametrize("labels", [100, 10_000, 113_595, 10**6, 10**7])
@pytest.mark.parametrize("labels_per_row", [0.5, 1.0, 20.0])
@pytest.mark.parametrize(("k", "epochs"), [(1, 0.1), (5, None), (50, 2)])
def test_a_shortlist_has_room_for_k_and_the_true_labels(labels, labels_per_row, k, epochs):
    chosen = settings(statistics(labels, labels_per_row=labels_per_row), k, epochs)
    assert 1 <= chosen["head.probes"] <= chosen["head.max_probes"]
    assert chosen["head.max_candidates"] > k + labels_per_row


def test_the_labels_scored_stop_growing_with_the_label_count():
    for labels in (10**6, 10**7):
        chosen = settings(statistics(labels))
        assert chosen["head.max_probes"] * chosen["head.cluster_size"] < 1.1 * defaults.MOST_SCORED_LABELS


def test_damping_is_for_many_labels_and_falls_with_labels_a_row():
    few, one, several = (
        settings(data)["optim.tables.damping"]
        for data in (statistics(500), statistics(50_000), statistics(50_000, labels_per_row=3.0))
    )
    assert one > several > few == 0


def test_a_short_run_searches_less_and_steps_further():
    full, short = (settings(statistics(100_000), epochs=epochs) for epochs in (None, 1.5))
    assert short["head.max_probes"] < full["head.max_probes"]
    assert short["optim.tables.lr"] > full["optim.tables.lr"]


@pytest.mark.parametrize(
    "rows, labels, device, devices, head, batch",
    [
        (10**7, 50_000, "cpu", 1, "shortlist", 1024),
        (10**7, 50_000, "cuda", 1, "fused", 4096),
        (10**7, 500_000, "cuda", 1, "shortlist", 4096),
        (10**7, 500_000, "cuda", 8, "fused", 32_768),
        (10_000, 500, "cuda", 8, "dense", 64),
        (10_000, 500, "cpu", 1, "dense", 64),
    ],
)
def test_the_head_and_the_batch_follow_the_device_and_the_ranks(rows, labels, device, devices, head, batch):
    data = statistics(labels, rows)
    chosen = resolve(TrainConfig.from_options({"device": device, "trainer.devices": devices}), data)
    assert (chosen.head.name, chosen.data.batch_size) == (head, batch)
