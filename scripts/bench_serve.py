"""Loads a server of its own, on loopback, while it swaps its model. One request in ten is malformed.

    python scripts/bench_serve.py RUN/model QUERIES [--other NEXT/model] [--requests 20000] [--swaps 5] [--workers 1]

Each client sends its next request when the last is answered. The swaps go back and forth between the two models, by
SIGHUP and by the route in turn, and before each the server is offered a damaged model. Without `--other`, the second
model is the first with other label names.

Every answer is compared with the library's answer from the model that it names, and every malformed request must get a
4xx. The exit code is 1 if any did not, or if the server's memory grew by a tenth after the first swap. The clients
share the machine with the server. Linux only: memory is read from /proc.
"""

import argparse
import asyncio
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from topk_train import Predictor
from topk_train.data.reading.streams import ReadOptions, read_chunks

DISTINCT_QUERIES = 2000
MEMORY_SAMPLES = 6  # At least.
ALLOWED_GROWTH = 1.1
SWAP_SECONDS = 300
ADMIN_KEY = secrets.token_hex()
MALFORMED = [
    b'{"inputs": ["cut off',
    b"\xff\xfe\x00",
    b'{"k": 5}',
    b'{"inputs": [null]}',  # This and the next get as far as a shared batch.
    b'{"inputs": [[["nested"]]]}',
    b'{"inputs": [], "only": ["no such label, surely"]}',
    b'{"inputs": [], "k": 1000000000}',
]

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Request = tuple[bytes, dict[str, Any] | None]  # A body, with each model's answer, or None if it is malformed.


def private_megabytes(pid: int) -> float:
    """Memory that is the process's own and its workers', and not the page cache of the mapped model."""
    own = int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    return own + sum(map(private_megabytes, map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())))


def is_right(body: bytes, expected: dict[str, Any]) -> bool:
    """`expected` has each model's answer. A dense encoder's last bits depend on the batch, hence the tolerance."""
    answer = orjson.loads(body)
    (found,), wanted = answer["predictions"], expected[answer["model"]]
    return found["labels"] == wanted["labels"] and np.allclose(found["scores"], wanted["scores"], 1e-4, 1e-5)


async def exchange(connection: Connection, route: str, body: bytes = b"", key: str = "") -> tuple[int, bytes]:
    """One request, on plain streams: an HTTP library would use more of the shared cores than the server does."""
    reader, writer = connection
    head = f"{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write(head.encode() + body)
    reply = await reader.readuntil(b"\r\n\r\n")
    return int(reply.split()[1]), await reader.readexactly(int(re.findall(rb"content-length: (\d+)", reply)[0]))


