"""One optimiser for dense parameters and tables, which also sums their gradients over ranks and clips them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from topk_train.errors import UserError
from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient
from topk_train.models.table import Table
from topk_train.parallel.exchange import (
    TableGradient,
    gradient_sizes,
    sum_gradients,
    sum_table_gradients,
    without_padding,
)
from topk_train.parallel.ranks import Ranks
from topk_train.parallel.tally import Reading, Tally
from topk_train.training.muon import Muon
from topk_train.training.table_optimizer import TableRule


@dataclass(frozen=True)
class DenseRule:
    """The optimiser of the parameters that autograd handles: `adamw`, `sgd` with Nesterov momentum, or `muon`."""

    name: str
    lr: float
    weight_decay: float = 0.0
    momentum: float = 0.9
    vector_lr: float = 1e-3

    def __post_init__(self) -> None:
        if self.name not in ("adamw", "sgd", "muon"):
            raise UserError(f"optim.dense.name must be adamw, sgd or muon; got {self.name!r}")

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Make that optimiser. Biases and gains get no weight decay."""
        if self.name == "muon":
            return Muon(parameters, self.lr, self.vector_lr, self.momentum, self.weight_decay)
        groups: list[dict[str, Any]] = [
            {"params": [item for item in parameters if item.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [item for item in parameters if item.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.name == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.momentum > 0)
        return torch.optim.AdamW(groups, self.lr, betas=(self.momentum, 0.999))


class CompositeOptimizer(torch.optim.Optimizer):
    """Updates dense parameters and tables together.

    A step is `announce`, `exchange_tables`, any unscaling by a GradScaler, and then `step`.

    Args:
        model: Its parameters and `Table`s are trained. It must be on its device already.
        dense: How the parameters are updated.
        table_rules: How each table is updated.
        ranks: The processes whose gradients are summed.
        sharded: The table of which each rank holds other rows, if there is one. Its gradient is not exchanged.
        max_norm: The largest norm of the whole gradient, over all parameters, tables and shards.
    """

    def __init__(
        self,
        model: nn.Module,
        dense: DenseRule,
        table_rules: dict[Table, TableRule],
        ranks: Ranks,
        *,
        sharded: Table | None = None,
        max_norm: float | None = None,
    ) -> None:
        self.named = {name: item for name, item in model.named_parameters() if item.requires_grad}
        self.tables = {f"{name}.weight": item for name, item in model.named_modules() if isinstance(item, Table)}
        self.table_rules, self.ranks, self.sharded, self.max_norm = table_rules, ranks, sharded, max_norm
        self.table_state = {table: table_rules[table].new_state(table.weight) for table in self.tables.values()}
        self.dense = dense.build(list(self.named.values())) if self.named else None
        self.dense_lr = dense.lr
        self.row_gradients: dict[Table, RowGradient] = {}
        self._announced: dict[Table, tuple[RowGradient, Reading]] = {}
        self.rate_factor, self.steps_done = 1.0, 0
        # A GradScaler only inspects parameters, so this one's gradient tells it of an overflow in any table.
        weight = next(iter(self.tables.values())).weight
        self.overflow = nn.Parameter(weight.new_zeros(1, dtype=compute_dtype(weight)))
        super().__init__([self.overflow, *self.named.values()], {})

    def announce(self, tally: Tally) -> None:
        """Take the tables' gradients, and leave their sizes with `tally`. `exchange_tables` needs it settled."""
        self._announced = {}
        for table in self.tables.values():
            if table.pending:
                gradient, table.pending = RowGradient.join(table.pending), []
                sizes = (tally.read if table is self.sharded else tally.share)(gradient_sizes(gradient))
                self._announced[table] = gradient, sizes

    def exchange_tables(self, loss_scale: float | None = None) -> None:
        """Sum the announced gradients over the ranks, and take the `loss_scale` out of them."""
        replicas = {}
        for table, (gradient, sizes) in self._announced.items():
            if len(sizes.values) > 1:
                replicas[table] = TableGradient(gradient, len(table.weight), sizes.values.astype(int))
            else:
                self.row_gradients[table] = without_padding(gradient, int(sizes.values[0, 0]))
        self._announced = {}
        self.row_gradients |= zip(replicas, sum_table_gradients(list(replicas.values()), self.ranks), strict=True)
        if loss_scale is not None:
            self._scale_tables(1 / loss_scale)
            self.overflow.grad = 0 * self._squared_table_norm().to(self.overflow).reshape(1)

    def exchange(self, loss_scale: float | None = None) -> None:
        """Sum all gradients over the ranks at once, for a loop whose encoder is not wrapped in `summing_ddp`."""
        sum_gradients(list(self.named.values()), self.ranks)
        tally = Tally(self.ranks, self.overflow.device)
        self.announce(tally)
        tally.settle()
        self.exchange_tables(loss_scale)

    def _scale_tables(self, factor: float | Tensor) -> None:
        self.row_gradients = {table: gradient.scale_(factor) for table, gradient in self.row_gradients.items()}

    def _squared_table_norm(self) -> Tensor:
        total = self.overflow.new_zeros((), dtype=torch.float64)
        for table, gradient in self.row_gradients.items():
            square = gradient.squared_norm(len(table.weight))
            total += self.ranks.sum(square) if table is self.sharded else square
        return total

    def _clip(self, max_norm: float) -> None:
        gradients = [item.grad for item in self.named.values() if item.grad is not None]
        norm = sum((gradient.norm().double().square() for gradient in gradients), self._squared_table_norm()).sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)
        self._scale_tables(factor)

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """Clip the exchanged gradients, and apply them at `rate_factor` times each rate."""
        if closure is not None:
            closure()
        with torch.no_grad(), torch.autocast(self.overflow.device.type, enabled=False):
            if self.max_norm:
                self._clip(self.max_norm)
            if self.dense is not None:
                for group in self.dense.param_groups:
                    group["lr"] = self.dense_lr * self.rate_factor
                self.dense.step()
            for table, gradient in self.row_gradients.items():
                rule = self.table_rules[table]
                rule.apply(table.weight.detach(), self.table_state[table], gradient, self.rate_factor, self.steps_done)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.row_gradients, self._announced = {}, {}
        for item in self.param_groups[0]["params"]:
            item.grad = None

    def tensors(self) -> dict[str, Tensor]:
        """All state, under the keys `parameter/name`."""
        states = {name: self.table_state[table] for name, table in self.tables.items()}
        if self.dense is not None:
            states |= {name: self.dense.state.get(item, {}) for name, item in self.named.items()}
        return {
            f"{name}/{key}": value
            for name, state in states.items()
            for key, value in state.items()
            if value is not None
        }

    def load_dense_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Restore the dense optimiser's state. It is made at the first step, so it cannot be filled in place."""
        for path, value in tensors.items():
            name, _, key = path.rpartition("/")
            if self.dense is not None and name in self.named:
                item = self.named[name]
                self.dense.state[item][key] = torch.empty_like(item).copy_(value) if value.ndim else value.clone()
