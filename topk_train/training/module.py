"""The one LightningModule: an encoder, a head, and any surrogate loss. `training_step` is a whole step, in order."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from topk_train.errors import DivergenceError
from topk_train.kernels.precision import compute_dtype
from topk_train.losses.outcome import Outcome
from topk_train.losses.surrogate import Surrogate, Targets
from topk_train.losses.targets import averaged
from topk_train.metrics.hits import best_without
from topk_train.models.encoder import Encoder
from topk_train.models.heads.exact import Head
from topk_train.parallel.exchange import gather_rows, summing_ddp
from topk_train.parallel.ranks import Ranks
from topk_train.parallel.tally import Reading, Tally
from topk_train.training.datamodule import Batch, truth_tensors
from topk_train.training.optimizer import CompositeOptimizer
from topk_train.training.schedule import Schedule

# After a step had to start again, this many wait for the device where they need to. The results are the same.
WAITING_STEPS = 20


@dataclass(frozen=True)
class Ranking:
    """What evaluation hands to callbacks: this rank's rows of a batch, with their exact best labels in order."""

    rows: np.ndarray  # (rows,) places in the split
    hidden: Tensor  # (rows, dim) outputs of the encoder
    scores: np.ndarray  # (rows, depth)
    ids: np.ndarray  # (rows, depth)


