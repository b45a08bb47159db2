import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import pytest

from tests.inference.sample_models import save_kitchen_model
from topk_train import Predictor
from topk_train.cli.serve import read_api_key
from topk_train.errors import UserError


def wait_until_refused(address):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(address) != 0:
                return
        time.sleep(0.05)
    pytest.fail("the server still accepts connections")


def test_serves_on_loopback_and_finishes_a_running_request_on_sigterm(tmp_path):
    model_dir, body = save_kitchen_model(tmp_path / "model"), b'{"inputs": ["green tea"]}'
    command = [sys.executable, "-m", "topk_train", "serve", f"model_dir={model_dir}", "port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | {"TOPK_TRAIN_API_KEY": "k3y"}) as server:
        try:
            announcement = next(line for line in server.stderr if line.startswith(b"Serving on http://127.0.0.1:"))
            address = ("127.0.0.1", int(announcement.rpartition(b":")[2]))
            connection = HTTPConnection(*address, timeout=60)
            headers = {"Authorization": "Bearer k3y", "Content-Length": len(body), "Expect": "100-continue"}
            connection.request("POST", "/v1/predict", headers=headers)
            assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")  # The handler now waits for the body.
            server.send_signal(signal.SIGTERM)
            wait_until_refused(address)
            connection.send(body)
            (found,) = json.load(connection.getresponse())["predictions"]
            assert found == Predictor.load(model_dir).predict(["green tea"])[0].to_json()
            assert server.wait(60) == 0 and server.stderr.read() == b""
        finally:
            server.kill()


def test_the_key_comes_from_a_file_or_else_the_environment(tmp_path, monkeypatch):
    path = tmp_path / "key"
    monkeypatch.setenv("TOPK_TRAIN_API_KEY", "")
    assert read_api_key(None) is None
    monkeypatch.setenv("TOPK_TRAIN_API_KEY", "outer")
    path.write_text("inner\n")
    assert (read_api_key(None), read_api_key(str(path))) == ("outer", "inner")
    for content, message in [("\n", "is empty"), ("two\nlines", "one line")]:
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            read_api_key(str(path))
