"""The checks of check_gpu.py. Each returns a few words on what it found, or raises."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.testing import assert_close

from topk_train import Predictor, TrainConfig, TrainedModel, fit, from_arrays, losses
from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule
from topk_train.kernels.clusters import try_score_clusters
from topk_train.kernels.precision import compute_dtype, using_tf32
from topk_train.kernels.products import product_candidates, try_product_candidates
from topk_train.kernels.rows import RowGradient, try_descend, try_sum_rows
from topk_train.losses.targets import to_truth
from topk_train.models.heads.exact import DenseHead, Head
from topk_train.models.heads.shortlist import ShortlistHead
from topk_train.parallel.job import keep_to_loopback
from topk_train.training.defaults import shortlist_settings

Check = tuple[str, str, Callable[[], str]]  # Its part of the table, its case, and the function.

CPU, DIM, K = torch.device("cpu"), 72, 3
LOSSES = [
    *(losses.Lk(K), losses.ranked_lk(K), losses.QuadraticLk(K), losses.EntropyLk(K)),
    *(losses.L2(K), losses.L3(K), losses.L4(K), losses.CrossEntropy(), losses.BinaryCrossEntropy()),
]
TRIALS = {
    "product and selection": try_product_candidates,
    "routed clusters": try_score_clusters,
    "bags": try_sum_rows,
    "row update": try_descend,
}
RUNS = {
    "bag, fused head": {"head": "fused"},
    "bag, shortlist, bfloat16": {"head": "shortlist", "trainer.table_dtype": "bfloat16"},
    "mlp, cross-entropy, bf16-mixed": {"model": "mlp", "loss": "cross_entropy", "trainer.precision": "bf16-mixed"},
}
SHARED_RUNS = {
    "bag, sharded": {"head": "fused", "strategy": "sharded", "model.dropout": 0.0, "model.feature_dropout": 0.0},
    "mlp, ddp": {"model": "mlp", "loss": "cross_entropy", "strategy": "ddp", "model.dropout": 0.0},
}


def _compare(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> str:
    pairs = [(one.detach().cpu().double(), other.double()) for one, other in zip(found, expected, strict=True)]
    for pair in pairs:
        assert_close(*pair, rtol=tolerance, atol=tolerance)
    return f"differs by {max(float((one - other).nan_to_num(0).abs().max()) for one, other in pairs):.0e}"


def check_kernel(trial: runtime.Trial, kind: runtime.Choice, device: torch.device, dtype: torch.dtype) -> str:
    """Compare a kernel with its torch twin on the CPU."""
    found, expected = (
        runtime.run_trial(trial, kind, device, dtype, DIM),
        runtime.run_trial(trial, "torch", CPU, dtype, DIM),
    )
    assert_close(found, expected)
    return "agrees"


def check_overflow(kind: runtime.Choice, device: torch.device, labels: int) -> str:
    """Select among tied scores, ordered so that the Triton kernel's early rounds see only the worst."""
    weight = (torch.arange(labels) // 3).float().masked_fill(torch.arange(labels) % 17 == 0, -1)[:, None].repeat(1, DIM)
    hidden = torch.eye(DIM)[:3] * torch.tensor([[1.0], [-1.0], [0.0]])
    with runtime.using_kernels(kind):
        found = product_candidates(hidden.to(device), weight.to(device), None, CandidateRule(K)).ids.cpu()
    assert_close(found, (hidden @ weight.T).sort(dim=1, descending=True, stable=True).indices[:, :K].sort(dim=1).values)
    return "agrees"


def check_loss(loss: losses.Surrogate, head: str, device: torch.device, dtype: torch.dtype, labels: int) -> str:
    """Compare a loss's value and gradients with those of the CPU in float64.

    All inputs are short binary fractions, so scores are exact everywhere, and ties fall alike.
    """
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randint(-8, 9, (rows, DIM), generator=generator) / 16 for rows in (20, labels))
    hidden[0] = 0  # Every label ties, so that this row needs more than its candidates.
    target = torch.randint(labels, (20, 2), generator=generator)
    target[1, 1] = target[2] = -100
    options = {"min_support_found": 0.0, **shortlist_settings(labels, 2, K, 20)}
    routing = {}
    if head == "shortlist":
        clustered = ShortlistHead(weight, labels, **options)
        clustered.prepare(0)
        routing = clustered.routing_state()
        routing["centroids"] = (routing["centroids"] * 16).round() / 16

    def results(device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
        table = weight.to(device, dtype)
        rows = hidden.to(device, compute_dtype(table), copy=True).requires_grad_()
        if head == "scores":
            row_losses = losses.surrogate_loss(loss, rows @ table.T, target.to(device), reduction="none")
            return [row_losses.detach(), *torch.autograd.grad(row_losses.sum(), rows)]
        module = {"dense": DenseHead, "fused": Head, "shortlist": partial(ShortlistHead, **options)}[head](
            table, labels
        )
        module.load_routing_state(routing)
        row_losses, _ = module(
            loss, rows.to(dtype), to_truth(target.to(device), rows.shape[:1], labels, -100, average=True)
        )
        row_losses.sum().backward()
        return [row_losses.detach(), rows.grad, RowGradient.join(module.table.pending).to_dense(labels)]

    with runtime.using_kernels("torch"):
        expected = results(CPU, torch.float64)
    with using_tf32(False):
        return _compare(results(device, dtype), expected, 1e-2 if dtype == torch.bfloat16 else 1e-3)


def _train(options: dict[str, Any], device: str, rows: int, **arguments: Any) -> tuple[TrainedModel, Any]:
    """Fit generated rows, each of which tells its label among noise. Return the model and a few of the inputs."""
    random = np.random.default_rng(0)
    labels = np.arange(rows) % min(rows // 10, 400)
    if options.get("model") == "mlp":
        inputs: Any = random.normal(size=(rows, 32))[labels] + 0.2 * random.normal(size=(rows, 32))
    else:
        inputs = [f"own{label} noise{random.integers(50)} noise{random.integers(50)}" for label in labels]
        options = {"model.dim": DIM} | options
    common = {
        "k": K,
        "device": device,
        "rerank": "none",
        "callbacks.retrieval.kind": "exact",
        "data.batch_size": min(rows // 4, 250),
    }
    length = {"trainer.max_epochs": 2, "trainer.check_val_every_n_epoch": 1, "trainer.log_every_n_steps": 1}
    config = TrainConfig.from_options(common | length | {"trainer.enable_progress_bar": False} | options)
    return fit(config, from_arrays(inputs, labels), **arguments), inputs[:20]


def _curve(model: TrainedModel) -> torch.Tensor:
    return torch.tensor([entry["train/loss"] for entry in model.history if "train/loss" in entry])


class _Interruption(pl.Callback):
    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if module.step == module.schedule.total_steps - 2:
            raise InterruptedError


def check_training(options: dict[str, Any], device: torch.device, rows: int) -> str:
    """Train; train again with an interruption, and resume; then save the model, and predict from its files."""
    model, inputs = _train(options, device.type, rows)
    recall = model.metrics[f"val/r@{K}"]
    assert recall > 0.9, f"the validation recall is only {recall:.3f}"
    with tempfile.TemporaryDirectory() as folder:
        options = options | {"output_dir": folder, "resume": "auto"}
        try:
            _train(options, device.type, rows, callbacks=[_Interruption()])
        except InterruptedError:
            assert list(Path(folder).glob("checkpoints/step-*")), "no checkpoint was written"
        else:
            raise AssertionError("the run was not interrupted")
        resumed, _ = _train(options, device.type, rows)
        difference = _compare([_curve(resumed)], [_curve(model)], 1e-3)
        for where in {"cpu", device.type}:
            answers = Predictor.load(Path(folder) / "model", device=where).predict(inputs, 1)
            assert [item.labels for item in answers] == [item.labels for item in model.predict(inputs, 1)], where
    return (
        f"recall {recall:.3f}; resumed {'bit for bit' if torch.equal(_curve(resumed), _curve(model)) else difference}"
    )


def _run_rank(rank: int, ranks: int, device: str, rows: int, folder: str) -> None:
    logging.disable(logging.WARNING)
    keep_to_loopback()
    if device == "cuda":
        torch.cuda.set_device(rank)
    store, backend = dist.FileStore(os.path.join(folder, "store"), ranks), "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=2))
    total = torch.ones(1, device=device)
    dist.all_reduce(total)  # With one GPU, training itself makes no collective.
    assert total.item() == ranks
    shape = {"trainer.devices": ranks, "trainer.tf32": False}
    curves = [_curve(_train(options | shape, device, rows, build_model=False)[0]) for options in SHARED_RUNS.values()]
    if rank == 0:
        np.save(os.path.join(folder, "curves.npy"), torch.stack(curves).numpy())
    dist.destroy_process_group()


def check_ranks(ranks: int, device: torch.device, rows: int) -> str:
    """Train on several ranks with both strategies, and compare the loss curves with those of one process."""
    expected = [_curve(_train(options, "cpu", rows, build_model=False)[0]) for options in SHARED_RUNS.values()]
    torch.multiprocessing.set_forkserver_preload(["topk_train.training.fit", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank, (ranks, device.type, rows, folder), ranks, start_method="forkserver"
        )
        return _compare(list(torch.from_numpy(np.load(os.path.join(folder, "curves.npy")))), expected, 1e-2)


def all_checks(device: torch.device, ranks: int, is_tiny: bool) -> Iterator[Check]:
    """List every check, the simplest first."""
    labels, rows = (100, 200) if is_tiny else (5000, 8000)
    # On a GPU the twins are checked too, since they stand in for a kernel that fails.
    kinds: tuple[runtime.Choice, ...] = ("triton", "torch") if device.type == "cuda" else ("numba",)
    dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16}
    for kind in kinds:
        for name, trial in TRIALS.items():
            for dtype in dtypes:
                yield "kernel", f"{name}, {kind}, {dtype}", partial(check_kernel, trial, kind, device, dtypes[dtype])
        yield "kernel", f"ties and overflow, {kind}", partial(check_overflow, kind, device, labels)
    for loss in LOSSES:
        for head in ("scores", "dense", "fused", *(["shortlist"] if loss.is_sparse else [])):
            yield "loss", f"{loss.name}, {head}", partial(check_loss, loss, head, device, torch.float32, labels)
    for head in ("dense", "fused", "shortlist"):
        yield "loss", f"lk, {head}, bfloat16", partial(check_loss, LOSSES[0], head, device, torch.bfloat16, labels)
    for name, options in RUNS.items():
        yield "train, resume, predict", name, partial(check_training, options, device, rows)
    case = f"{ranks} on {'NCCL' if device.type == 'cuda' else 'gloo'}: {'; '.join(SHARED_RUNS)}"
    yield "ranks", case, partial(check_ranks, ranks, device, min(rows, 1000))
