"""The shuffle of data that may not fit in memory, prefetching, and the refusal of runs that cannot fit."""

import resource
from dataclasses import replace

import numpy as np
import pytest
import torch

from topk_train import TrainConfig, fit, from_arrays
from topk_train.data import machine
from topk_train.errors import UserError
from topk_train.parallel.ranks import ALONE
from topk_train.training import builders, datamodule, memory, shuffle
from topk_train.training.datamodule import TopKDataModule
from topk_train.training.defaults import Statistics
from topk_train.training.resolve import build_loss, resolve
from topk_train.training.schedule import Schedule

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dataset():
    return from_arrays([f"word{row % 7} other{row % 11}" for row in range(200)], [row % 7 for row in range(200)])


def epoch_order(schedule, epoch):
    steps = range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch)
    return np.concatenate([rows for step in steps for rows in schedule.batches(step)])


@pytest.mark.parametrize(("rows", "block_rows", "batch_size"), [(1003, 7, 10), (64, 8, 50), (5, 9, 2)])
def test_a_block_shuffle_sees_each_row_once_and_starts_anywhere(monkeypatch, rows, block_rows, batch_size):
    monkeypatch.setattr(shuffle, "BLOCKS_PER_WINDOW", 4)
    schedule = Schedule(rows, batch_size, 2, accumulate=2, block_rows=block_rows)
    first, second = epoch_order(schedule, 0), epoch_order(schedule, 1)
    assert sorted(first) == sorted(second) == list(range(rows)) and first.tolist() != second.tolist()
    backwards = [schedule.batches(step) for step in reversed(range(schedule.steps_per_epoch))]
    assert np.concatenate([rows for batches in backwards[::-1] for rows in batches]).tolist() == first.tolist()


def test_batches_of_a_sorted_file_are_nearly_as_mixed_as_uniform_ones():
    def unevenness(block_rows):
        labels = epoch_order(Schedule(2**19, 512, 1, block_rows=block_rows), 0).reshape(-1, 512) // 2**13
        return np.mean([np.bincount(batch, minlength=64).var() for batch in labels])

    assert unevenness(16) < 1.2 * unevenness(1)  # Unshuffled, it would be 500 times as much.


def test_a_run_on_large_data_resumes_exactly(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(datamodule, "LARGE_BYTES", 0)
    monkeypatch.setattr(datamodule, "SHUFFLED_BLOCK_BYTES", 200)
    monkeypatch.setattr(shuffle, "BLOCKS_PER_WINDOW", 5)
    assert 1 < datamodule.block_rows_for(dataset) < 20
    options = {"k": 1, "model.dim": 8, "trainer.max_epochs": 2, "optim.schedule": "constant", "rerank": "none"}
    options |= {"trainer.check_val_every_n_epoch": 9, "checkpoint.monitor": "val/r@1"}

    def run(name, **more):
        return fit(TrainConfig.from_options(options | more | {"output_dir": str(tmp_path / name)}), dataset)

    whole = run("whole")
    run("parts", **{"trainer.max_steps": 7})
    assert run("parts", resume="auto").predict(["word1 other2"]) == whole.predict(["word1 other2"])


def test_prefetching_gives_the_same_batches(dataset):
    data = TopKDataModule(replace(dataset, val=dataset.train), Schedule(190, 16, 1), ALONE, CPU)
    plain = list(data.val_dataloader())
    data.prefetches = True
    prefetched = list(data.val_dataloader())
    assert [batch.rows.tolist() for batch in prefetched] == [batch.rows.tolist() for batch in plain]
    torch.testing.assert_close([batch.inputs for batch in prefetched], [batch.inputs for batch in plain])
    assert len(plain) == 12


def settled(dataset, **options):
    return resolve(TrainConfig.from_options({"k": 1, **options}), Statistics.of(dataset))


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "sgd"])
@pytest.mark.parametrize("table_dtype", ["float32", "bfloat16"])
def test_the_estimate_is_what_the_tables_take(dataset, optimizer, table_dtype):
    config = settled(dataset, head="fused", **{"optim.tables.name": optimizer, "trainer.table_dtype": table_dtype})
    encoder, _ = builders.build_encoder(config, dataset)
    module = builders.build_module(config, dataset, encoder, build_loss(config.loss, 1), ALONE, CPU)
    states = [tensor for state in module.optimizer.table_state.values() for tensor in state.values()]
    needs = memory.needed_bytes(config, dataset.num_labels, dataset.num_features, encoder.dim, keeps_copy=False)
    assert sum(needs.values()) - needs[memory.BOOKKEEPING] == sum(t.nbytes for t in [*module.parameters(), *states])


def write_system(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


@pytest.mark.parametrize(
    "files",
    [
        {
            "self/cgroup": "0::/job/step\n",
            "job/step/memory.max": "max\n",
            "job/memory.max": f"{3 << 30}\n",
            "job/memory.stat": f"anon {1 << 30}\nfile {2 << 30}\n",
            "job/cpu.max": "50000 100000\n",
        },
        {
            "self/cgroup": "4:memory:/not/mounted/here\n1:cpu,cpuacct:/\n",
            "memory/memory.limit_in_bytes": f"{3 << 30}\n",
            "memory/memory.stat": f"cache {2 << 30}\ntotal_rss {1 << 30}\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_a_run_over_the_containers_limit_is_refused_with_its_size(dataset, tmp_path, monkeypatch, files):
    write_system(tmp_path, files | {"meminfo": f"MemAvailable: {1 << 30} kB\n"})
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert machine.usable_cores() == 1
    config = settled(dataset, output_dir="run", **{"model.dim": 256})
    memory.check_memory(config, replace(dataset, num_features=2**20), ALONE, CPU)
    with pytest.raises(
        UserError, match=r"at least 4.0 GiB.*4,194,304 feature vectors.*container or job leaves 2.0 GiB"
    ):
        memory.check_memory(config, replace(dataset, num_features=2**22), ALONE, CPU)


def test_a_ulimit_counts_too(monkeypatch):
    allowed = {resource.RLIMIT_DATA: 1 << 40}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (allowed.get(kind, resource.RLIM_INFINITY),) * 2)
    (limit,) = (limit for limit in machine.memory_limits() if not limit.is_shared)
    assert limit.name == "ulimit -d" and 1 << 39 < limit.free < 1 << 40
