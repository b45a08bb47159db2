"""The Triton kernels against their torch twins, under Triton's interpreter; and their compilation for real GPUs."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule
from topk_train.kernels.clusters import try_score_clusters
from topk_train.kernels.products import product_candidates, try_product_candidates
from topk_train.kernels.rows import sum_rows, try_descend, try_sum_rows

pytest.importorskip("triton", reason="Triton is not installed; it comes with torch's CUDA builds for Linux")
if not runtime.is_interpreting_triton():
    pytest.skip("TRITON_INTERPRET is not 1, so Triton cannot run on the CPU", allow_module_level=True)
# The interpreter computes in NumPy, which warns of the infinities that the kernels pad with.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Lets a few hundred labels fill several blocks and rounds, since the interpreter is slow."""
    from topk_train.kernels import triton_products

    for name, value in {"GROWTH": 5, "BLOCK_ROWS": 16, "BLOCK_LABELS": 32, "FIRST_ROUND_LABELS": 8}.items():
        monkeypatch.setattr(triton_products, name, value)
    return triton_products


def both(*arguments):
    with runtime.using_kernels("triton"):
        found = product_candidates(*arguments)
    with runtime.using_kernels("torch"):
        return found, product_candidates(*arguments)


@pytest.mark.parametrize("trial", [try_sum_rows, try_descend, try_score_clusters])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 3), (torch.float32, 131), (torch.bfloat16, 37)])
def test_a_kernel_gives_its_twins_result(trial, dtype, dim):
    assert_close(*(runtime.run_trial(trial, kind, CPU, dtype, dim) for kind in ("triton", "torch")))


def test_the_product_passes_its_trial(small_blocks, monkeypatch):
    monkeypatch.setattr(runtime, "TRIAL_ROWS", 210)
    assert_close(
        *(runtime.run_trial(try_product_candidates, kind, CPU, torch.bfloat16, 32) for kind in ("triton", "torch"))
    )


@pytest.mark.parametrize(("rows", "labels", "dim", "size"), [(17, 67, 35, 3), (1, 1, 1, 1), (2, 130, 2, 7)])
def test_the_best_by_count_are_those_of_a_stable_sort(rows, labels, dim, size):
    torch.manual_seed(labels)
    hidden, weight = torch.randint(-1, 2, (rows, dim)).float(), torch.randint(-1, 2, (labels, dim)).float()
    hidden[0] = 0  # All labels tie, and some at -0.
    found, twin = both(hidden, weight, None, CandidateRule(size))
    best = (hidden @ weight.T).sort(dim=1, descending=True, stable=True).indices[:, :size]
    assert torch.equal(found.ids, best.sort(dim=1).values)
    assert torch.equal(found.scores, twin.scores)


@pytest.mark.parametrize("shift", [0.0, 1e4])
def test_every_score_over_the_floor_and_the_cut_is_kept(shift):
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 6) * torch.tensor([[0.01], [0.3], [5.0]]), torch.randn(150, 6)
    found, _ = both(hidden, weight, torch.full((150,), shift), CandidateRule(24, 2.0, 1.0))
    scores = (hidden @ weight.T + shift).double()
    ordered = scores.sort(dim=1, descending=True).values
    floor = ((ordered.cumsum(dim=1) - 2) / torch.arange(1, 151)).amax(dim=1).maximum(ordered[:, 0] - 1)
    for row, ids in enumerate(found.ids):
        kept = ids[ids >= 0]
        needed = (scores[row] > max(floor[row], found.cut[row]) + 2e-7 * shift + 1e-6).nonzero()[:, 0]
        assert set(needed.tolist()) <= set(kept.tolist()) and (kept.diff() > 0).all()
        assert_close(found.scores[row, : len(kept)], scores[row, kept].float())
    # The first row's support is too wide to keep, and the last row's floor drops nearly all labels.
    assert found.cut[0] > floor[0] and found.cut[2] == -torch.inf and (found.ids[2] >= 0).sum() < 5


def test_a_buffer_that_overflows_loses_nothing(small_blocks, monkeypatch):
    # The early rounds see only the worst labels, so that the last one finds most labels above its limit.
    monkeypatch.setattr(small_blocks, "buffer_capacity", lambda size: size + 36)
    weight = torch.arange(110.0).masked_fill(torch.arange(110) % 5 == 0, -200)[:, None] // 2
    found, twin = both(torch.tensor([[1.0], [-1.0]]), weight, None, CandidateRule(5))
    assert found.ids[0].tolist() == [104, 106, 107, 108, 109]
    assert_close(found, twin)


def test_masked_infinite_and_nan_scores():
    bias = torch.full((40,), -torch.inf).index_fill_(0, torch.tensor([3, 21, 38]), 0.0)
    weight = torch.ones(40, 2)
    weight[21, 0], weight[38] = 3e38, torch.tensor([3e38, -1.0])
    found, _ = both(torch.tensor([[0.0, 1.0], [9.0, 0.0], [torch.nan, 0.0]]), weight, bias, CandidateRule(4, 9.0, 9.0))
    assert found.ids[:2].tolist() == [[3, 21, 38, -1]] * 2
    assert found.scores[:2].tolist() == [[1, 1, -1, -torch.inf], [9, torch.inf, torch.inf, -torch.inf]]
    assert found.scores[2].isnan().any()


@pytest.mark.parametrize(
    ("fault", "logged"), [(None, "using the Triton kernel"), ("wrong", "disagrees"), ("broken", "cannot run")]
)
def test_auto_tries_a_kernel_once_and_says_what_it_chose(fault, logged, monkeypatch, caplog):
    from topk_train.kernels import triton_rows

    calls, kernel = [], triton_rows.sum_rows

    def watched(*arguments):
        calls.append(fault)
        if fault == "broken":
            raise RuntimeError("Failed to find C compiler")
        kernel(*arguments)
        arguments[-1].add_(fault == "wrong")

    monkeypatch.setattr(triton_rows, "sum_rows", watched)
    monkeypatch.setattr(runtime, "_verdicts", {})
    monkeypatch.setattr(runtime, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(runtime, "NUMBA_DTYPES", ())
    state = torch.get_rng_state()
    with caplog.at_level(logging.INFO, runtime.log.name):
        for _ in range(2):
            assert sum_rows(torch.eye(2), torch.tensor([1]), torch.tensor([3.0]), torch.tensor([0, 1])).tolist() == [
                [0, 3]
            ]
    assert len(caplog.messages) == 1 and logged in caplog.messages[0]
    assert len(calls) == (1 if fault else 3)
    assert torch.equal(state, torch.get_rng_state())


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py"), "80:float32", "90:bfloat16"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(__file__).parents[2])}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    names = ("_collect", "_select", "_score_clusters", "_sum_rows", "_descend")
    assert [(item["architecture"], item["kernel"]) for item in kernels] == [
        (sm, name) for sm in (80, 90) for name in names
    ]
    for kernel in kernels:
        assert kernel["binary_bytes"] > 0
        assert kernel["shared_bytes"] <= 99 * 1024  # The least that a card since Ampere has.
        if kernel["kernel"] in ("_collect", "_score_clusters"):
            assert kernel["uses_tensor_cores"] and kernel["loads_ahead"]
