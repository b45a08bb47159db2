"""The exact heads: `dense` builds all scores, and `fused` streams them in tiles."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from topk_train.kernels.candidates import CandidateRule
from topk_train.losses.backward import linear_gradients
from topk_train.losses.engine import CAPACITY, evaluate
from topk_train.losses.outcome import Outcome
from topk_train.losses.sources import LinearSource
from topk_train.losses.surrogate import Surrogate, Targets
from topk_train.losses.view import ScoreView
from topk_train.models.table import Table
from topk_train.parallel.ranks import ALONE, Ranks
from topk_train.parallel.tally import Tally

# Shards send each other their candidates, so they split the room for them. Each keeps at least this many.
LEAST_SHARD_CAPACITY = 64


class _TableLoss(torch.autograd.Function):
    """Ties a loss that was solved outside autograd to `hidden`, and leaves the labels' gradient with their table."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Table, source: LinearSource, outcome: Outcome) -> Tensor:
        ctx.table, ctx.source, ctx.outcome = table, source, outcome
        return outcome.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        earlier = next((gradient.dense for gradient in ctx.table.pending if gradient.dense is not None), None)
        with torch.autocast(upstream.device.type, enabled=False):
            to_hidden, to_table, _ = linear_gradients(ctx.source, ctx.outcome, upstream, add_to=earlier)
        ctx.table.pending.append(to_table)
        ctx.source = ctx.outcome = None
        return to_hidden, None, None, None


class Head(nn.Module):
    """Holds the label vectors and computes a loss over them, a tile of labels at a time. It is `head=fused`.

    With several `shards`, each rank holds the range `labels`, and all must call every method with the same rows.

    Args:
        weight: The vectors of this rank's labels, (labels, dim).
        num_labels: The labels of all ranks.
        shards: The ranks that split the labels.
    """

    def __init__(self, weight: Tensor, num_labels: int, shards: Ranks = ALONE) -> None:
        super().__init__()
        self.table = Table(weight)
        self.num_labels, self.shards = num_labels, shards
        self.labels = shards.share(num_labels)
        self.capacity = max(CAPACITY // shards.size, LEAST_SHARD_CAPACITY)

    def exact_source(self, hidden: Tensor) -> LinearSource:
        """The scores of (rows, dim) `hidden` against all of this rank's labels, computed on demand."""
        return LinearSource(hidden, self.table.weight, first=self.labels.start)

    def training_source(self, surrogate: Surrogate, hidden: Tensor, truth: Targets) -> LinearSource:
        """The scores that a training step sees. An approximate head offers fewer than all."""
        return self.exact_source(hidden)

    def prepare(self, step: int) -> None:
        """Do any upkeep that is due before the training step `step`."""

    def audit(self, surrogate: Surrogate, source: LinearSource, truth: Targets, tally: Tally | None) -> None:
        """Compare `source` with the exact scores, if the head is approximate and that is due."""

    def conclude(self) -> None:
        """Act on what the step's tally has read for this head."""

    def statistics(self) -> dict[str, float]:
        """Figures on the head itself, for the log."""
        return {}

    def routing_state(self) -> dict[str, Tensor]:
        """What a checkpoint keeps beyond the vectors; it is restored only onto the same share of labels."""
        return {}

    def load_routing_state(self, state: dict[str, Tensor]) -> None:
        """Take over what `routing_state` returned."""
        pass

    def forward(
        self, surrogate: Surrogate, hidden: Tensor, truth: Targets, *, tally: Tally | None = None
    ) -> tuple[Tensor, Outcome]:
        """Compute the loss of each row. Its backward pass leaves the labels' gradient in `table.pending`.

        Args:
            surrogate: The loss.
            hidden: The encoder's output, (rows, dim). On a shard, its gradient covers that shard's labels alone.
            truth: Each row's true labels.
            tally: With one, nothing waits for the device; see `evaluate`. Call `conclude` once it is settled.

        Returns:
            The (rows,) losses, and the `Outcome` that also holds their gradient.
        """
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            source = self.training_source(surrogate, hidden, truth)
            self.audit(surrogate, source, truth, tally)
            outcome = evaluate(surrogate, source, truth, self.shards, self.capacity, tally=tally)
        # An encoder without parameters gives autograd no reason to call the backward pass.
        hidden = hidden.to(source.dtype) if hidden.requires_grad else source.hidden.detach().requires_grad_()
        return _TableLoss.apply(hidden, self.table, source, outcome), outcome

    @torch.no_grad()
    def exact_loss(self, surrogate: Surrogate, hidden: Tensor, truth: Targets) -> Tensor:
        """The (rows,) losses over all labels, whatever the head, and with no gradient."""
        with torch.autocast(hidden.device.type, enabled=False):
            return evaluate(surrogate, Head.exact_source(self, hidden), truth, self.shards).loss

    @torch.no_grad()
    def topk(self, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The exact best scores and their ids, each (rows, k), whatever the head. No rows × labels tensor is built."""
        with torch.autocast(hidden.device.type, enabled=False):
            found = Head.exact_source(self, hidden).candidates(CandidateRule(k))
            return ScoreView(lambda: [found[:2]], self.shards, found.scores.dtype, centred=False).top(k)


class DenseHead(Head):
    """Keeps all scores, which spares cross-entropy and the other dense losses from computing them again."""

    def exact_source(self, hidden: Tensor) -> LinearSource:
        return LinearSource(hidden, self.table.weight, first=self.labels.start, tile_scores=math.inf)
