"""Answers concurrent requests together, on one worker thread."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from topk_train.data.memory_inputs import model_inputs
from topk_train.inference.predictor import Prediction, Predictor


@dataclass(frozen=True, eq=False)
class Job:
    """A waiting request: its rows, its options for `Predictor.query`, and the future that gets its answer."""

    inputs: list[Any]
    options: dict[str, Any]
    result: "asyncio.Future[list[Prediction]]"


class Batcher:
    """Encodes the rows of concurrent requests together.

    A batch is whatever arrived while the one before was running, so a lone request never waits for others.

    Args:
        predictor: The model.
        max_rows: The most rows in one batch.
        on_batch: Called with each batch's number of rows.
    """

    def __init__(self, predictor: Predictor, max_rows: int, on_batch: Callable[[int], None]) -> None:
        self._predictor, self._max_rows, self._on_batch = predictor, max_rows, on_batch
        self._waiting: deque[Job] = deque()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="predictor")
        self._draining: asyncio.Task[None] | None = None

    async def predict(self, inputs: list[Any], options: dict[str, Any]) -> list[Prediction]:
        """As `Predictor.predict`. What it raises for one request is raised for that request alone.

        Cancelling the call drops its work, unless that has begun.
        """
        job = Job(inputs, options, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            return await job.result
        except asyncio.CancelledError:
            with suppress(ValueError):  # It is in the running batch.
                self._waiting.remove(job)
            raise

    def close(self) -> None:
        """Wait for the running batch, and end the worker thread."""
        self._worker.shutdown()

    async def _drain(self) -> None:
        """Run batches until no request waits."""
        while self._waiting:
            jobs = [self._waiting.popleft()]
            rows = len(jobs[0].inputs)
            while self._waiting and rows + len(self._waiting[0].inputs) <= self._max_rows:
                jobs.append(self._waiting.popleft())
                rows += len(jobs[-1].inputs)
            self._on_batch(rows)
            outcomes = await asyncio.get_running_loop().run_in_executor(self._worker, self._run, jobs)
            for job, outcome in zip(jobs, outcomes, strict=True):
                if job.result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    job.result.set_exception(outcome)
                else:
                    job.result.set_result(outcome)

    def _run(self, jobs: list[Job]) -> list[list[Prediction] | Exception]:
        """Each job's predictions, or the error that it alone caused."""
        try:
            hidden = self._encode(jobs)
        except Exception as error:
            # Halve the batch until the bad request stands alone; its message then counts its own rows.
            half = len(jobs) // 2
            return [*self._run(jobs[:half]), *self._run(jobs[half:])] if half else [error]
        parts = np.split(hidden, np.cumsum([len(job.inputs) for job in jobs[:-1]], dtype=np.int64))
        return [self._answer(job, part) for job, part in zip(jobs, parts, strict=True)]

    def _encode(self, jobs: list[Job]) -> np.ndarray:
        # Each request is read alone, so that another's records cannot hide a column that it lacks.
        parts = [model_inputs(self._predictor.model.featurizer, job.inputs) for job in jobs]
        if all(isinstance(part, list) for part in parts):
            return self._predictor.encode([row for part in parts for row in part])
        return np.concatenate([self._predictor.encode(part) for part in parts])

    def _answer(self, job: Job, hidden: np.ndarray) -> list[Prediction] | Exception:
        if job.result.cancelled():
            return []
        try:
            return self._predictor.answer(hidden, self._predictor.query(**job.options))
        except Exception as error:
            return error
