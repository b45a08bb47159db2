"""Decides what to run: the trials of each loss, and then the seeds of its best one."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from topk_train.errors import UserError
from topk_train.reports.comparison.ledger import Ledger, Record
from topk_train.reports.comparison.search import Point, best_point, open_axes, search
from topk_train.reports.comparison.space import Axis, settings_at, usable_axes
from topk_train.training.checkpoint import remove_checkpoints

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """One run to make. It resumes in `folder`. With `finished_in`, it only evaluates the run in that folder."""

    loss: str
    folder: Path
    settings: dict[str, float] = field(default_factory=dict)
    seed_offset: int = 0
    sees_test: bool = False
    finished_in: Path | None = None


@dataclass(frozen=True)
class LossResult:
    """`seeds` is empty if every trial diverged. `open_axes` names the axes on which the best trial is at an edge."""

    loss: str
    trials: list[Record]
    seeds: list[Record]
    settings: dict[str, float]
    open_axes: list[str]


def _drop_checkpoints(folders: Iterable[Path]) -> None:
    for folder in folders:
        remove_checkpoints(folder / "checkpoints")


@dataclass(frozen=True)
class Study:
    """Gives every loss the same number of tuning trials, and repeats its best trial with several seeds.

    Attributes:
        ledger: The finished runs, which are not made again.
        train: Makes one run.
        is_lower_better: Tells a metric's direction from its name.
        axes: The settings to search.
        held: The config keys that the search must not change.
    """

    ledger: Ledger
    train: Callable[[Job], Record]
    is_lower_better: Callable[[str], bool]
    axes: Sequence[Axis]
    held: Collection[str] = ()

    def run(self, losses: Sequence[str], trials: int, seeds: int) -> list[LossResult]:
        """Tune and repeat each of `losses`, and return their results in that order."""
        self.ledger.save()
        # Every loss runs once before any is tuned, so that one which cannot run at all is found early.
        starts = {loss: self._record(Job(loss, self._folder(loss, 0)), f"trial 1 of {trials}") for loss in losses}
        if len(monitors := {record.monitor for record in starts.values()}) > 1:
            raise UserError(
                f"the losses are judged differently ({', '.join(sorted(monitors))}); set checkpoint.monitor"
            )
        return [self._tune_and_repeat(loss, start, trials, seeds) for loss, start in starts.items()]

    def _folder(self, loss: str, trial: int, seed_offset: int | None = None) -> Path:
        repeat = "" if seed_offset is None else f"-repeat-{seed_offset + 1}"
        return self.ledger.path.parent / loss / f"trial-{trial + 1}{repeat}"

    def _record(self, job: Job, title: str) -> Record:
        """Return a job's result from the ledger, after running it if it is not there yet."""
        name = f"{job.loss}/{job.folder.name}"
        if name not in self.ledger.records:
            record = self.ledger.records[name] = self.train(job)
            self.ledger.save()
            outcome = f"{record.monitor} {record.metrics[record.monitor]:.4g}" if record.metrics else "diverged"
            values = " ".join(f"{key}={value}" for key, value in record.values.items())
            log.info("%s, %s: %s  %s", job.loss, title, outcome, values)
        return self.ledger.records[name]

    def _tune_and_repeat(self, loss: str, start: Record, trials: int, seeds: int) -> LossResult:
        axes = usable_axes(self.axes, start.values, self.held)
        sign = -1 if self.is_lower_better(start.monitor) else 1
        records: list[Record] = []
        gains: list[float] = []

        def score(trial: int, point: Point) -> float:
            job = Job(loss, self._folder(loss, trial), settings_at(point, axes, start.values))
            records.append(record := self._record(job, f"trial {trial + 1} of {trials}"))
            gains.append(sign * record.metrics[start.monitor] if record.metrics else -math.inf)
            leader = gains.index(max(gains))
            _drop_checkpoints(self._folder(loss, other) for other in range(trial + 1) if other != leader)
            return gains[-1]

        scores = search(score, len(axes), trials)
        best, settings = gains.index(max(gains)), settings_at(best_point(scores), axes, start.values)
        winner, repeats = self._folder(loss, best), []
        for offset in range(seeds if records[best].metrics else 0):
            # The winning trial is the first seed's run, short of its test.
            reused = winner if offset == 0 and any(winner.glob("checkpoints/step-*")) else None
            job = Job(loss, self._folder(loss, best, offset), settings, offset, sees_test=True, finished_in=reused)
            repeats.append(self._record(job, f"seed {offset + 1} of {seeds}"))
            _drop_checkpoints([job.folder, winner])
        _drop_checkpoints([winner])
        return LossResult(loss, records, repeats, settings, [axes[axis].name for axis in open_axes(scores)])
