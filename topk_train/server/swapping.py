"""Replaces the served model in two moves: every process loads the new one beside the old, and then all switch."""

import logging
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol, Self

from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.server.app import Service
from topk_train.server.memory import release_when_unused
from topk_train.server.model_source import ModelSource
from topk_train.server.schema import Swap

log = logging.getLogger(__name__)


def cause_of(error: Exception) -> str:
    """Why a model did not load, in one line."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {' '.join(str(error).split())}"


class Holder(Protocol):
    """What holds the served model: one process, or all workers."""

    identity: str

    def stage(self, snapshot: Path) -> str:
        """Load the model in `snapshot` beside the old one, and return its identity. Raise if it cannot be served."""

    def commit(self) -> None:
        """Answer new requests with the staged model."""


class LocalHolder:
    """Holds the model of this process's `service`."""

    def __init__(self, service: Service, source: ModelSource) -> None:
        self.service, self.source, self.identity = service, source, service.served.identity
        self._staged: Predictor | None = None

    def stage(self, snapshot: Path) -> str:
        predictor, served_kind = self.source.open(snapshot, verify=True), self.service.predictor.input_kind
        if predictor.input_kind != served_kind:
            raise UserError(
                f"the model in {self.source.folder} takes {predictor.input_kind} inputs, and clients send "
                f"{served_kind} inputs. Restart the server to serve it"
            )
        self._staged = predictor
        return predictor.model.identity

    def commit(self) -> None:
        assert self._staged is not None
        old = self.service.predictor
        self.service.use(self._staged)
        self.identity, self._staged = self.service.served.identity, old
        self.discard()

    def discard(self) -> None:
        """Free the model that is not being served, if there is one."""
        if self._staged is not None:
            threading.Thread(target=release_when_unused, args=(weakref.ref(self._staged),), daemon=True).start()
        self._staged = None


class Swapper:
    """Keeps the served model's `snapshot`, and makes the swaps one after another, in the thread that calls `run`."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._tasks: SimpleQueue[Callable[[Holder], None] | None] = SimpleQueue()  # Safe in a signal handler.
        self._snapshots = ExitStack()

    def __enter__(self) -> Self:
        self.snapshot = self._snapshots.enter_context(self.source.snapshot())
        return self

    def __exit__(self, *_: object) -> None:
        self._tasks.put(None)
        self._snapshots.close()

    def run(self, holder: Holder) -> None:
        """Do what is asked for, until the server stops."""
        for task in iter(self._tasks.get, None):
            task(holder)

    def between_swaps(self, task: Callable[[], None]) -> None:
        """Have `run` call `task`."""
        self._tasks.put(lambda _: task())

    def request(self) -> "Future[Swap]":
        """Ask for a swap. The future raises `UserError` if the old model stays."""
        outcome: Future[Swap] = Future()
        self._tasks.put(lambda holder: self._swap(holder, outcome))
        return outcome

    def _swap(self, holder: Holder, outcome: "Future[Swap]") -> None:
        previous = holder.identity
        with ExitStack() as unused:
            try:
                snapshot = unused.enter_context(self.source.snapshot())
                holder.stage(snapshot)
            except Exception as error:  # Whatever is wrong with the new model, the old one must go on.
                message = f"still serving model {previous}, because {cause_of(error)}"
                log.error("No swap: %s.", message)
                outcome.set_exception(UserError(message))
                return
            holder.commit()
            self._snapshots.close()
            self.snapshot, self._snapshots = snapshot, unused.pop_all()
        log.info("Swapped: serving model %s in place of %s.", holder.identity, previous)
        outcome.set_result(Swap(model=holder.identity, previous=previous))
