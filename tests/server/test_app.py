import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.inference.sample_models import random_texts, save_table_model
from tests.server.live_server import serving
from topk_train import Predictor
from topk_train.errors import UserError
from topk_train.server.listener import listen
from topk_train.server.schema import Limits

BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b"\xff\xfe",
    b"[" * 3000,
    b'{"k": 1}',
    b'{"inputs": "tea"}',
    b'{"inputs": [null]}',
    b'{"inputs": [["tea"]]}',
    b'{"inputs": [NaN]}',
    b'{"inputs": ["\\ud800"]}',
    b'{"inputs": ["a", "b", "c"]}',
    b'{"inputs": ["tea"], "k": 0}',
    b'{"inputs": ["tea"], "k": 6}',
    b'{"inputs": ["tea"], "k": true}',
    b'{"inputs": ["tea"], "k": "2"}',
    b'{"inputs": ["tea"], "top_k": 2}',
    b'{"inputs": ["tea"], "threshold": NaN}',
    b'{"inputs": ["tea"], "only": ["no such label"]}',
    b'{"inputs": ["tea"], "exclude": ["tea", "tea", "tea"]}',
    b'{"inputs": ["a", "b"], "exclude": [["tea", "bread"], ["tea"]]}',
    b'{"inputs": ["a", "b"], "exclude": [["tea"]]}',
    b'{"inputs": ["a", "b"], "only": [["tea"], "tea"]}',
    b'{"inputs": ["tea"], "variable_size": true}',
]


def metric(client, name):
    return next(float(line.split()[-1]) for line in client.get("/metrics").text.splitlines() if line.startswith(name))


def wait_for_pending(client, count):
    deadline = time.monotonic() + 60
    while metric(client, "topk_pending_requests") != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def hold(predictor):
    """Makes the predictor wait for the second of the returned events. It sets the first when it starts to."""
    entered, released, encode = threading.Event(), threading.Event(), predictor.encode

    def held(inputs):
        entered.set()
        assert released.wait(60)
        return encode(inputs)

    predictor.encode = held
    return entered, released


def test_the_contract(kitchen):
    with serving(kitchen) as client:
        response = client.post("/v1/predict", json={"inputs": ["green tea"], "k": 5})
        (expected,) = kitchen.predict(["green tea"], k=5)
        predictions, identity = [{"labels": expected.labels, "scores": expected.scores}], kitchen.model.identity
        assert response.json() == {"predictions": predictions, "model": identity}
        assert client.post("/v1/predict", json={"inputs": []}).json() == {"predictions": [], "model": identity}
        assert client.get("/v1/model").json()["model"] == identity
        assert client.get("/healthz").json() == {"status": "ok"}
        assert client.get("/v1/model").json()["labels"] == 10
        assert metric(client, 'topk_requests_total{status="200"}') == 2
        body = client.get("/openapi.json").json()["paths"]["/v1/predict"]["post"]["requestBody"]
        assert body["content"]["application/json"]["schema"]["properties"]["inputs"]["maxItems"] == 256


def test_records_are_served_and_a_missing_column_fails_in_any_batch(tmp_path):
    predictor, record = Predictor.load(save_table_model(tmp_path / "m")), {"note": "tea", "shop": "a", "price": None}
    expected = {"predictions": [predictor.predict([record])[0].to_json()], "model": predictor.model.identity}
    entered, released = hold(predictor)
    with serving(predictor) as client, ThreadPoolExecutor(3) as pool:
        described = client.get("/v1/model").json()
        assert described["input_kind"] == "columns"
        assert described["columns"] == {"note": "text", "shop": "category", "price": "number"}
        first = pool.submit(client.post, "/v1/predict", json={"inputs": [record]})
        assert entered.wait(60)
        good, bad = (pool.submit(client.post, "/v1/predict", json={"inputs": [row]}) for row in (record, {"note": "a"}))
        wait_for_pending(client, 3)
        released.set()
        assert first.result().json() == good.result().json() == expected
        assert bad.result().status_code == 422 and "shop" in bad.result().json()["detail"]


