"""Several processes that answer on one socket, and the supervisor that starts them and swaps their model.

uvicorn's own supervisor restarts its workers on SIGHUP, which ends their connections and cannot keep an old model.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from prometheus_client.multiprocess import mark_process_dead

from topk_train.errors import UserError
from topk_train.server.gauges import SHARED_FOLDER_VARIABLE
from topk_train.server.http_server import HttpServer, Settings
from topk_train.server.memory import use_one_heap
from topk_train.server.model_source import ModelSource, private_folder
from topk_train.server.schema import Swap
from topk_train.server.swapping import LocalHolder, Swapper, cause_of

log = logging.getLogger(__name__)

EXIT_SECONDS = 5  # What a worker gets to exit, beyond the time for its running requests.


def _raise_if_error(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _obey(orders: Connection, holder: LocalHolder, server: HttpServer) -> None:
    """Call the methods of `holder` that the supervisor names. Stop the server when the supervisor has gone."""
    with suppress(EOFError, OSError):
        while True:
            method, *arguments = orders.recv()
            try:
                reply = getattr(holder, method)(*arguments)
            except Exception as error:
                reply = UserError(cause_of(error))
            orders.send(reply)
    server.should_exit = True


def _work(
    source: ModelSource,
    snapshot: Path,
    listener: socket.socket,
    settings: Settings,
    orders: Connection,
    asks: Connection,
) -> None:
    """A worker's life. It reports its model's identity, and answers once the supervisor agrees."""
    for number in (signal.SIGINT, getattr(signal, "SIGHUP", signal.SIGINT)):
        signal.signal(number, signal.SIG_IGN)  # A terminal sends them to every process; they are for the supervisor.
    use_one_heap()
    logging.basicConfig(format="%(message)s")
    one_at_a_time = threading.Lock()

    def swap() -> Swap:
        with one_at_a_time:
            asks.send(None)
            return _raise_if_error(asks.recv())

    with suppress(EOFError, BrokenPipeError):
        try:
            server = HttpServer(source.open(snapshot, verify=False), settings, swap)
        except Exception as error:
            orders.send(UserError(cause_of(error)))
            return
        holder = LocalHolder(server.service, source)
        orders.send(holder.identity)
        orders.recv()
        threading.Thread(target=_obey, args=(orders, holder, server), daemon=True).start()
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run([listener])


class Worker:
    """The supervisor's end of one worker: its process, a pipe for orders, and one on which it asks for swaps."""

    def __init__(self, *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")  # A fork would inherit the locks of the supervisor's threads.
        (self.orders, own_orders), (self.asks, own_asks) = context.Pipe(), context.Pipe()
        self.process = context.Process(target=_work, args=(*arguments, own_orders, own_asks))
        self.process.start()
        own_orders.close()
        own_asks.close()

    def order(self, *message: Any) -> None:
        with suppress(OSError):  # It has died, as `reply` will say.
            self.orders.send(message)

    def reply(self) -> Any:
        """What the worker answers, which may be an exception."""
        try:
            return self.orders.recv()
        except (EOFError, OSError):
            return UserError("a worker died while it loaded the model, perhaps for lack of memory")


class Workers:
    """Holds the model in `count` processes, and replaces those that die. Only the swapper's thread may use it."""

    def __init__(self, count: int, swapper: Swapper, listener: socket.socket, settings: Settings) -> None:
        self.count, self.swapper, self.listener, self.settings = count, swapper, listener, settings
        self.identity = self._staged = ""
        self.workers: list[Worker] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start all workers, and after the block let them finish their requests."""
        with private_folder("metrics") as folder:
            os.environ[SHARED_FOLDER_VARIABLE] = str(folder)
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers are what uses several cores.
            try:
                _raise_if_error(self._start_missing())
                yield
            finally:
                self.listener.close()
                self._stop()
                del os.environ[SHARED_FOLDER_VARIABLE]

    def stage(self, snapshot: Path) -> str:
        replies = self._ask_all("stage", snapshot)
        if len(set(replies)) > 1 or isinstance(replies[0], Exception):
            self._ask_all("discard")
            errors = (reply for reply in replies if isinstance(reply, Exception))
            raise next(errors, UserError("the folder changed while the workers read it"))
        self._staged = replies[0]
        return self._staged

    def commit(self) -> None:
        self._ask_all("commit")
        self.identity = self._staged
        self.swapper.between_swaps(self._refill)

    def _ask_all(self, *message: Any) -> list[Any]:
        for worker in self.workers:
            worker.order(*message)
        return [worker.reply() for worker in self.workers]

    def _start_missing(self) -> Exception | None:
        """Start workers until there are `count`. Returns the error of one that could not serve the others' model."""
        arguments, present = (
            (self.swapper.source, self.swapper.snapshot, self.listener, self.settings),
            len(self.workers),
        )
        self.workers += [Worker(*arguments) for _ in range(self.count - present)]
        failure = None
        for worker in self.workers[present:]:
            reply = worker.reply()
            if isinstance(reply, str) and self.identity in ("", reply):
                self.identity = reply
                worker.order()
                threading.Thread(target=self._attend, args=(worker,), daemon=True).start()
            else:
                failure = reply if isinstance(reply, Exception) else UserError("model_dir now holds another model")
                self._remove(worker)
        return failure

    def _attend(self, worker: Worker) -> None:
        """Pass on the worker's requests for a swap, until it dies."""
        with worker.asks, suppress(EOFError, OSError):
            while True:
                worker.asks.recv()
                outcome = self.swapper.request()
                worker.asks.send(outcome.exception() or outcome.result())
        self.swapper.between_swaps(lambda: self._replace(worker))

    def _replace(self, worker: Worker) -> None:
        self._remove(worker)
        log.warning("Worker %d ended with code %s; starting another.", worker.process.pid, worker.process.exitcode)
        self._refill()

    def _refill(self) -> None:
        if (failure := self._start_missing()) is not None:
            if not self.workers:
                raise UserError(f"no worker is left, because {failure}")
            log.error("Only %d worker(s) answer until the next swap, because %s.", len(self.workers), failure)

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.process.kill()
        worker.process.join()
        worker.orders.close()
        mark_process_dead(worker.process.pid)

    def _stop(self) -> None:
        deadline = time.monotonic() + self.settings.limits.timeout_seconds + EXIT_SECONDS
        for worker in self.workers:
            worker.process.terminate()
        for worker in list(self.workers):
            worker.process.join(max(0, deadline - time.monotonic()))
            self._remove(worker)
