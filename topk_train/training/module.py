"""The one LightningModule: an encoder, a head, and any surrogate."""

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
from topk_train.ragged import Ragged
from topk_train.training.datamodule import Batch, truth_tensors
from topk_train.training.optimizer import CompositeOptimizer
from topk_train.training.schedule import Schedule


@dataclass(frozen=True)
class Ranking:
    """What evaluation hands to callbacks: this rank's rows, with their exact best labels in order."""

    rows: np.ndarray
    hidden: Tensor
    scores: np.ndarray
    ids: np.ndarray


class TopKModule(pl.LightningModule):
    """Set `optimizer` before fitting. Callbacks put an evaluation's figures into `results`, which is then logged.

    Every rank scales its loss by the rows of the whole step, so gradients are summed over ranks and never averaged.
    """

    optimizer: CompositeOptimizer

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
        self.label_weights: Tensor | None
        self.register_buffer("label_weights", label_weights, persistent=False)
        self.step = 0
        self.loss = math.nan
        self.outcome: Outcome | None = None
        self.results: dict[str, float] = {}
        self.history: list[dict[str, float]] = []
        self.seconds_before, self.step_seconds = 0.0, 0.0
        self._started = time.perf_counter()

    @property
    def is_sharded(self) -> bool:
        return self.head.shards.size > 1

    @property
    def seconds(self) -> float:
        """Wall time of training, with validation and checkpoints, over all restarts."""
        return self.seconds_before + time.perf_counter() - self._started

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Count the time as spent on the weights, unlike that of validation and checkpoints."""
        start = time.perf_counter()
        yield
        self.step_seconds += time.perf_counter() - start

    def record(self, figures: dict[str, float]) -> None:
        entry = {"step": self.step, "epoch": self.step / self.schedule.steps_per_epoch, **figures}
        self.history.append(entry | {"train/seconds": self.seconds, "train/step_seconds": self.step_seconds})
        for logger in self.loggers:
            logger.log_metrics({key: value for key, value in self.history[-1].items() if key != "step"}, self.step)

    def configure_optimizers(self) -> CompositeOptimizer:
        return self.optimizer

    def head_rows(self, batch: Batch) -> np.ndarray:
        """The rows that this rank's head scores: all of them if it holds a shard."""
        return batch.rows if self.is_sharded else batch.rows[batch.own]

    def for_head(self, hidden: Tensor, batch: Batch) -> Tensor:
        return gather_rows(hidden.to(self.head.table.weight.dtype), self.head.shards, len(batch.rows))

    def own_part(self, per_head_row: Tensor, batch: Batch) -> Tensor:
        return per_head_row[batch.own] if self.is_sharded else per_head_row

    def _truth(self, labels: Ragged) -> Targets:
        truth = truth_tensors(labels, self.device)
        if self.label_weights is not None:
            truth = Targets(truth.ids, truth.weights * self.label_weights[truth.ids])
        return averaged(truth) if self.averages_labels else truth

    def _seed_step(self) -> None:
        seed = int(np.random.SeedSequence([self.schedule.seed, self.step, self.ranks.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def diverged(self, what: str, step: int) -> DivergenceError:
        return DivergenceError(
            f"{what} not finite at step {step}. Lower optim.tables.lr and optim.dense.lr, set "
            "trainer.gradient_clip_val, or look for huge feature values. Earlier checkpoints are kept"
        )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._last_tick = time.perf_counter()

    def training_step(self, batches: list[Batch], batch_idx: int) -> None:
        self._seed_step()
        self.head.prepare(self.step)
        labels = batches[0].split.labels
        labelled = sum(
            np.count_nonzero(labels.offsets[batch.rows + 1] > labels.offsets[batch.rows]) for batch in batches
        )
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in batches:
            if len(batch.rows) < 2 * self.ranks.size:  # Batch norm uses its running statistics for a lone row.
                self._share_buffers()
            hidden = self.for_head(self.encoder(batch.inputs), batch)
            losses, self.outcome = self.head(self.surrogate, hidden, self._truth(labels.take(self.head_rows(batch))))
            loss = losses.sum() / max(1, int(labelled))
            self.manual_backward(loss)
            total += loss.detach()
        self.loss = float(total if self.is_sharded else self.ranks.sum(total))
        if not math.isfinite(self.loss):
            raise self.diverged("the loss is", self.step + 1)

        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.optimizer.exchange(None if scaler is None else scaler.get_scale())
        self.optimizer.rate_factor, self.optimizer.steps_done = self.schedule.rate_factor(self.step), self.step
        stepper: Any = self.optimizers()
        stepper.step()
        self.optimizer.zero_grad()
        self.step += 1
        self.step_seconds += (now := time.perf_counter()) - self._last_tick
        self._last_tick = now

    def _share_buffers(self) -> None:
        """Batch statistics differ between ranks; checkpoints hold rank 0's, so only those may affect a result."""
        for buffer in self.encoder.buffers():
            buffer.copy_(self.ranks.from_first(buffer))

    def on_validation_start(self) -> None:
        self.results = {}
        self._share_buffers()

    def on_test_start(self) -> None:
        self.on_validation_start()

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Ranking]:
        hidden = self.encoder(batch.inputs)
        scores, ids = self.head.topk(self.for_head(hidden, batch), self.depth)
        if self.ranks.max((~scores.isfinite()).sum()):
            raise self.diverged("scores are", self.step)
        scores, ids = self.own_part(scores, batch), self.own_part(ids, batch)
        return {"ranking": Ranking(batch.rows[batch.own], hidden, scores.cpu().numpy(), ids.cpu().numpy())}

    def test_step(self, batch: Batch, batch_idx: int) -> dict[str, Ranking]:
        return self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit":
            self.record(self.results)