@dataclass
class Load:
    port: int
    pid: int
    link: Path  # The server's model_dir.
    requests: list[Request]
    responses: list[tuple[Request, int, bytes, float]] = field(default_factory=list)
    megabytes: list[tuple[str, float]] = field(default_factory=list)
    is_over: bool = False

    async def client(self, requests: list[Request]) -> None:
        connection = await asyncio.open_connection("127.0.0.1", self.port)
        for request in cycle(requests):
            if self.is_over:
                break
            start = time.perf_counter()
            status, body = await exchange(connection, "POST /v1/predict", request[0])
            self.responses.append((request, status, body, time.perf_counter() - start))
        connection[1].close()

    async def ask(self, route: str) -> tuple[int, Any]:
        connection = await asyncio.open_connection("127.0.0.1", self.port)
        status, body = await exchange(connection, route, key=ADMIN_KEY)
        connection[1].close()
        return status, orjson.loads(body)

    async def swap(self, folder: Path, identity: str, *, by_signal: bool) -> None:
        point(self.link, self.link.with_name("damaged"))
        if (status := (await self.ask("POST /v1/reload"))[0]) != 409:
            raise SystemExit(f"FAILED: a damaged model got status {status}")
        point(self.link, folder)
        if by_signal:
            os.kill(self.pid, signal.SIGHUP)
        elif (outcome := await self.ask("POST /v1/reload"))[0] != 200:
            raise SystemExit(f"FAILED: {outcome}")
        async with asyncio.timeout(SWAP_SECONDS):
            while (await self.ask("GET /v1/model"))[1]["model"] != identity:
                await asyncio.sleep(0.05)

    async def operate(self, models: dict[str, Path], swaps: int) -> None:
        """Let each model answer its share of the requests, note the memory, and swap."""
        parts, turns = max(swaps + 1, MEMORY_SAMPLES), cycle(models)
        share, identity = -(-len(self.requests) // parts), next(turns)
        for number in range(parts):
            goal = len(self.responses) + share
            while len(self.responses) < goal:
                await asyncio.sleep(0.02)
            self.megabytes.append((identity, private_megabytes(self.pid)))
            if number < swaps:
                identity = next(turns)
                await self.swap(models[identity], identity, by_signal=number % 2 == 0)
        self.is_over = True

    async def run(self, clients: int, models: dict[str, Path], swaps: int) -> float:
        start = time.perf_counter()
        askers = (self.client(self.requests[first::clients]) for first in range(clients))
        await asyncio.gather(self.operate(models, swaps), *askers)
        return time.perf_counter() - start

    def wrong_answers(self) -> int:
        return sum(
            not (400 <= status < 500 if expected is None else status == 200 and is_right(body, expected))
            for (_, expected), status, body, _ in self.responses
        )


def point(link: Path, folder: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(folder.resolve())


def make_models(first: Path, other: Path | None, scratch: Path) -> dict[str, Path]:
    """The two models' folders by their identities. A third, `scratch`/damaged, has one bit flipped."""
    if other is None:
        model, other = Predictor.load(first).model, scratch / "other"
        model.changed(label_names=[f"other {label}" for label in range(len(model.label_counts))]).save(other)
    largest = max(shutil.copytree(other, scratch / "damaged").iterdir(), key=lambda path: path.stat().st_size)
    np.memmap(largest, np.uint8)[-1] ^= 1
    return {Predictor.load(folder).model.identity: folder for folder in (first, other)}


def plan_requests(models: dict[str, Path], path: str, count: int) -> list[Request]:
    predictors = {identity: Predictor.load(folder) for identity, folder in models.items()}
    options = ReadOptions().for_model(next(iter(predictors.values())).model.featurizer)
    chunks = read_chunks(path, options, need_labels=False)
    inputs = list(islice((raw for chunk in chunks for raw in chunk.inputs), DISTINCT_QUERIES))
    answers = {identity: predictor.predict(inputs, k=5) for identity, predictor in predictors.items()}
    flags = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    good: list[Request] = [
        (
            orjson.dumps({"inputs": [raw], "k": 5}, option=flags),
            {identity: predictions[row].to_json() for identity, predictions in answers.items()},
        )
        for row, raw in enumerate(inputs)
    ]
    bad: list[Request] = [(body, None) for body in MALFORMED]
    return [
        bad[number // 10 % len(bad)] if number % 10 == 0 else good[number % len(good)]
        for number in np.random.default_rng(0).permutation(count).tolist()
    ]


def measure(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Print the figures, and return whether all was well."""
    models = make_models(arguments.model_dir, arguments.other, scratch)
    requests = plan_requests(models, arguments.queries, arguments.requests)
    point(link := scratch / "current", arguments.model_dir)

    options = [f"model_dir={link}", "port=0", f"workers={arguments.workers}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOPK_TRAIN_API_KEY": "", "TOPK_TRAIN_ADMIN_KEY": ADMIN_KEY}
    command = [sys.executable, "-m", "topk_train", "serve", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        assert server.stderr
        try:
            while not (line := server.stderr.readline()).startswith("Serving on"):
                print(line or sys.exit("the server did not start"), end="")
            load = Load(int(line.rpartition(":")[2]), server.pid, link, requests)
            seconds = asyncio.run(load.run(arguments.clients, models, arguments.swaps))
        finally:
            server.terminate()
            print(server.communicate()[1], end="", file=sys.stderr)

    count, wrong, sizes = len(load.responses), load.wrong_answers(), load.megabytes
    statuses = Counter(status for _, status, _, _ in load.responses)
    answers = [(orjson.loads(body)["model"], took) for _, status, body, took in load.responses if status == 200]
    median, p99, worst = 1000 * np.percentile([took for _, took in answers], [50, 99, 100])
    print(
        f"{count:,} requests from {arguments.clients} clients, {arguments.swaps} swaps: {count / seconds:,.0f} a second"
    )
    print(f"latency of answers: median {median:.1f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms")
    print(f"answers by model: {dict(Counter(identity for identity, _ in answers))}")
    print(f"statuses: {dict(sorted(statuses.items()))}; wrong: {wrong}; the server's exit code: {server.returncode}")
    print("the server's own memory after each share of requests, MB:", ", ".join(f"{size:.1f}" for _, size in sizes))
    # The two models may differ in size, so each is compared with itself.
    uses = [[size for served, size in sizes[1:] if served == identity] for identity in models]
    is_flat = all(of_model[-1] <= ALLOWED_GROWTH * of_model[0] for of_model in uses if of_model)
    return wrong == 0 and server.returncode == 0 and is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", type=Path)
    parser.add_argument("queries", help="a file in any format that `predict` reads")
    parser.add_argument("--other", type=Path, help="a second model for the same inputs")
    parser.add_argument("--requests", type=int, default=20_000, help="beside those that are sent during the swaps")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--swaps", type=int, default=5)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    if not 1 <= arguments.clients <= arguments.requests or arguments.swaps < 0:
        parser.error("give at least one client, a request for each, and 0 swaps or more")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if measure(arguments, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
