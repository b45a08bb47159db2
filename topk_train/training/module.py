"""The one LightningModule: an encoder, a head, and any surrogate loss. `training_step` is a whole step, in order."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from topk_train.errors import DivergenceError
from topk_train.losses.engine import Outcome
from topk_train.losses.surrogate import Surrogate, Targets
from topk_train.losses.targets import averaged
from topk_train.models.encoder import Encoder
from topk_train.models.heads.exact import Head
from topk_train.parallel.exchange import gather_rows
from topk_train.parallel.ranks import Ranks
from topk_train.training.datamodule import Batch, truth_tensors
from topk_train.training.optimizer import CompositeOptimizer
from topk_train.training.schedule import Schedule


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
        self.results: dict[str, float] = {}  # Callbacks put the figures of an evaluation here.
        self.history: list[dict[str, float]] = []
        self.seconds_before, self.step_seconds = 0.0, 0.0
        self._started = self._step_started = time.perf_counter()

    def training_step(self, batches: list[Batch], batch_idx: int) -> None:
        """Update the weights once, from one batch or from several whose gradients are accumulated."""
        # Dropout depends on the seed and the step alone, so a resumed run repeats an unbroken one.
        self._seed_step()
        # A shortlist head regroups its labels now and then, as their vectors move.
        self.head.prepare(self.step)

        # Every rank divides by the labelled rows of the whole step, so that gradients are summed and never averaged.
        labelled_rows = max(1, sum(batch.labelled_rows for batch in batches))
        step_loss = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in batches:
            if len(batch.rows) < 2 * self.ranks.size:  # Batch norm uses its running statistics for a lone row.
                self._share_buffers()
            # Each rank encodes its own rows. A sharded head scores every rank's rows against its share of the labels.
            hidden = self.for_head(self.encoder(batch.inputs), batch)
            # The head finds each row's candidates, and the surrogate gives the loss and its gradient on those alone.
            row_losses, self.outcome = self.head(self.surrogate, hidden, self._targets(batch))
            loss = row_losses.sum() / labelled_rows
            # Dense parameters get a `.grad`. Label vectors and embeddings get a `RowGradient` for the touched rows.
            self.manual_backward(loss)
            step_loss += loss.detach()
        self.loss = float(step_loss if self.is_sharded else self.ranks.sum(step_loss))
        if not math.isfinite(self.loss):
            raise self.diverged("the loss is", self.step + 1)

        # Both kinds of gradient are summed over the ranks, and freed of the scale that float16 training applies.
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.optimizer.exchange(loss_scale=None if scaler is None else scaler.get_scale())
        # They are then clipped, and applied at this step's rate. Lightning's wrapper skips a step that overflowed.
        self.optimizer.rate_factor, self.optimizer.steps_done = self.schedule.rate_factor(self.step), self.step
        wrapped_optimizer: Any = self.optimizers()
        wrapped_optimizer.step()
        self.optimizer.zero_grad()

        self.step += 1
        now = time.perf_counter()
        self.step_seconds += now - self._step_started
        self._step_started = now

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
        return gather_rows(hidden.to(self.head.table.weight.dtype), self.head.shards, len(batch.rows))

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
        scores, ids = self.head.topk(self.for_head(hidden, batch), self.depth)
        if self.ranks.max((~scores.isfinite()).sum()):
            raise self.diverged("scores are", self.step)
        scores, ids = self.own_part(scores, batch), self.own_part(ids, batch)
        return {"ranking": Ranking(batch.rows[batch.own], hidden, scores.cpu().numpy(), ids.cpu().numpy())}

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