class TopKModule(pl.LightningModule):
    """Trains an encoder and a head. Set `optimizer` before fitting.

    Args:
        encoder: Maps inputs to (rows, dim) vectors.
        head: Holds the label vectors, or this rank's share of them.
        surrogate: The loss.
        schedule: The rows and the rate of each step.
        ranks: The processes of the job.
        k: How many labels are shown.
        depth: How many labels evaluation ranks for each row.
        label_reduction: Whether a row's loss is the "mean" or the "sum" over its true labels.
        label_weights: A (labels,) factor for the loss of each true label.
    """

    optimizer: CompositeOptimizer
    label_weights: Tensor | None

    def __init__(
        self,
        encoder: Encoder,
        head: Head,
        surrogate: Surrogate,
        schedule: Schedule,
        ranks: Ranks,
        *,
        k: int,
        depth: int,
        label_reduction: str = "mean",
        label_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # One call makes a whole step, so that a checkpoint never splits one.
        self.encoder, self.head, self.surrogate, self.schedule, self.ranks = encoder, head, surrogate, schedule, ranks
        self.k, self.depth = k, min(depth, head.num_labels)
        self.averages_labels = surrogate.per_label and label_reduction == "mean"
        self.register_buffer("label_weights", label_weights, persistent=False)
        self.step = 0  # The steps done.
        self.loss = math.nan  # Of the last step.
        self.outcome: Outcome | None = None  # The last batch's losses and gradient, for callbacks.
        self.measures_support = False  # Whether the next step sets `support`.
        self.support = math.nan  # The labels that a row's gradient pushes down, on average over a batch.
        self._waits_until = 0
        self.results: dict[str, float] = {}  # Callbacks put the figures of an evaluation here.
        self.history: list[dict[str, float]] = []
        self.seconds_before, self.step_seconds = 0.0, 0.0
        self._started = self._step_started = time.perf_counter()

    def training_step(self, batches: list[Batch], batch_idx: int) -> None:
        """Update the weights once, from one batch or from several whose gradients are accumulated."""
        # A shortlist head regroups its labels now and then, as their vectors move.
        self.head.prepare(self.step)
        if self.head.table.weight.is_cpu or self.step < self._waits_until:
            self._find_gradients(batches, may_wait=True)
        else:
            # A device is not asked whether each row's candidates suffice. If they did not, the step starts again.
            buffers = [(buffer, buffer.clone()) for buffer in self.encoder.buffers()]
            if not self._find_gradients(batches, may_wait=False):
                for buffer, before in buffers:
                    buffer.copy_(before)
                self.optimizer.zero_grad()
                self._waits_until = self.step + WAITING_STEPS
                self._find_gradients(batches, may_wait=True)
        if not math.isfinite(self.loss):
            raise self.diverged("the loss is", self.step + 1)

        # The tables' gradients are summed over the ranks, and freed of the scale that float16 training applies.
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.optimizer.exchange_tables(loss_scale=None if scaler is None else scaler.get_scale())
        # All gradients are clipped, and applied at this step's rate. Lightning's wrapper skips a step that overflowed.
        self.optimizer.rate_factor, self.optimizer.steps_done = self.schedule.rate_factor(self.step), self.step
        wrapped_optimizer: Any = self.optimizers()
        wrapped_optimizer.step()
        self.optimizer.zero_grad()

        self.step += 1
        now = time.perf_counter()
        self.step_seconds += now - self._step_started
        self._step_started = now

    def _find_gradients(self, batches: list[Batch], *, may_wait: bool) -> bool:
        """Run the forward and backward passes, and read their figures. Return whether every row was solved."""
        # Dropout depends on the seed and the step alone, so a resumed run repeats an unbroken one.
        self._seed_step()
        self.tally.may_wait = may_wait
        # Every rank divides by the labelled rows of the whole step, so that gradients are summed and never averaged.
        labelled_rows = max(1, sum(batch.labelled_rows for batch in batches))
        step_loss: Tensor | float = 0.0
        unsolved: Tensor | float = 0.0
        for batch in batches:
            if len(batch.rows) < 2 * self.ranks.size:  # Batch norm uses its running statistics for a lone row.
                self._share_buffers()
            # Each rank encodes its own rows. A sharded head scores every rank's rows against its share of the labels.
            hidden = self.for_head(self._encode(batch, is_last=batch is batches[-1]), batch)
            # The head finds each row's candidates, and the surrogate gives the loss and its gradient on those alone.
            row_losses, outcome = self.head(self.surrogate, hidden, self._targets(batch), tally=self.tally)
            loss = row_losses.sum() / labelled_rows
            # Dense parameters get a `.grad`. Label vectors and embeddings get a `RowGradient` for the touched rows.
            self.manual_backward(loss)
            step_loss += loss.detach().double()
            unsolved += 0 if outcome.unsolved is None else outcome.unsolved
        self.outcome = outcome

        # This is the step's one wait for the device. Sharded ranks have all solved the same rows.
        totals = (self.tally.read if self.is_sharded else self.tally.share)([step_loss, unsolved])
        support = self._count_support(outcome) if self.measures_support else None
        self.optimizer.announce(self.tally)
        self.tally.settle()
        self.head.conclude()
        self.loss, unsolved = totals.values.sum(axis=0).tolist()
        if support is not None:
            self.support = float(support.values.sum()) / len(batches[-1].rows)
        return not unsolved

    def _count_support(self, outcome: Outcome) -> Reading:
        """Count the labels that the rows of all ranks push down. A shard mostly knows that without a collective."""
        if outcome.all_coefs is not None:
            return self.tally.read([(outcome.all_coefs > 0).sum()])
        return self.tally.share([outcome.support().sum()])

    def _encode(self, batch: Batch, *, is_last: bool) -> Tensor:
        """Encode this rank's rows. The backward pass of a step's last batch sums the dense gradients over the ranks."""
        if self.ranks.size == 1 or not self.optimizer.named:
            return self.encoder(batch.inputs)
        with nullcontext() if is_last else self._summing_encoder.no_sync():
            return self._summing_encoder(batch.inputs)

    @cached_property
    def _summing_encoder(self) -> DistributedDataParallel:
        """This is no submodule, so that the names of the weights are the same on any number of ranks."""
        return summing_ddp(self.encoder, self.ranks)

    @cached_property
    def tally(self) -> Tally:
        """What a callback leaves here before a step is exchanged and read with that step's own figures."""
        return Tally(self.ranks, self.device)

    def on_train_end(self) -> None:
        vars(self).pop("_summing_encoder", None)  # It would keep its buckets and the process group alive.

    def _seed_step(self) -> None:
        seed = int(np.random.SeedSequence([self.schedule.seed, self.step, self.ranks.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _share_buffers(self) -> None:
        """Batch statistics differ between ranks; checkpoints hold rank 0's, so only those may affect a result."""
        for buffer in self.encoder.buffers():
            buffer.copy_(self.ranks.from_first(buffer))

    def _targets(self, batch: Batch) -> Targets:
        """The true labels of the rows that the head scores, each with its weight in the loss."""
        targets = truth_tensors(batch.split.labels.take(self.head_rows(batch)), self.device)
        if self.label_weights is not None:
            targets = Targets(targets.ids, targets.weights * self.label_weights[targets.ids])
        return averaged(targets) if self.averages_labels else targets

    @property
    def is_sharded(self) -> bool:
        """Whether each rank holds only a share of the label vectors."""
        return self.head.shards.size > 1

    def head_rows(self, batch: Batch) -> np.ndarray:
        """The rows that this rank's head scores: those of all ranks if it is sharded, and otherwise its own."""
        return batch.rows if self.is_sharded else batch.rows[batch.own]

    def for_head(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The vectors of `head_rows`, from the `hidden` vectors of this rank's own rows."""
        weight = self.head.table.weight
        hidden = hidden if hidden.dtype == weight.dtype else hidden.to(compute_dtype(weight))
        return gather_rows(hidden, self.head.shards, len(batch.rows))

    def own_part(self, per_head_row: Tensor, batch: Batch) -> Tensor:
        """The part for this rank's own rows, of a tensor with one entry for each of `head_rows`."""
        return per_head_row[batch.own] if self.is_sharded else per_head_row

    def diverged(self, what: str, step: int) -> DivergenceError:
        """The error for a loss, score or weight that is not finite."""
        return DivergenceError(
            f"{what} not finite at step {step}. Lower optim.tables.lr and optim.dense.lr, set "
            "trainer.gradient_clip_val, or look for huge feature values. Earlier checkpoints are kept"
        )

    def configure_optimizers(self) -> CompositeOptimizer:
        return self.optimizer

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:  # The clock of the steps stood still during validation.
            self._step_started = time.perf_counter()

    def on_validation_start(self) -> None:
        self.results = {}
        self._share_buffers()

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Ranking]:
        """Rank all labels exactly, whatever the head. Callbacks turn the rankings into figures."""
        hidden = self.encoder(batch.inputs)
        excluded = None if batch.split.excluded is None else batch.split.excluded.take(batch.rows)
        spare = 0 if excluded is None else int(excluded.lengths.max())
        scores, ids = self.head.topk(self.for_head(hidden, batch), min(self.depth + spare, self.head.num_labels))
        if self.ranks.max((~scores.isfinite()).sum()):
            raise self.diverged("scores are", self.step)
        best = self.own_part(scores, batch).cpu().numpy(), self.own_part(ids, batch).cpu().numpy()
        if excluded is not None:
            best = best_without(*best, excluded.take(np.arange(len(batch.rows))[batch.own]), self.depth)
        return {"ranking": Ranking(batch.rows[batch.own], hidden, *best)}

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit":
            self.record(self.results)

    on_test_start = on_validation_start
    test_step = validation_step

    @property
    def seconds(self) -> float:
        """The wall time of training, with validation and checkpoints, over all restarts."""
        return self.seconds_before + time.perf_counter() - self._started

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Count the block's time in `step_seconds`, which leaves out validation and checkpoints."""
        start = time.perf_counter()
        yield
        self.step_seconds += time.perf_counter() - start

    def record(self, figures: dict[str, float]) -> None:
        """Add this step's `figures` to the history, and send them to the loggers."""
        times = {"train/seconds": self.seconds, "train/step_seconds": self.step_seconds}
        entry = {"epoch": self.step / self.schedule.steps_per_epoch, **figures, **times}
        self.history.append({"step": self.step, **entry})
        for logger in self.loggers:
            logger.log_metrics(dict(entry), self.step)
