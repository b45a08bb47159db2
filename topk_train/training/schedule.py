"""Which rows each step sees, when to validate, and the learning rate: all functions of the step alone.

Nothing here has state, so a run resumes anywhere from its step count.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from topk_train.errors import UserError
from topk_train.training.shuffle import BlockShuffle, shuffled

DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


@dataclass(frozen=True)
class Schedule:
    """The plan of a run. A step is one update of the weights.

    Attributes:
        rows: The training rows.
        batch_size: The rows of one batch, over all ranks.
        max_epochs, max_steps: The earlier of the two ends the run. Epochs may be a fraction.
        seed: Of the order of the rows, which changes with each epoch.
        accumulate: The batches of one step.
        validate_every_epochs: May be a fraction. The last step is always validated.
        decay: How the rates fall: "linear", "cosine" or "constant".
        warmup: The share of the steps over which the rates first rise.
        block_rows: Above 1, the rows are shuffled in blocks of this size; see `BlockShuffle`.

    Example:
        >>> schedule = Schedule(rows=100, batch_size=10, max_epochs=2)
        >>> schedule.total_steps, schedule.next_validation(0), schedule.rate_factor(5)
        (20, 10, 0.75)
    """

    rows: int
    batch_size: int
    max_epochs: float
    seed: int = 0
    accumulate: int = 1
    max_steps: int | None = None
    validate_every_epochs: float = 1
    decay: str = "linear"
    warmup: float = 0.0
    block_rows: int = 1

    def __post_init__(self) -> None:
        if self.decay not in DECAYS:
            raise UserError(f"optim.schedule must be one of {', '.join(DECAYS)}; got {self.decay!r}")

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / (self.batch_size * self.accumulate))

    @property
    def total_steps(self) -> int:
        steps = max(1, round(self.max_epochs * self.steps_per_epoch))
        return steps if self.max_steps is None else min(steps, self.max_steps)

    def next_validation(self, step: int) -> int:
        """The number of steps done at the first validation after `step` steps."""
        every = max(1, round(self.validate_every_epochs * self.steps_per_epoch))
        due = (step // every + 1) * every
        # A validation just before the last one would add little.
        return self.total_steps if due + every // 4 > self.total_steps else due

    def validates_after(self, steps_done: int) -> bool:
        """Whether a validation follows when so many steps are done."""
        return steps_done == self.next_validation(steps_done - 1)

    def _place_of(self, step: int) -> tuple[BlockShuffle, int]:
        """The shuffle of a step's epoch, and where the step starts in it."""
        epoch, earlier_steps = divmod(step, self.steps_per_epoch)
        shuffle = BlockShuffle(self.rows, self.block_rows, self.seed, epoch)
        return shuffle, earlier_steps * self.batch_size * self.accumulate

    def block_starts(self, step: int) -> np.ndarray:
        """The first row of each block of the window that a step starts in."""
        shuffle, start = self._place_of(step)
        return shuffle.block_starts(shuffle.window_at(start))

    def batches(self, step: int) -> list[np.ndarray]:
        """The training rows of each batch of a step, for all ranks together."""
        shuffle, start = self._place_of(step)
        stop = start + self.batch_size * self.accumulate
        if self.block_rows > 1:
            rows = shuffle.rows_between(start, stop)
        else:
            rows = shuffled(self.rows, self.seed, shuffle.epoch)[start:stop]
        return [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]

    def rate_factor(self, step: int) -> float:
        """What the learning rates are multiplied by at this step."""
        warmup_steps = int(self.warmup * self.total_steps)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        return DECAYS[self.decay]((step - warmup_steps) / (self.total_steps - warmup_steps))
