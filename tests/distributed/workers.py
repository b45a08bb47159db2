"""Real gloo processes for tests. They are forked from a server that has done the imports, and serve many jobs."""

import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch.distributed as dist

from topk_train.errors import UserError
from topk_train.parallel.job import keep_to_loopback

TIMEOUT_SECONDS = 180


def _serve(pipe):
    gc.freeze()
    # tqdm and numba make semaphores, which have names that a killed process would leak unless the method is "fork".
    multiprocessing.set_start_method("fork", force=True)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    while True:
        try:
            rank, size, store, environment, function, arguments = pipe.recv()
        except EOFError:
            return
        os.environ.update(environment)
        keep_to_loopback()
        timeout = timedelta(seconds=TIMEOUT_SECONDS)
        dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)
        try:
            result = function(*arguments)
        except UserError as error:
            result = error
        except SystemExit as error:
            result = SystemExit(error.code)
        except Exception:
            result = AssertionError(f"rank {rank}: {traceback.format_exc()}")
        dist.destroy_process_group()
        pipe.send(result)


class Workers:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["topk_train.training.fit", "torch._dynamo", "numba.cpython.mathimpl"])
        self.folder = tempfile.TemporaryDirectory()
        self.processes, self.pipes, self.size = [], [], 0

    def start(self, size, function, *arguments):
        """Call `function` on `size` ranks that have joined a process group."""
        while len(self.processes) < size:
            ours, theirs = self.context.Pipe()
            self.processes.append(self.context.Process(target=_serve, args=(theirs,), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
        self.size, store = size, os.path.join(tempfile.mkdtemp(dir=self.folder.name), "store")
        environment = {"TOPK_TRAIN_DATA": os.environ.get("TOPK_TRAIN_DATA", self.folder.name)}
        for rank in range(size):
            self.pipes[rank].send((rank, size, store, environment, function, arguments))

    def outcomes(self):
        """For each rank its result, UserError or SystemExit; None if it has died."""
        found, deadline, has_deaths = {}, time.monotonic() + TIMEOUT_SECONDS, False
        while waiting := [pipe for pipe in self.pipes[: self.size] if pipe not in found]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                self.kill()
                raise TimeoutError(f"the job hangs; the ranks that ended gave {list(found.values())}")
            for pipe in ready:
                try:
                    found[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    found[pipe], has_deaths = None, True
        outcomes = [found[pipe] for pipe in self.pipes[: self.size]]
        if has_deaths:
            self.kill()
        return outcomes

    def run(self, size, function, *arguments):
        self.start(size, function, *arguments)
        outcomes = self.outcomes()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise AssertionError("\n".join(map(repr, outcomes))) from outcome
        return outcomes

    def kill(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.processes, self.pipes = [], []
