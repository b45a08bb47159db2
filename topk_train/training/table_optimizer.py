"""Updates the rows of a table that a step has touched; the other rows and their state stay as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.kernels.rows import RowGradient, descend

ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class TableRule:
    """How a table's rows are updated: `adagrad` keeps one number a row, `adam` two an entry, and `sgd` nothing."""

    name: str
    lr: float
    weight_decay: float = 0.0
    initial_square: float = 0.0  # Adagrad's accumulators start here, which damps the steps of barely touched rows.

    def __post_init__(self) -> None:
        if self.name not in ("adagrad", "adam", "sgd"):
            raise UserError(f"optim.tables.name must be adagrad, adam or sgd; got {self.name!r}")

    def new_state(self, weight: Tensor) -> dict[str, Tensor]:
        """Make the optimiser's state. Each tensor has one row for each of the table's, so it is sharded alike."""
        if self.name == "adam":
            return {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
        return {"square": weight.new_full((len(weight),), self.initial_square)} if self.name == "adagrad" else {}

    def apply(self, weight: Tensor, state: dict[str, Tensor], gradient: RowGradient, factor: float, step: int) -> None:
        """Update `weight` and `state` in place, at `factor` times the rate, when `step` steps are done already."""
        rate = self.lr * factor
        if self.name != "adam":
            descend(weight, state.get("square"), gradient, rate, self.weight_decay)
            return
        rows, values = gradient.rows()
        state["mean"][rows] = mean = state["mean"][rows].lerp_(values, 1 - ADAM_BETAS[0])
        state["square"][rows] = square = state["square"][rows].lerp_(values.square(), 1 - ADAM_BETAS[1])
        spread = square.div_(1 - ADAM_BETAS[1] ** (step + 1)).sqrt_().add_(ADAM_EPSILON)
        size = rate / (1 - ADAM_BETAS[0] ** (step + 1))
        weight[rows] = weight[rows].mul_(1 - rate * self.weight_decay).addcdiv_(mean, spread, value=-size)
