"""Checkpoints of several ranks: signals, kills, other layouts, and failures of one rank."""

import errno
import os
import signal
import time
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

from tests.distributed.jobs import (
    SHORT,
    assert_same_tensors,
    config_for,
    dense_rows,
    joined,
    placed,
    train,
    untimed,
    with_all_state,
    with_signal,
)
from topk_train.errors import DivergenceError, UserError
from topk_train.training import builders, checkpoint
from topk_train.training.checkpoint import VECTORS, list_checkpoints


def saved_steps(folder):
    return [int(path.name.removeprefix("step-")) for path in list_checkpoints(folder / "checkpoints")]


def outcomes(workers, function, config, *arguments):
    workers.start(config.trainer.devices, function, config, *arguments)
    return workers.outcomes()


@pytest.mark.parametrize("strategy", ["ddp", "sharded"])
def test_a_signal_to_one_rank_saves_all_and_the_run_resumes_bit_for_bit(workers, tmp_path, strategy):
    config = placed(with_all_state(), tmp_path / "broken", 2, strategy, resume="auto")
    unbroken = workers.run(2, train, placed(config, tmp_path / "unbroken", 2, strategy))
    for step, name, rank, during in [
        (3, "SIGUSR1", 1, "step"),
        (10, "SIGTERM", 1, "validation"),
        (13, "SIGTERM", 0, "step"),
    ]:
        stops = outcomes(workers, train, with_signal(config, step, name, rank, during))
        assert [stop.code for stop in stops] == [128 + signal.Signals[name]] * 2
        assert saved_steps(tmp_path / "broken")[-1] == step
    resumed = workers.run(2, train, config)
    assert_same_tensors(resumed, joined(unbroken))
    assert untimed(resumed[0].metrics) == untimed(unbroken[0].metrics)


def train_until_killed_in_a_save(config, step, rank):
    write = checkpoint.write_tensors

    def write_half(tensors, path):
        write(tensors, path)
        if f"{step:09d}" in path.parent.name and dist.get_rank() == rank:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(checkpoint, "write_tensors", write_half):
        return train(config)


@pytest.mark.parametrize("size", [1, 2])
def test_sigkill_during_a_save(workers, tmp_path, size):
    config = placed(with_all_state(), tmp_path / "broken", size, "sharded", resume="auto")
    unbroken = workers.run(size, train, placed(config, tmp_path / "unbroken", size, "sharded"))
    config.checkpoint.every_n_steps = 4
    *survivors, killed = outcomes(workers, train_until_killed_in_a_save, config, 12, size - 1)
    assert killed is None and all(isinstance(survivor, Exception) for survivor in survivors)
    assert saved_steps(tmp_path / "broken") == [10]
    assert_same_tensors(workers.run(size, train, config), joined(unbroken))
    assert not list((tmp_path / "broken" / "checkpoints").glob(".*"))


def test_sigterm_while_testing_neither_hangs_nor_passes_for_success(workers, tmp_path):
    config = placed(dense_rows("loss=lk head=fused"), tmp_path, 2, "sharded")
    survivor, killed = outcomes(workers, train, with_signal(config, 10, rank=1, during="test"))
    assert killed is None and isinstance(survivor, Exception)
    assert saved_steps(tmp_path) == [10]


def train_from_rows_that_equal_their_ids(config):
    def number_rows(config, head, *_):
        head.table.weight[:] = torch.tensor(head.labels)[:, None]

    with patch.object(builders, "start_labels", number_rows):
        return train(config)


@pytest.mark.parametrize("rule", ["adam", "adagrad"])
def test_saved_on_2_ranks_and_loaded_on_1_and_3(workers, tmp_path, rule):
    rules = {"optim.tables.name": rule, "optim.tables.lr": 0.01, "optim.dense.name": "adamw", "trainer.max_steps": 3}
    config = dense_rows("loss=cross_entropy head=fused", {"data.num_labels": 7}, rules)
    saved = joined(workers.run(2, train_from_rows_that_equal_their_ids, placed(config, tmp_path / "two", 2, "sharded")))
    assert saved[VECTORS][:, 0].round().tolist() == list(range(7))
    assert len(np.unique(saved[f"{VECTORS}/square"], axis=0)) == 7
    for size, strategy in [(1, "single"), (3, "sharded"), (2, "ddp")]:
        # The run is complete, so what it ends with is what it has loaded.
        other = placed(config, tmp_path / strategy, size, strategy, resume=str(tmp_path / "two"))
        assert_same_tensors(workers.run(size, train, other), saved)


