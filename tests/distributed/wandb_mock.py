"""Stands in for the wandb service on loopback, and reads the files of offline runs."""

import gzip
import json
import re
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb.proto.wandb_internal_pb2 import Record

KEY = "0" * 40
BLOCK_BYTES, HEADER = 32768, struct.Struct("<IHB")


def private_variables(folder, url):
    """No login, settings or cache of the user's are read or written, and only `url` is ever contacted."""
    folders = {f"WANDB_{name}_DIR": str(folder / f"wandb-{name.lower()}") for name in ("CONFIG", "CACHE", "DATA")}
    return folders | {"WANDB_BASE_URL": url, "NETRC": str(folder / "netrc"), "WANDB_ERROR_REPORTING": "false"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = {}
        if self.path == "/graphql":
            request = json.loads(body)
            name = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            self.server.requests.append((name, request.get("variables") or {}))
            answer = {"data": self.server.answer(*self.server.requests[-1])}
        else:
            self.server.requests.append((self.path, body.decode(errors="replace")))
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class _Service(ThreadingHTTPServer):
    def __init__(self, sweep, trial):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests, self.sweep, self.trial = f"http://127.0.0.1:{self.server_port}", [], sweep, trial

    def answer(self, name, variables):
        if name == "SweepWithRuns":
            return {"project": {"sweep": {"config": json.dumps(self.sweep), "runs": {"edges": []}}}}
        if name == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if name == "Heartbeat":
            trial, self.trial = self.trial, None
            arguments = {key: {"value": value} for key, value in (trial or {}).items()}
            run = {"type": "run", "run_id": "trial1", "program": self.sweep["program"], "args": arguments}
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps([run] if trial else [])}}
        if name == "UpsertBucket":
            project = {"id": "p", "name": variables.get("project") or "p", "entity": {"id": "e", "name": "team"}}
            bucket = {"id": "b", "name": variables.get("name"), "displayName": "run", "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}


@contextmanager
def wandb_service(sweep=None, trial=None):
    """An agent of `sweep` is given one `trial`, a table of parameters."""
    with _Service(sweep, trial) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()


def _records(content):
    """wandb's log is LevelDB's: records cut into pieces that do not cross a block, after a header of 7 bytes."""
    place, pieces = 7, []
    while place + HEADER.size <= len(content):
        if (room := BLOCK_BYTES - place % BLOCK_BYTES) < HEADER.size:
            place += room
            continue
        _, length, kind = HEADER.unpack_from(content, place)
        place += HEADER.size + length
        pieces.append(content[place - length : place])
        if kind in (1, 4):  # Whole, or last.
            yield Record.FromString(b"".join(pieces))
            pieces = []


class OfflineRun:
    def __init__(self, path):
        records = list(_records(path.read_bytes()))

        def of(kind):
            return [getattr(record, kind) for record in records if record.HasField(kind)]

        def table(items):
            return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

        self.run, self.artifacts = of("run")[0], of("artifact")
        self.config = table(self.run.config.update)
        self.history = [table(entry.item) for entry in of("history")]
        self.exit_code = of("exit")[0].exit_code


def offline_runs(folder):
    return [OfflineRun(path) for path in sorted(folder.rglob("offline-run-*/*.wandb"))]
