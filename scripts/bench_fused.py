"""The exact losses against the bare product and dense cross-entropy, side by side, on scores of unit variance."""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from topk_train import lk_loss
from topk_train.kernels.rows import RowGradient
from topk_train.losses import Lk
from topk_train.losses.sources import LinearSource
from topk_train.losses.surrogate import Targets
from topk_train.models.heads.exact import Head
from topk_train.models.table import random_rows
from topk_train.training.table_optimizer import TableRule


def median_seconds(steps: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Takes turns, so that a change in the machine's load falls on all alike. The first round only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def resident_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def fused_step(weight: torch.Tensor, batch: int) -> Callable[[], None]:
    """Forward, backward and the update of the table, on new rows each time."""
    head, rule, surrogate = Head(weight, len(weight)), TableRule("adagrad", 1e-3), Lk(5)
    state = rule.new_state(weight)

    def step() -> None:
        hidden = torch.randn(batch, weight.shape[1], requires_grad=True)
        truth = Targets(torch.randint(len(weight), (batch, 1)), torch.ones(batch, 1, dtype=torch.float64))
        head(surrogate, hidden, truth)[0].mean().backward()
        rule.apply(weight, state, RowGradient.join([head.table.pending.pop()]), 1.0, 0)

    return step


def dense_step(weight: torch.Tensor, batch: int, loss: Callable[..., torch.Tensor] | None = None) -> Callable[[], None]:
    """Plain torch: `loss(hidden, weight, target)`, by default dense cross-entropy, and fused AdamW."""
    weight = torch.nn.Parameter(weight.clone())
    optimizer = torch.optim.AdamW([weight], fused=True)

    def step() -> None:
        hidden, target = torch.randn(batch, weight.shape[1], requires_grad=True), torch.randint(len(weight), (batch,))
        (loss(hidden, weight, target) if loss else cross_entropy(hidden @ weight.T, target)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("labels", 1_000_000), ("dim", 128), ("batch", 256), ("rounds", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    weight, hidden = random_rows(range(options.labels), options.dim, 1.0, 0), torch.randn(options.batch, options.dim)

    fused_step(weight[:5000].clone(), 4)()  # Loads the compiled kernels, which are no part of a step's memory.
    fused = fused_step(weight, options.batch)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_mb("VmRSS")
    for _ in range(2):
        fused()
    print(f"Peak memory of a fused step, beyond weights and optimiser state: {resident_mb('VmHWM') - before:.0f} MB")

    steps = {
        "bare product, in tiles": lambda: sum(1 for _ in LinearSource(hidden, weight).tiles()),
        "fused Lk step": fused,
    }
    seconds = median_seconds(steps, options.rounds)
    # These free gigabytes each time, which slows whatever runs next, so they take their turns apart.
    steps = {
        "bare product, at once": lambda: hidden @ weight.T,
        "dense cross-entropy step": dense_step(weight, options.batch),
    }
    seconds |= median_seconds(steps, options.rounds)
    for name, value in seconds.items():
        print(f"{name:28}{1000 * value:8.0f} ms {value / seconds['fused Lk step']:6.2f} × the fused step")

    scores = torch.randn(options.batch, options.labels // 10, requires_grad=True)
    target = torch.randint(scores.shape[1], (options.batch,))
    losses = {"lk_loss": lk_loss, "F.cross_entropy": cross_entropy}
    steps = {name: lambda loss=loss: torch.autograd.grad(loss(scores, target), scores) for name, loss in losses.items()}
    seconds = median_seconds(steps, 2 * options.rounds)
    print(f"Forward and backward on {tuple(scores.shape)} scores:")
    for name, value in seconds.items():
        print(f"{name:28}{1000 * value:8.0f} ms {value / seconds['lk_loss']:6.2f} × lk_loss")


if __name__ == "__main__":
    main()
