"""Loads a server of its own, on loopback, with requests of which one in ten is malformed.

    python scripts/bench_serve.py RUN/model QUERIES [--requests 20000] [--clients 32]

Each client sends its next request when the last is answered. Every answer is compared with the library's, and every
malformed request must get a 4xx. The exit code is 1 if any did not, or if the server's memory grew after the first
fifth of the run. The clients share the machine with the server. Linux only: memory is read from /proc.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from topk_train import Predictor
from topk_train.data.reading.streams import ReadOptions, read_chunks

DISTINCT_QUERIES = 2000
MEMORY_SAMPLES = 5
ALLOWED_GROWTH_MB = 10
MALFORMED = [
    b'{"inputs": ["cut off',
    b"\xff\xfe\x00",
    b'{"k": 5}',
    b'{"inputs": [null]}',  # This and the next get as far as a shared batch.
    b'{"inputs": [[["nested"]]]}',
    b'{"inputs": [], "only": ["no such label, surely"]}',
    b'{"inputs": [], "k": 1000000000}',
]


def private_megabytes(pid: int) -> float:
    """Memory that is the process's own, and not the page cache of the mapped model."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def is_right(body: bytes, expected: dict[str, Any]) -> bool:
    """A dense encoder's last bits depend on the batch, so scores get a tolerance."""
    (found,) = orjson.loads(body)["predictions"]
    return found["labels"] == expected["labels"] and np.allclose(found["scores"], expected["scores"], 1e-4, 1e-5)


@dataclass
class Load:
    port: int
    pid: int
    requests: list[tuple[bytes, dict[str, Any] | None]]  # A body, with its answer, or None if it is malformed.
    responses: dict[int, tuple[int, bytes, float]] = field(default_factory=dict)
    megabytes: list[float] = field(default_factory=list)

    async def client(self, numbers: range) -> None:
        # Plain streams: an HTTP library would use more of the shared cores than the server does.
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        for number in numbers:
            body, start = self.requests[number][0], time.perf_counter()
            writer.write(
                b"POST /v1/predict HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            self.responses[number] = int(head.split()[1]), answer, time.perf_counter() - start
            if len(self.responses) % (len(self.requests) // MEMORY_SAMPLES) == 0:
                self.megabytes.append(private_megabytes(self.pid))
        writer.close()

    async def run(self, clients: int) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(self.client(range(first, len(self.requests), clients)) for first in range(clients)))
        return time.perf_counter() - start

    def wrong_answers(self) -> int:
        wrong = 0
        for number, (status, body, _) in self.responses.items():
            expected = self.requests[number][1]
            wrong += not (400 <= status < 500 if expected is None else status == 200 and is_right(body, expected))
        return wrong


def plan_requests(model_dir: str, path: str, count: int) -> list[tuple[bytes, dict[str, Any] | None]]:
    predictor = Predictor.load(model_dir)
    options = ReadOptions().for_model(predictor.model.featurizer)
    chunks = read_chunks(path, options, need_labels=False)
    inputs = list(islice((raw for chunk in chunks for raw in chunk.inputs), DISTINCT_QUERIES))
    flags = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    good = [
        (orjson.dumps({"inputs": [raw], "k": 5}, option=flags), prediction.to_json())
        for raw, prediction in zip(inputs, predictor.predict(inputs, k=5), strict=True)
    ]
    bad = [(body, None) for body in MALFORMED]
    return [
        bad[number // 10 % len(bad)] if number % 10 == 0 else good[number % len(good)]
        for number in np.random.default_rng(0).permutation(count).tolist()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir")
    parser.add_argument("queries", help="a file in any format that `predict` reads")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    if arguments.requests < MEMORY_SAMPLES or arguments.clients < 1:
        parser.error(f"give at least {MEMORY_SAMPLES} requests and one client")
    requests = plan_requests(arguments.model_dir, arguments.queries, arguments.requests)

    command = [sys.executable, "-m", "topk_train", "serve", f"model_dir={arguments.model_dir}", "port=0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOPK_TRAIN_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        assert server.stderr
        try:
            while not (line := server.stderr.readline()).startswith("Serving on"):
                print(line or sys.exit("the server did not start"), end="")
            load = Load(int(line.rpartition(":")[2]), server.pid, requests)
            seconds = asyncio.run(load.run(arguments.clients))
        finally:
            server.terminate()
            print(server.communicate()[1], end="", file=sys.stderr)

    statuses = Counter(status for status, _, _ in load.responses.values())
    median, p99 = 1000 * np.percentile([took for status, _, took in load.responses.values() if status == 200], [50, 99])
    wrong = load.wrong_answers()
    print(f"{len(requests):,} requests from {arguments.clients} clients: {len(requests) / seconds:,.0f} a second")
    print(f"latency of answers: median {median:.1f} ms, p99 {p99:.1f} ms")
    print(f"statuses: {dict(sorted(statuses.items()))}; wrong: {wrong}; the server's exit code: {server.returncode}")
    print("the server's own memory after each fifth, MB:", ", ".join(f"{size:.1f}" for size in load.megabytes))
    sys.exit(int(wrong > 0 or server.returncode != 0 or load.megabytes[-1] > load.megabytes[0] + ALLOWED_GROWTH_MB))


if __name__ == "__main__":
    main()
