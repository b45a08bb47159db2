"""Clients that say nothing or leave, and what the access log keeps of those that ask."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.server.live_server import serving
from tests.server.test_app import hold, metric, wait_for_pending
from topk_train.errors import UserError
from topk_train.server.access_log import open_access_log

BODY = b'{"inputs": ["tea"]}'
REQUEST = b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)


def read_to_the_end(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def test_idle_connections_are_closed_and_one_that_awaits_its_answer_is_not(kitchen):
    entered, released = hold(kitchen)
    with serving(kitchen, timeout_seconds=0.5) as client, ExitStack() as stack:
        (waiting := stack.enter_context(connect(client))).sendall(REQUEST)
        assert entered.wait(60)
        for sent in (b"", b"POST /v1/pre", b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\nGET /hea"):
            (idle := stack.enter_context(connect(client))).sendall(sent)
            assert read_to_the_end(idle).count(b"HTTP/1.1") == sent.count(b"Host")
        released.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_headers_that_trickle_in_do_not_keep_a_connection_open(kitchen):
    with serving(kitchen, timeout_seconds=0.2) as client, connect(client) as slow, pytest.raises(ConnectionError):
        for _ in range(3000):
            slow.sendall(b"G")
            time.sleep(0.02)


def test_the_work_of_clients_that_leave_is_dropped(kitchen):
    entered, released = hold(kitchen)
    with serving(kitchen) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, "/v1/predict", content=BODY)
        assert entered.wait(60)
        with ExitStack() as stack:
            for _ in range(15):
                stack.enter_context(connect(client)).sendall(REQUEST)
            wait_for_pending(client, 16)
        wait_for_pending(client, 1)
        released.set()
        assert first.result().status_code == client.post("/v1/predict", content=BODY).status_code == 200
        assert metric(client, "topk_batch_rows_sum") == 2
        assert metric(client, 'topk_requests_total{status="499"}') == 15


def test_the_access_log_holds_nothing_that_a_client_wrote(kitchen, tmp_path):
    path, headers = tmp_path / "logs" / "access.jsonl", {"User-Agent": "private", "X-Forwarded-For": "private"}
    with serving(kitchen, access_log_file=str(path)) as client:
        client.post("/v1/predict?q=private", json={"inputs": ["private", "tea"]}, headers=headers)
        client.post("/v1/predict", json={"inputs": ["tea"], "only": ["private"]})
        client.request("PRIVATE", "/private")
    assert "private" not in path.read_text().lower()
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    assert [[entry[key] for key in ("client", "method", "route", "status", "rows", "model")] for entry in entries] == [
        ["127.0.0.1", "POST", "/v1/predict", 200, 2, kitchen.model.identity],
        ["127.0.0.1", "POST", "/v1/predict", 422, 1, kitchen.model.identity],
        ["127.0.0.1", None, None, 404, None, None],
    ]
    open_access_log(str(path)).close()  # Our own log is continued, and another file is not touched.
    path.write_text("my notes")
    with pytest.raises(UserError, match="not an access log"):
        open_access_log(str(path))
