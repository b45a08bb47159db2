"""Updates the rows of a table that a step has touched; the other rows and their state stay as they are."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient, descend, write_rows

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class TableRule:
    """How a table's rows are updated: `adagrad` keeps one number a row, `adam` two an entry, and `sgd` nothing."""

    name: str
    lr: float
    weight_decay: float = 0.0
    initial_square: float = 0.0  # Adagrad's accumulators start here, which damps the steps of barely touched rows.
    seed: int = 0  # Of the stochastic rounding to a bfloat16 table.

    def __post_init__(self) -> None:
        if self.name not in ("adagrad", "adam", "sgd"):
            raise UserError(f"optim.tables.name must be adagrad, adam or sgd; got {self.name!r}")

    def new_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Make the optimiser's state. Each tensor has one row for each of the table's, so it is sharded alike."""
        dtype = compute_dtype(weight)
        if self.name == "adam":
            return {"mean": torch.zeros_like(weight, dtype=dtype), "square": torch.zeros_like(weight, dtype=dtype)}
        if self.name == "adagrad":
            return {"square": weight.new_full((len(weight),), self.initial_square, dtype=dtype)}
        return {}

    def apply(self, weight: Tensor, state: dict[str, Tensor], gradient: RowGradient, factor: float, step: int) -> None:
        """Update `weight` and `state` in place, at `factor` times the rate, when `step` steps are done already."""
        rate, seed = self.lr * factor, 0
        if weight.dtype == torch.bfloat16:  # Replicas and resumed runs round alike, as this depends on nothing else.
            seed = int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0]) // 2
        if self.name != "adam":
            descend(weight, state.get("square"), gradient, rate, self.weight_decay, seed)
            return
        for rows, values in gradient.blocks(len(weight)):
            places = rows.clamp(min=0)
            mean = state["mean"][places].lerp_(values, 1 - ADAM_BETAS[0])
            square = state["square"][places].lerp_(values.square(), 1 - ADAM_BETAS[1])
            write_rows(state["mean"], rows, mean)
            write_rows(state["square"], rows, square)
            spread = square.div_(1 - ADAM_BETAS[1] ** (step + 1)).sqrt_().add_(ADAM_EPSILON)
            size = rate / (1 - ADAM_BETAS[0] ** (step + 1))
            decayed = weight[places].to(mean.dtype).mul_(1 - rate * self.weight_decay)
            write_rows(weight, rows, decayed.addcdiv_(mean, spread, value=-size), seed)
