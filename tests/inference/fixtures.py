"""Saved models and log capture, for the tests of inference and of the server."""

import logging

import pytest

from tests.inference.sample_models import save_indexed_model, save_kitchen_model
from topk_train import Predictor


@pytest.fixture(autouse=True)
def capture_logs(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("topk_train"), "propagate", True)
    caplog.set_level(logging.INFO, "topk_train")


@pytest.fixture(scope="session")
def kitchen_dir(tmp_path_factory):
    return save_kitchen_model(tmp_path_factory.mktemp("kitchen") / "model")


@pytest.fixture(scope="session")
def indexed_dir(tmp_path_factory):
    return save_indexed_model(tmp_path_factory.mktemp("indexed") / "model")


@pytest.fixture
def kitchen(kitchen_dir):
    return Predictor.load(kitchen_dir)


@pytest.fixture
def indexed(indexed_dir):
    return Predictor.load(indexed_dir)
