"""The words among a label's reasons are those that make its score."""

from dataclasses import replace

import pytest
import torch

from tests.inference.sample_models import save, save_identity_model, save_table_model
from topk_train import Predictor
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.models.encoders.bag import BagEncoder


def words_of(predictor, row):
    (found,) = predictor.predict([row], 1, explain=True)
    return {part["word"]: part["weight"] for part in found.reasons[0]["words"]}, found.scores[0]


def test_pieces_count_for_their_word_and_a_pair_is_named_as_one(tmp_path):
    texts = ["green teapots", "green teapots", "teapot", "绿茶", "绿茶", "black ink"]
    featurizer = TextFeaturizer.fit(texts, word_pairs=True, word_pieces=True, fold_marks=True)
    encoder = BagEncoder(featurizer.num_features, dim=1)
    encoder.features.weight.fill_(1)
    encoder.features.weight[featurizer.pair_ids.tolist()] = 5
    encoder.features.weight[featurizer.transform(["ink"]).bags.ids.tolist()] = 0
    predictor = Predictor.load(save(tmp_path / "model", encoder, featurizer, torch.ones(1, 1), k=1))

    words, score = words_of(predictor, "(Green) Teapots, green ink qqqq!")
    assert words.keys() == {"Green", "Teapots", "Green Teapots"}
    assert sum(words.values()) == pytest.approx(score, abs=1e-3)
    assert words_of(predictor, "teapots teapot")[0].keys() == {"teapots", "teapot"}
    assert words_of(predictor, "绿茶")[0].keys() == {"绿", "茶", "绿茶"}
    assert words_of(predictor, "")[0] == {}


def test_a_record_is_explained_by_its_words_categories_and_numbers(tmp_path):
    model = Predictor.load(save_table_model(tmp_path / "model")).model
    model.encoder.features.weight.fill_(1)
    predictor = Predictor(replace(model, label_vectors=torch.ones(30, 16)))
    words, score = words_of(predictor, {"note": "green tea", "shop": "a", "price": 3})
    assert words.keys() == {"green", "tea", "shop=a", "price"} and sum(words.values()) == pytest.approx(score, abs=1e-2)


def test_a_model_that_is_no_bag_names_no_words(tmp_path):
    assert words_of(Predictor.load(save_identity_model(tmp_path / "model")), [1, 2, 3, 4]) == ({}, 4)
