"""A `Predictor` survives pickle, joblib and deepcopy, and then needs its folder no more."""

import copy
import io
import pickle
import shutil

import joblib
import numpy as np
import pytest
import torch
from PIL import Image

from tests.inference import sample_models
from topk_train import Predictor
from topk_train.data.featurizers.hf_embedding import TextEmbeddingFeaturizer
from topk_train.data.featurizers.hf_network import build_network
from topk_train.data.featurizers.hf_tokens import TokenFeaturizer
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.data.featurizers.image_embedding import ImageEmbeddingFeaturizer
from topk_train.data.featurizers.image_network import ImageNetwork
from topk_train.models.encoders.mlp import MlpEncoder

MODELS = {
    "text, FAISS": (sample_models.save_indexed_model, sample_models.random_texts(30, seed=1)),
    "text, exact": (sample_models.save_kitchen_model, ["green tea", "stale bread"]),
    "sparse": (lambda folder: sample_models.save_kitchen_model(folder, "kitchen.xmc.txt"), [{1: 1.0}, {2: 3.0}]),
    "dense": (sample_models.save_identity_model, [[1, 3, 2, 0]]),
    "columns": (sample_models.save_table_model, [{"note": "tea", "shop": "a", "price": 2}]),
    "image": (sample_models.save_colour_model, [Image.new("RGB", (9, 9), "blue")]),
}


def through_joblib(predictor):
    joblib.dump(predictor, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def assert_copies_answer_alike(folder, inputs):
    """Empties the files of `folder`, so that a copy which still maps them would fail."""
    predictor = Predictor.load(folder)
    options = {"exclude": predictor.names_of(np.arange(1)), "probabilities": True}
    expected = predictor.predict(inputs, **options)
    copies = [pickle.loads(pickle.dumps(predictor)), copy.deepcopy(predictor), through_joblib(predictor)]
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    shutil.rmtree(folder)
    for copied in copies:
        assert copied.predict(inputs, **options) == expected
        assert copied.predict(inputs[:1], **options)[0].labels == expected[0].labels
    copies[0].save(folder)
    assert Predictor.load(folder).predict(inputs, **options) == expected


@pytest.mark.parametrize("kind", MODELS)
def test_copies_answer_alike_without_the_folder(tmp_path, kind):
    save, inputs = MODELS[kind]
    assert_copies_answer_alike(save(tmp_path / "model"), inputs)


def test_a_pickle_holds_the_table_once(indexed, indexed_dir):
    indexed.predict(sample_models.random_texts(400, seed=1), exact=True, exclude=["é1"])  # Fills every cache.
    folder_bytes = sum(path.stat().st_size for path in indexed_dir.rglob("*") if path.is_file())
    assert len(pickle.dumps(indexed)) < 1.1 * folder_bytes


def test_joblib_may_map_the_arrays_read_only(indexed, tmp_path):
    joblib.dump(indexed, tmp_path / "predictor.joblib")
    mapped, texts = joblib.load(tmp_path / "predictor.joblib", mmap_mode="r"), sample_models.random_texts(400, seed=1)
    for options in ({}, {"exact": True}):
        assert mapped.predict(texts, **options) == indexed.predict(texts, **options)


def pretrained_featurizer(kind):
    """A featuriser that holds a tokenizer or a network, with random weights, and inputs for it."""
    if kind == "image_embedding":
        featurizer = ImageEmbeddingFeaturizer(ImageFeaturizer(32), ImageNetwork("shufflenet_v2_x0_5", None))
        return featurizer, MODELS["image"][1]
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "green": 1, "tea": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(4)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    network = build_network({"model_type": "bert", "vocab_size": 3, **sizes})
    return TextEmbeddingFeaturizer(TokenFeaturizer(tokenizer), network, "mean", None), ["green tea " * 9, "tea"]


@pytest.mark.parametrize("kind", ["hf_embedding", "image_embedding"])
def test_a_pretrained_network_is_copied_too(tmp_path, kind):
    featurizer, inputs = pretrained_featurizer(kind)
    encoder = MlpEncoder(featurizer.transform(inputs).dense.shape[1], depth=0)
    folder = sample_models.save(tmp_path / "model", encoder, featurizer, torch.randn(5, encoder.dim))
    assert_copies_answer_alike(folder, inputs)
