"""The large-label head and its optimiser, for a training loop of your own. Neither needs Lightning."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from topk_train.errors import UserError
from topk_train.kernels.rows import RowGradient
from topk_train.losses import Lk, Surrogate
from topk_train.losses.targets import to_truth
from topk_train.models.heads.exact import Head
from topk_train.models.heads.shortlist import ShortlistHead
from topk_train.models.table import Table, random_rows
from topk_train.parallel.exchange import sum_row_gradients
from topk_train.parallel.ranks import Ranks
from topk_train.plugins import call
from topk_train.training.defaults import SHORTLIST_FROM_LABELS, shortlist_settings
from topk_train.training.table_optimizer import TableRule

USUAL_BATCH, USUAL_LABELS_PER_ROW = 256, 4  # What the shortlist's defaults assume of a loop that they cannot see.


class LabelHead(nn.Module):
    """A last linear layer and its loss in one, which never builds a rows × labels tensor. Train it with `RowOptimizer`.

    Args:
        dim: The size of your model's output.
        num_labels: The number of labels.
        k: How many labels are shown.
        kind: "exact" scores every label. "shortlist" scores a few clusters of labels for each row, which is
            approximate and much faster. "auto" takes the shortlist from 10,000 labels, if the loss is sparse.
        loss: Any loss of `topk_train.losses`; by default `Lk(k)`.
        init_norm: The length of the random label vectors at the start.
        seed: Of those vectors and of the clustering.
        shortlist_options: Any of the shortlist's `head.*` settings, such as `probes`.

    Example:
        >>> model = nn.ModuleDict({"body": nn.Linear(8, 16), "head": LabelHead(16, num_labels=1000, k=5)})
        >>> optimizer = RowOptimizer(model, torch.optim.AdamW(model.parameters()))
        >>> inputs, targets = torch.randn(4, 8), torch.tensor([3, 14, 159, 265])
        >>> model["head"](model["body"](inputs), targets).backward()
        >>> optimizer.step()
        >>> scores, ids = model["head"].topk(model["body"](inputs))
        >>> ids.shape
        torch.Size([4, 5])
    """

    def __init__(
        self,
        dim: int,
        num_labels: int,
        *,
        k: int = 5,
        kind: Literal["auto", "exact", "shortlist"] = "auto",
        loss: Surrogate | None = None,
        init_norm: float = 0.5,
        seed: int = 0,
        **shortlist_options: Any,
    ) -> None:
        super().__init__()
        self.k, self.loss, self.batches_seen = k, loss or Lk(k), 0
        self.loss.check_labels(num_labels)
        if kind == "auto":
            kind = "shortlist" if num_labels >= SHORTLIST_FROM_LABELS and self.loss.is_sparse else "exact"
        if kind not in ("exact", "shortlist"):
            raise UserError(f"kind must be auto, exact or shortlist; got {kind!r}")
        if kind == "exact" and shortlist_options:
            raise UserError(f"{next(iter(shortlist_options))} is not an option of an exact head")
        weight = random_rows(range(num_labels), dim, init_norm, seed)
        if kind == "exact":
            self.head = Head(weight, num_labels)
        else:
            options = shortlist_settings(num_labels, USUAL_LABELS_PER_ROW, k, USUAL_BATCH)
            options |= {"min_support_found": 0.8, **shortlist_options}
            self.head = call(ShortlistHead, "head", weight, num_labels, seed=seed, **options)

    @property
    def weight(self) -> Tensor:
        """The (labels, dim) label vectors. A label's score is the inner product of its vector with the input."""
        return self.head.table.weight

    def forward(self, hidden: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
        """The mean loss of the rows that have a label. In evaluation mode it is exact for either kind.

        Args:
            hidden: Your model's output, (rows, dim).
            target: Label ids, (rows,); or (rows, most labels) padded with `ignore_index`.
            ignore_index: The id that stands for no label.
        """
        self._check(hidden)
        targets = to_truth(target, hidden.shape[:1], len(self.weight), ignore_index, average=self.loss.per_label)
        if self.training and torch.is_grad_enabled():
            if self.head.table.pending and not self.head.table.has_optimizer:
                raise UserError("the label vectors are not being trained: wrap your optimiser in RowOptimizer")
            if (
                torch.is_autocast_enabled(device := hidden.device.type)
                and torch.get_autocast_dtype(device) == torch.half
            ):
                raise UserError("a GradScaler cannot reach the label vectors' gradient; use bfloat16, not float16")
            self.head.prepare(self.batches_seen)
            self.batches_seen += 1
            row_losses, _ = self.head(self.loss, hidden.to(self.weight.dtype), targets)
        else:
            row_losses = self.head.exact_loss(self.loss, hidden, targets)
        return row_losses.sum() / (targets.ids >= 0).any(dim=1).sum().clamp(min=1)

    def topk(self, hidden: Tensor, k: int | None = None) -> tuple[Tensor, Tensor]:
        """The exact best scores and their label ids, each (rows, k) and best first, for (rows, dim) `hidden`."""
        self._check(hidden)
        scores, ids = self.head.topk(hidden, min(k or self.k, len(self.weight)))
        return scores.to(self.weight.dtype), ids

    def _check(self, hidden: Tensor) -> None:
        if hidden.ndim != 2 or hidden.shape[1] != self.weight.shape[1]:
            raise UserError(f"hidden must have the shape (rows, {self.weight.shape[1]}); got {tuple(hidden.shape)}")


class RowOptimizer(torch.optim.Optimizer):
    """Updates the touched rows of a model's `LabelHead`s, and steps your own optimiser for its other parameters.

    It stands wherever one optimiser is expected, and a scheduler changes the rates of both. Under
    DistributedDataParallel it averages the rows' gradients over the ranks itself. Clipping does not reach them.

    Args:
        model: A module that holds a `LabelHead`, or is one.
        dense: Your optimiser for the other parameters, if there are any.
        lr: The rate of the label vectors.
        rule: "adagrad", which keeps one number a label; "adam"; or "sgd".
        weight_decay: Decoupled, and of the touched rows alone.
    """

    def __init__(
        self,
        model: nn.Module,
        dense: torch.optim.Optimizer | None = None,
        *,
        lr: float = 0.03,
        rule: str = "adagrad",
        weight_decay: float = 0.0,
    ) -> None:
        self.tables = [table for table in model.modules() if isinstance(table, Table)]
        if not self.tables:
            raise UserError(f"RowOptimizer needs a model that holds a LabelHead; {type(model).__name__} has none")
        self.dense, self.rule = dense, TableRule(rule, 1.0, weight_decay)
        super().__init__([table.weight for table in self.tables], {"lr": lr})
        for table in self.tables:
            table.has_optimizer = True
        if dense is not None:
            for group in dense.param_groups:  # `model.parameters()` lists the tables too.
                group["params"] = [item for item in group["params"] if all(item is not t.weight for t in self.tables)]
            self.param_groups += dense.param_groups
            self.state.update(dense.state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients of all backward passes since the last step."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        ranks, rate = Ranks.world(), float(self.param_groups[0]["lr"])
        for table in self.tables:
            if not table.pending:
                continue
            gradient, table.pending = RowGradient.join(table.pending), []
            gradient = sum_row_gradients(gradient, table.weight, ranks).scaled(1 / ranks.size)
            state = self.state[table.weight]
            if not state:
                state.update(self.rule.new_state(table.weight), step=0)
            with torch.autocast(table.weight.device.type, enabled=False):
                self.rule.apply(table.weight.detach(), state, gradient, rate, state["step"])
            state["step"] += 1
        if self.dense is not None:
            # Both optimisers work on this one's groups and state, so that one `state_dict` saves and restores all.
            self.dense.param_groups, self.dense.state = self.param_groups[1:], self.state
            self.dense.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of both kinds."""
        super().zero_grad(set_to_none)
        for table in self.tables:
            table.pending = []