def test_a_run_that_changes_layout_twice_ends_as_an_unbroken_one(workers, tmp_path):
    config = dense_rows("loss=lk head=fused", {"optim.tables.name": "adam", "optim.tables.lr": 0.05, "resume": "auto"})
    alone = train(placed(config, tmp_path / "alone"))
    for step, size, strategy in [(2, 2, "sharded"), (6, 2, "ddp")]:
        stops = outcomes(workers, train, with_signal(placed(config, tmp_path / "run", size, strategy), step))
        assert stops[0].code == 143
    assert_same_tensors(workers.run(3, train, placed(config, tmp_path / "run", 3, "sharded")), alone.tensors, 1e-9)


def test_the_shortlist_clusters_anew_on_other_shards(workers, tmp_path):
    config = with_all_state()
    assert outcomes(workers, train, with_signal(placed(config, tmp_path, 2, "sharded"), 5))[0].code == 143
    ranks = workers.run(3, train, placed(config, tmp_path, 3, "sharded", resume="auto"))
    assert ranks[0].metrics["train/steps"] == 20
    assert_same_tensors(ranks, joined(ranks))


def train_with_a_full_disk_on_rank_1(config, step):
    write = checkpoint.write_tensors

    def write_or_fail(tensors, path):
        if f"{step:09d}" in path.parent.name and dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(tensors, path)

    with patch.object(checkpoint, "write_tensors", write_or_fail):
        return train(config)


def test_a_full_disk_on_one_rank_stops_all_and_keeps_the_last_checkpoint(workers, tmp_path):
    config = placed(dense_rows("loss=lk head=fused", {"checkpoint.every_n_steps": 3}), tmp_path, 2, "sharded")
    for error in outcomes(workers, train_with_a_full_disk_on_rank_1, config, 6):
        assert isinstance(error, UserError) and "No space left on device" in str(error)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000003"]


@pytest.mark.parametrize("strategy", ["ddp", "sharded"])
def test_divergence_stops_all_ranks_with_the_step(workers, tmp_path, strategy):
    wild = {"optim.tables.lr": 1e200, "optim.dense.lr": 1e200}
    errors = outcomes(workers, train, placed(dense_rows("loss=lk head=fused", wild), tmp_path, 3, strategy))
    assert all(isinstance(error, DivergenceError) and "at step 2" in str(error) for error in errors)


def train_with_a_change_on_rank_1(config, change):
    if dist.get_rank() == 1:
        config.merge_with_dotlist([change])
    return train(config)


@pytest.mark.parametrize(
    "change, message",
    [
        ("data.skew=0.1", "ranks 0 and 1 differ in their data"),
        ("optim.tables.lr=0.1", "ranks 0 and 1 differ in their optimiser"),
        ("trainer.max_epochs=3", "ranks 0 and 1 differ in their schedule"),
        ("output_dir={folder}/elsewhere", "rank 1 does not see what rank 0 writes"),
    ],
)
def test_ranks_that_were_started_differently_are_refused(workers, tmp_path, change, message):
    config = placed(dense_rows("loss=lk head=fused"), tmp_path, 2, "ddp")
    for error in outcomes(workers, train_with_a_change_on_rank_1, config, change.format(folder=tmp_path)):
        assert isinstance(error, UserError) and message in str(error)


def train_with_a_fast_clock_on_rank_1(config):
    if dist.get_rank() == 0:
        return train(config)
    clock = iter(range(0, 10**9, 3600))
    with patch("topk_train.training.callbacks.checkpoints.time", wraps=time, monotonic=lambda: next(clock)):
        return train(config)


def test_a_timed_checkpoint_that_is_due_on_one_rank_is_saved_by_all(workers, tmp_path):
    config = placed(dense_rows("loss=lk head=fused", {"checkpoint.every_minutes": 30}), tmp_path, 2, "sharded")
    outcomes(workers, train_with_a_fast_clock_on_rank_1, with_signal(config, 5, "SIGKILL"))
    assert saved_steps(tmp_path) == [4]


def test_batch_norm_with_idle_ranks_resumes_bit_for_bit(workers, tmp_path):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)):
        (folder := tmp_path / ("train" if index < 13 else "val") / str(index % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    images = {"data.root": str(tmp_path), "data.image_size": 8, "model.width": 4, "model.dim": 8}
    config = config_for("data=images model=small_cnn loss=lk", images, SHORT, {"data.batch_size": 6, "resume": "auto"})
    unbroken = workers.run(3, train, placed(config, tmp_path / "unbroken", 3, "sharded"))
    config = placed(config, tmp_path / "broken", 3, "sharded")
    assert outcomes(workers, train, with_signal(config, 2))[0].code == 143
    assert_same_tensors(workers.run(3, train, config), joined(unbroken))
