"""Names, reasons, the kept threshold, subsets and histories, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.inference.sample_models import save, save_kitchen_model, save_table_model
from tests.server.live_server import serving
from tests.server.test_app import hold, wait_for_pending
from topk_train import Predictor
from topk_train.data.featurizers.history import HistoryFeaturizer
from topk_train.models.encoders.bag import BagEncoder
from topk_train.server.model_source import warm_up
from topk_train.server.schema import PredictResponse


def with_vocabulary(kitchen):
    texts = [f"<b>{name}</b>" for name in kitchen.model.label_names]
    return Predictor(kitchen.model.changed(label_texts=texts, threshold=0.3, subsets={"last two": np.array([8, 9])}))


def history_model(folder):
    """An item's score is its weight in the history."""
    items, encoder = ["ink", "red pen", "7"], BagEncoder(3, dim=3, rectify=False).eval()
    encoder.features.weight.copy_(torch.eye(3))
    featurizer = HistoryFeaturizer(items, np.ones(3, bool), recency=1.0, max_history=5)
    return Predictor.load(save(folder, encoder, featurizer, torch.eye(3), label_names=items))


def answered_in_one_batch(predictor, bodies):
    entered, released = hold(predictor)
    with serving(predictor) as client, ThreadPoolExecutor(len(bodies) + 1) as pool:
        pool.submit(client.post, "/v1/predict", json=bodies[0])
        assert entered.wait(60)
        pending = [pool.submit(client.post, "/v1/predict", json=body) for body in bodies]
        wait_for_pending(client, len(bodies) + 1)
        released.set()
        return [future.result().json() for future in pending], client.get("/v1/model").json()


def test_names_reasons_the_kept_threshold_and_subsets(kitchen):
    predictor = with_vocabulary(kitchen)
    options = [{}, {"threshold": 0}, {"only": "last two", "threshold": 0}, {"explain": True}]
    bodies = [
        {"inputs": [text], "k": 9, **each} for text, each in zip(["tea", "tea", "rice", "bread"], options, strict=True)
    ]
    expected = [[predictor.predict(**body)[0].to_json()] for body in bodies]
    (*answers, refusal), about = answered_in_one_batch(predictor, [*bodies, {"inputs": ["tea"], "only": "first"}])
    assert [answer["predictions"] for answer in answers] == expected and "no subset 'first'" in refusal["detail"]
    assert all(PredictResponse(**answer).model_dump(exclude_unset=True) == answer for answer in answers)
    kept, everything, subset, explained = (answer["predictions"][0] for answer in answers)
    assert min(kept["probabilities"]) >= 0.3 and len(kept["labels"]) < len(everything["labels"]) == 9
    assert kept["names"][0] == "<b>tea</b>" and len(subset["labels"]) == 2
    assert explained["reasons"][0]["words"][0]["word"] == "bread"
    assert (about["threshold"], about["subsets"]) == (0.3, {"last two": 2})


def test_each_history_excludes_its_own_items_unless_repeats_are_allowed(tmp_path):
    bodies = [
        {"inputs": [["ink", 7], ["red pen", 7]]},
        {"inputs": [["ink", 7]], "allow_repeats": True},
        {"inputs": ["ink"]},
    ]
    (*answers, refusal), about = answered_in_one_batch(history_model(tmp_path / "model"), bodies)
    labels = [[prediction["labels"] for prediction in answer["predictions"]] for answer in answers]
    assert labels == [[["red pen"], ["ink"]], [["7", "ink", "red pen"]]]
    assert "a history is a list" in refusal["detail"] and about["input_kind"] == "history"


def test_each_kind_of_model_is_tried_with_an_input_that_it_takes(tmp_path, monkeypatch):
    folders = [save_table_model(tmp_path / "table"), save_kitchen_model(tmp_path / "sparse", "kitchen.xmc.txt")]
    predictors, predict, answers = [*map(Predictor.load, folders), history_model(tmp_path / "h")], Predictor.predict, []
    monkeypatch.setattr(Predictor, "predict", lambda *arguments: answers.extend(predict(*arguments)))
    for predictor in predictors:
        warm_up(predictor)
    assert len(answers) == 3
