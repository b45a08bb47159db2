"""Swaps in one process. tests/cli/test_serve.py has those by signal, and across workers."""

import gc
import os
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.inference.sample_models import save_identity_model, save_kitchen_model
from tests.server.live_server import running, serving
from tests.server.test_app import hold
from topk_train import Predictor
from topk_train.server.http_server import HttpServer, Settings
from topk_train.server.model_source import ModelSource
from topk_train.server.schema import Limits
from topk_train.server.swapping import LocalHolder, Swapper

ADMIN = {"Authorization": "Bearer adm1n"}
QUERY = {"inputs": [[4, 3, 2, 1]], "k": 1}


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def save(folder, first_label):
    return save_identity_model(folder, label_names=[first_label, "b", "c", "d"])


def source_of(folder):
    return ModelSource(folder, lambda snapshot, verify: Predictor.load(snapshot, verify=verify))


@contextmanager
def swappable(folder, api_key=None):
    with Swapper(source := source_of(folder)) as swapper:
        settings = Settings(Limits(), api_key, "adm1n")
        server = HttpServer(source.open(swapper.snapshot, False), settings, lambda: swapper.request().result())
        threading.Thread(target=swapper.run, args=(LocalHolder(server.service, source),)).start()
        with running(server) as client:
            yield client, server.service


def answer(response):
    return response.json()["predictions"][0]["labels"][0], response.json()["model"]


def test_a_running_request_ends_on_the_old_model_which_is_then_freed(tmp_path, temporary_folder):
    with swappable(folder := save(tmp_path / "model", "old")) as (client, service), ThreadPoolExecutor(1) as pool:
        old_identity, old_model = service.served.identity, weakref.ref(service.predictor)
        entered, released = hold(service.predictor)
        running_request = pool.submit(client.post, "/v1/predict", json=QUERY)
        assert entered.wait(60)
        new_identity = Predictor.load(save(folder, "new")).model.identity
        assert client.post("/v1/reload", headers=ADMIN).json() == {"model": new_identity, "previous": old_identity}
        assert answer(client.post("/v1/predict", json=QUERY)) == ("new", new_identity)
        released.set()
        assert answer(running_request.result()) == ("old", old_identity) and old_identity != new_identity
        assert client.get("/v1/model").json()["model"] == new_identity
        gc.collect()
        assert old_model() is None and len(list(temporary_folder.glob("*/model.json"))) == 1
    assert os.listdir(temporary_folder) == []


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda folder: (folder / "labels.safetensors").write_bytes(b""), "has 0 bytes"),  # In place, as `cp` does.
        (lambda folder: (folder / "model.json").write_text("{"), "not JSON"),
        (lambda folder: (path := folder / "model.json").write_text(path.read_text().replace('"k"', '"q"')), "damaged"),
        (lambda folder: folder.rename(folder.with_name("gone")), "no such folder"),
        (save_kitchen_model, "takes text inputs"),
    ],
)
def test_the_old_model_stays_if_the_new_cannot_be_served(damage, cause, tmp_path, temporary_folder, caplog):
    with swappable(folder := save(tmp_path / "model", "old")) as (client, _):
        before = client.post("/v1/predict", json=QUERY).json()
        damage(folder)
        refusal = client.post("/v1/reload", headers=ADMIN)
        assert refusal.status_code == 409 and cause in refusal.text and str(folder) in refusal.text
        assert f"No swap: still serving model {before['model']}" in caplog.text
        assert client.post("/v1/predict", json=QUERY).json() == before
    assert os.listdir(temporary_folder) == []


def test_only_the_admin_key_opens_the_route(tmp_path, kitchen):
    with swappable(save(tmp_path / "model", "old"), api_key="cl1ent") as (client, _):
        for headers in ({}, {"Authorization": "Bearer cl1ent"}):
            assert client.post("/v1/reload", headers=headers).status_code == 401
        assert client.post("/v1/reload", headers=ADMIN, json={"model_dir": "another"}).status_code == 422
    with serving(kitchen) as client:
        assert client.post("/v1/reload", headers=ADMIN).status_code == 403


def test_without_room_for_a_copy_the_folder_itself_is_served(tmp_path, temporary_folder, caplog):
    folder = save(tmp_path / "model", "old")
    temporary_folder.rmdir()
    temporary_folder.touch()
    with source_of(folder).snapshot() as snapshot:
        assert snapshot == folder and "never write over its files" in caplog.text