def test_bad_requests_get_422_and_large_ones_413(kitchen):
    with serving(kitchen, max_inputs=2, max_k=5, max_listed_labels=2, max_body_bytes=4000) as client:
        for body in BAD_BODIES:
            response = client.post("/v1/predict", content=body)
            assert response.status_code == 422 and 10 < len(response.json()["detail"]) < 300, body
        for body in (b" " * 4001, iter([b" " * 3000] * 2)):  # The second declares no length.
            assert client.post("/v1/predict", content=body).status_code == 413
        assert client.post("/v1/predict", content=b'{"inputs": ["tea"]}'.ljust(4000)).status_code == 200


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(indexed):
    options = [{}, {"k": 7}, {"probabilities": True}, {"only": ["é1", "é2"]}, {"exclude": ["é3"], "threshold": 0.4}]
    bodies = [{"inputs": random_texts(1 + n % 3, seed=n), **options[n % 5]} for n in range(11)]
    bodies[5] |= {"exclude": [found.labels[:2] for found in indexed.predict(bodies[5]["inputs"])]}
    expected = [[found.to_json() for found in indexed.predict(**body)] for body in bodies]
    bodies += [{"inputs": ["w1", 5]}, {"inputs": ["w1"], "only": ["?"]}]
    entered, released = hold(indexed)
    with serving(indexed) as client, ThreadPoolExecutor(len(bodies)) as pool:
        pending = [pool.submit(client.post, "/v1/predict", json=bodies[0])]
        assert entered.wait(60)
        pending += [pool.submit(client.post, "/v1/predict", json=body) for body in bodies[1:]]
        wait_for_pending(client, len(bodies))
        released.set()
        *good, bad_row, bad_label = (future.result() for future in pending)
        assert [response.json()["predictions"] for response in good] == expected
        assert (bad_row.status_code, bad_label.status_code) == (422, 422)
        assert bad_row.json()["detail"].startswith("row 1: ")
        assert metric(client, "topk_batch_rows_count") == 2


def test_overload_gets_503_and_passes(kitchen):
    released, body = hold(kitchen)[1], {"inputs": ["tea"]}
    with serving(kitchen, max_pending=2) as client, ThreadPoolExecutor(2) as pool:
        accepted = [pool.submit(client.post, "/v1/predict", json=body) for _ in range(2)]
        wait_for_pending(client, 2)
        refused = client.post("/v1/predict", json=body)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert client.get("/healthz").status_code == 200
        released.set()
        assert [future.result().status_code for future in accepted] == [200, 200]
        assert client.post("/v1/predict", json=body).status_code == 200


@pytest.mark.parametrize("hangs_up", [False, True])
def test_an_unfinished_body_gives_its_place_back(kitchen, hangs_up):
    with serving(kitchen, timeout_seconds=60 if hangs_up else 0.5) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
            connection.sendall(b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: 10\r\n\r\n{")
            if hangs_up:
                wait_for_pending(client, 1)
            else:
                assert connection.recv(12) == b"HTTP/1.1 408"
        wait_for_pending(client, 0)
        assert 'status="500"' not in client.get("/metrics").text


def test_a_fault_of_ours_is_logged_and_the_server_goes_on(kitchen, monkeypatch, caplog):
    with serving(kitchen) as client:
        with monkeypatch.context() as patch:
            patch.setattr(kitchen, "answer", lambda *_: 1 / 0)
            response = client.post("/v1/predict", json={"inputs": ["tea"]})
        assert response.status_code == 500 and "division" not in response.text and "division" in caplog.text
        assert client.post("/v1/predict", json={"inputs": ["tea"]}).status_code == 200


def test_the_api_key_guards_the_model_and_the_metrics(kitchen):
    with serving(kitchen, api_key="s3cret") as client:
        for header, status in [(b"", 401), (b"Bearer s3cre", 401), (b"Bearer \xe9", 401), (b"bearer s3cret", 200)]:
            headers = {"Authorization": header}
            assert client.post("/v1/predict", json={"inputs": ["tea"]}, headers=headers).status_code == status
            assert [client.get(path, headers=headers).status_code for path in ("/v1/model", "/metrics")] == [status] * 2
        assert [client.get(path).status_code for path in ("/", "/healthz")] == [200, 200]
        assert "bearer" in client.get("/openapi.json").json()["components"]["securitySchemes"]


def test_bad_settings_get_a_message():
    with listen("127.0.0.1", 0) as taken, pytest.raises(UserError, match="cannot listen"):
        listen(*taken.getsockname())
    with pytest.raises(UserError, match="port must be"):
        listen("127.0.0.1", 70000)
    with pytest.raises(UserError, match="max_k must be"):
        Limits(max_k=0)
