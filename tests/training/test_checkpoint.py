"""Saving and resuming in one process."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.distributed.jobs import assert_same_tensors, dense_rows, placed, train, untimed, with_all_state, with_signal
from topk_train.errors import UserError
from topk_train.parallel.signals import Preempted
from topk_train.training import tensor_files
from topk_train.training.checkpoint import VECTORS, list_checkpoints
from topk_train.training.tensor_files import TensorFile, write_tensors


def stop_at(config, step, name="SIGTERM", during="step"):
    with pytest.raises(Preempted) as stop:
        train(with_signal(config, step, name, during=during))
    assert stop.value.code == 128 + signal.Signals[name]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(placed(with_all_state(), tmp_path_factory.mktemp("unbroken")))


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    stop_at(placed(with_all_state(), folder := tmp_path_factory.mktemp("stopped")), 13)
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """The config that resumes a run with checkpoints at steps 10 and 13, and the later of those."""
    folder = shutil.copytree(stopped_once, tmp_path / "run")
    return placed(with_all_state(), folder, resume="auto"), folder / "checkpoints" / "step-000000013"


def test_a_run_stopped_after_every_step_ends_as_an_unbroken_one(unbroken, tmp_path):
    config, handler = placed(with_all_state(), tmp_path, resume="auto"), signal.getsignal(signal.SIGTERM)
    for step in range(1, 21):
        stop_at(config, step, ["SIGTERM", "SIGUSR1"][step % 2])
    assert signal.getsignal(signal.SIGTERM) == handler
    resumed = train(config)
    assert_same_tensors([resumed], unbroken.tensors)
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == len(unbroken.history) + 2


def test_the_loss_scale_is_resumed(tmp_path):
    config = dense_rows("loss=cross_entropy head=fused", {"trainer.precision": "16-mixed", "head.init_norm": 30.0})
    expected = train(placed(config, tmp_path / "unbroken")).tensors
    stop_at(config := placed(config, tmp_path / "broken", resume="auto"), 6)
    assert_same_tensors([train(config)], expected)


def test_resuming_into_another_folder_leaves_the_first_alone(unbroken, stopped, tmp_path):
    config, latest = stopped
    before = list_checkpoints(latest.parent)
    assert_same_tensors([train(placed(config, tmp_path / "other", resume=str(latest)))], unbroken.tensors)
    assert list_checkpoints(latest.parent) == before


def test_a_run_is_not_overwritten(stopped, tmp_path):
    config, _ = stopped
    with pytest.raises(UserError, match="already holds a run, up to step-000000013"):
        train(placed(config, config.output_dir, resume=None))
    with pytest.raises(UserError, match="holds no checkpoint"):
        train(placed(config, tmp_path / "other", resume=str(tmp_path / "nowhere")))


@pytest.mark.parametrize(
    "change, message",
    [
        ("data.skew=0.1", "the data has changed"),
        ("model.width=9", "model.width was 8 and is now 9"),
        ("k=2", "k was 3 and is now 2"),
        ("data.batch_size=5", "data.batch_size was 10 and is now 5"),
    ],
)
def test_changed_data_or_a_changed_model_is_refused(stopped, change, message):
    config, latest = stopped
    written = (latest.parents[1] / "config.yaml").read_text()
    config.merge_with_dotlist([change])
    with pytest.raises(UserError, match=message):
        train(config)
    assert (latest.parents[1] / "config.yaml").read_text() == written


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    "name, damage",
    [
        ("state.json", lambda path: path.write_text("{")),
        ("state.json", lambda path: path.write_text('{"format_version": 1}')),
        ("shared.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("shared.safetensors", flip_last_bit),
        ("shared.safetensors", lambda path: torch.save({"pickled": 1}, path)),
        ("labels-0-50.safetensors", flip_last_bit),
        ("labels-0-50.safetensors", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_named(stopped, name, damage):
    config, latest = stopped
    damage(latest / name)
    with pytest.raises(UserError, match="step-000000013 is damaged"):
        train(config)


def test_without_the_damaged_checkpoint_the_one_before_serves(unbroken, stopped):
    config, latest = stopped
    shutil.rmtree(latest)
    assert_same_tensors([train(config)], unbroken.tensors)


def test_a_newer_format_is_refused(stopped):
    config, latest = stopped
    state = json.loads((latest / "state.json").read_text())
    (latest / "state.json").write_text(json.dumps(state | {"format_version": 2}))
    with pytest.raises(UserError, match="has checkpoint format 2.*upgrade"):
        train(config)


def fill_the_disk(module, *_):
    """From step 15 on, the kernel lets no file grow past 1 kB: writes fail part of the way, as on a full disk."""
    if module.step == 15:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def test_a_full_disk_keeps_the_last_good_checkpoint(unbroken, stopped, monkeypatch):
    config, latest = stopped
    limit, before = resource.getrlimit(resource.RLIMIT_FSIZE), sorted(latest.parent.iterdir())
    with monkeypatch.context() as patches, pytest.raises(UserError, match="cannot write a checkpoint.*resume=auto"):
        patches.setattr("topk_train.training.module.TopKModule.on_train_batch_end", fill_the_disk)
        try:
            train(placed(config, config.output_dir))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert sorted(latest.parent.iterdir()) == before
    assert_same_tensors([train(config)], unbroken.tensors)


def test_only_the_rows_that_are_read_are_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "BLOCK_ROWS", 2)
    rows, path = torch.arange(15.0).view(5, 3).bfloat16(), tmp_path / "rows.safetensors"
    write_tensors({"rows": rows, "empty": torch.empty(0, 3)}, path)
    flip_last_bit(path)
    assert TensorFile(path).read("rows", range(1, 4)).equal(rows[1:4])
    with pytest.raises(ValueError, match="checksum"):
        TensorFile(path).read("rows", range(3, 5))


def test_format_1_still_resumes(tmp_path):
    """Two sharded ranks wrote this checkpoint. Never write it anew: users' checkpoints do not change either."""
    saved = Path(__file__).parent / "checkpoint_format_1"
    config = placed(with_all_state(), tmp_path / "loaded", resume=str(saved))
    identity = json.loads((saved / "state.json").read_text())["identity"]
    config.merge_with_dotlist([f"{key}={value}" for key, value in identity.items() if key.startswith("model.")])
    config.trainer.max_steps = 7  # Its step, so that nothing is trained.
    shards = [load_file(saved / f"labels-{labels}.safetensors") for labels in ("0-25", "25-50")]
    rows = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0] if name.startswith(VECTORS)}
    assert_same_tensors([train(config)], load_file(saved / "shared.safetensors") | rows)

    config.trainer.max_steps = None
    assert train(placed(config, tmp_path / "continued")).metrics["train/steps"] == 20
