import json

import pytest

from topk_train.data.featurizers.hf_network import POOLING_FILE, _stated_pooling
from topk_train.errors import UserError

hub = pytest.importorskip("huggingface_hub")
errors = pytest.importorskip("huggingface_hub.errors")
COMMIT = "a" * 40


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """The hub's cache folder of a model that has been downloaded, with the hub out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--owner--model"
    put(folder / "refs" / "main", COMMIT)
    put(folder / "snapshots" / COMMIT / "config.json", "{}")
    return folder


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def test_the_pooling_is_not_guessed_while_the_hub_is_out_of_reach(offline_cache):
    with pytest.raises(UserError, match=r"out of reach.*set model\.pooling"):
        _stated_pooling("owner/model")


def test_the_cache_answers_while_the_hub_is_out_of_reach(offline_cache):
    put(offline_cache / "snapshots" / COMMIT / POOLING_FILE, json.dumps({"pooling_mode_cls_token": True}))
    assert _stated_pooling("owner/model") == "cls"


def test_a_model_that_the_cache_knows_to_state_no_pooling_gets_the_mean(offline_cache):
    put(offline_cache / ".no_exist" / COMMIT / POOLING_FILE, "")
    assert _stated_pooling("owner/model") == "mean"


def test_a_model_that_the_hub_knows_to_state_no_pooling_gets_the_mean(offline_cache, monkeypatch):
    def not_found(*arguments):
        raise errors.EntryNotFoundError("404")

    monkeypatch.setattr(hub, "hf_hub_download", not_found)
    assert _stated_pooling("owner/model") == "mean"
