"""The compiled kernels on several threads, their cache, and how idle threads wait."""

import os
import threading
import time

import numba
import numpy as np
import pytest
import torch

from topk_train.kernels import jit, threads
from topk_train.kernels.candidates import CandidateRule, find_candidates
from topk_train.kernels.clusters import score_clusters
from topk_train.kernels.cpu_groups import ENTRY_MASK, ID_SHIFT, group_entries
from topk_train.kernels.rows import RowGradient, descend
from topk_train.training import host

on_linux = pytest.mark.skipif(not threads.CPU_TIMES.exists(), reason="only Linux tells who else uses the cores")


def with_threads(count):
    return host.training_process(count, 0, torch.device("cpu"))


@pytest.mark.parametrize(("entries", "id_count"), [(0, 5), (50, 1), (9000, 3), (20_000, 70_000), (20_000, 2**31 - 1)])
def test_equal_ids_end_up_side_by_side_and_in_order(entries, id_count):
    random = np.random.default_rng(entries)
    ids = random.choice([-1, *random.integers(id_count, size=3000)], entries)
    with with_threads(3):
        keys = group_entries(ids, id_count)
    grouped, places = keys >> ID_SHIFT, keys & ENTRY_MASK
    assert np.array_equal(np.sort(places), np.flatnonzero(ids >= 0)) and np.array_equal(ids[places], grouped)
    assert np.count_nonzero(np.diff(grouped, prepend=-1)) == len(set(grouped))
    assert (np.diff(places)[np.diff(grouped) == 0] > 0).all()


def test_results_do_not_depend_on_the_thread_count():
    def results():
        torch.manual_seed(0)
        weight, squares, hidden = torch.randn(3000, 40), torch.zeros(3000), torch.randn(200, 40)
        ids, coefs = (torch.rand(30_000) ** 4 * 3000).long(), torch.randn(30_000)
        coefs[ids >= 1500] *= (
            1e-21  # Their squares are too small for the normal form, and every thread must flush them.
        )
        descend(weight, squares, RowGradient(ids, torch.randint(200, (30_000,)), coefs, hidden), 0.1, 0.0)
        scores = score_clusters(hidden, weight, torch.randperm(3000).view(-1, 20), torch.randint(150, (200, 30)))
        return [weight, squares, scores, *find_candidates([(0, scores)], CandidateRule(16, 5.0, 1.0))]

    with with_threads(3):
        torch.set_flush_denormal(False)
        torch.ones(10**6).sum()  # Threads that start here do not flush by themselves.
        torch.set_flush_denormal(True)
        shared = results()
    with with_threads(1):
        assert all(torch.equal(*pair) for pair in zip(shared, results(), strict=True))


def test_every_thread_joins_once_and_every_part_is_claimed_once():
    @jit.team_kernel()
    def count(team, workers, parts):
        worker = jit.join(team)
        if worker < 0:
            return
        workers[worker] += 1
        part = jit.claim(team)
        while part < len(parts):
            parts[part] += 1
            part = jit.claim(team)

    workers, parts = np.zeros(5, np.int64), np.zeros(10**5, np.int64)
    count(workers, parts, threads=4)
    assert workers.tolist() == [1, 1, 1, 1, 0] and (parts == 1).all()


@pytest.mark.parametrize("fault", ["no folder", "folder lost", "damaged"])
def test_a_cache_that_cannot_be_used_costs_only_a_compilation(fault, tmp_path, monkeypatch):
    def made():
        return jit.cached()(lambda number: number + 1)

    folder = tmp_path / "cache"
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(folder))
    if fault == "no folder":
        # Permissions do not bind root, so this is what numba's test of every folder would meet.
        monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open(tmp_path / "missing" / "file"))  # noqa: SIM115
    elif fault == "damaged":
        assert made()(0) == 1
        next(folder.rglob("*.nbi")).write_bytes(b"")
    function = made()
    if fault == "folder lost":
        folder.rename(tmp_path / "moved")
        folder.touch()
    assert function(1) == function(1) == 2


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(64, 1, 8), (2, 1, 2), (6, 2, 3), (1, 4, 1)])
def test_ranks_share_the_cores_that_the_process_may_use(cores, ranks, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(host, "usable_cores", lambda: cores)
    assert host.automatic_threads(ranks) == expected


@on_linux
def test_threads_sleep_while_others_hold_the_cores_and_no_longer(monkeypatch):
    cores, others, clock = len(os.sched_getaffinity(0)), {"cores": 1.0, "seconds": 0.0}, [time.monotonic()]

    def seconds_of_others(cpus):
        before, clock[0] = clock[0], time.monotonic()
        others["seconds"] += others["cores"] * (clock[0] - before)
        return others["seconds"]

    def wait_until_spare_team(is_there):
        for _ in range(6000):
            if any("spare team" in thread.name for thread in threading.enumerate()) == is_there:
                return
            time.sleep(0.01)
        pytest.fail(f"a spare team should {'' if is_there else 'not '}be there")

    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(threads, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(threads, "_seconds_of_others", seconds_of_others)
    with threads.adaptive_waits(max(2, cores)):
        wait_until_spare_team(True)
        others["cores"] = min(0, cores - 2)
        wait_until_spare_team(False)
        others["cores"] = 1.0
        wait_until_spare_team(True)
    assert not any(thread.name.startswith(("topk_train waits", "topk_train spare")) for thread in threading.enumerate())


@on_linux
def test_the_time_of_others_counts_our_cpus_alone(tmp_path, monkeypatch):
    second = os.sysconf("SC_CLK_TCK")
    lines = [
        "cpu 99 99 99 99",
        *(f"cpu{cpu} {second} {2 * second} {4 * second} 5000 70" for cpu in (0, 1, 10)),
        "ctxt 5",
    ]
    (tmp_path / "stat").write_text("\n".join(lines))
    monkeypatch.setattr(threads, "CPU_TIMES", tmp_path / "stat")
    monkeypatch.setattr(time, "process_time", lambda: 4.0)
    assert threads._seconds_of_others({0, 1}) == 10
