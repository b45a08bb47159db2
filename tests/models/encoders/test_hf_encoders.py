import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.runs import run
from topk_train import Predictor
from topk_train.data.dataset import Dataset, Split
from topk_train.data.featurizers import hf_network
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.root import data_root
from topk_train.errors import UserError
from topk_train.models.encoder import build_encoder
from topk_train.models.encoders.hf_finetuned import FinetunedTextEncoder
from topk_train.models.encoders.hf_frozen import FrozenTextEncoder
from topk_train.models.inputs import to_inputs
from topk_train.ragged import Ragged

transformers = pytest.importorskip("transformers")

TEXTS = ["green tea", "black ink pen and green ink", "", "tea " * 40, "pen", "zebra tea"]
LABEL_TEXTS = ["tea", "ink"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "green", "tea", "black", "ink", "pen", "and"]
BOTH = pytest.mark.parametrize("kind", [FrozenTextEncoder, FinetunedTextEncoder])


def write_model(folder, network):
    network.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    transformers.BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    return folder


@pytest.fixture
def bert(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), max_position_embeddings=16, **sizes)
    return write_model(tmp_path / "bert", transformers.BertModel(config))


@pytest.fixture
def dataset():
    words = TextFeaturizer.fit(TEXTS)
    split = Split(words.transform(TEXTS), Ragged.from_lists([[0], [1], [], [0], [1], [0]]), texts=TEXTS)
    parts = (split, split.take(np.array([4, 1])), None)
    return Dataset("text", *parts, 2, words.num_features, words, "", None, LABEL_TEXTS, words.transform(LABEL_TEXTS))


def build(kind, dataset, folder, **options):
    return kind.for_dataset(dataset, **{"name": str(folder), "max_length": 12, **options})


def one_by_one(folder, texts, pooling):
    """The library's own way, with no padding."""
    tokenizer, network = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    pool = {"mean": lambda states: states.mean(0), "cls": lambda states: states[0], "last": lambda states: states[-1]}
    batches = [tokenizer(text, truncation=True, max_length=12, return_tensors="pt") for text in texts]
    vectors = torch.stack([pool[pooling](network(**batch).last_hidden_state[0]) for batch in batches]).detach()
    return (vectors / vectors.norm(dim=1, keepdim=True)).numpy()


@pytest.mark.parametrize("pooling", hf_network.POOLINGS)
def test_batched_vectors_equal_the_plain_ones(bert, dataset, pooling, monkeypatch):
    monkeypatch.setattr(hf_network, "TOKENS_PER_PASS", 25)
    expected = one_by_one(bert, [f"and {text}" for text in TEXTS + LABEL_TEXTS], pooling)
    _, frozen = build(FrozenTextEncoder, dataset, bert, pooling=pooling, prefix="and ")
    assert np.allclose(frozen.train.features.dense, expected[:6], atol=1e-6)
    assert np.allclose(frozen.label_features.dense, expected[6:], atol=1e-6)
    encoder, tuned = build(FinetunedTextEncoder, dataset, bert, pooling=pooling, prefix="and ", scale=2.0)
    assert np.allclose(encoder.eval()(to_inputs(tuned.train.features)).detach(), 2 * expected[:6], atol=1e-5)


@pytest.mark.parametrize(
    "stated", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_a_sentence_transformers_model_chooses_its_pooling(bert, stated):
    (bert / "1_Pooling").mkdir()
    (bert / "1_Pooling" / "config.json").write_text(json.dumps(stated))
    assert hf_network.load_pretrained(str(bert), 12, "auto").pooling == "cls"


@BOTH
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_the_saved_parts_need_no_source_and_write_no_cache(kind, family, bert, dataset, tmp_path):
    if family == "t5":  # It has tied weights, and a decoder to leave out.
        config = transformers.T5Config(vocab_size=len(VOCABULARY), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        transformers.T5Model(config).save_pretrained(bert)
    encoder, dataset = build(kind, dataset, bert)
    specs = json.dumps([encoder.spec(), save_featurizer(dataset.featurizer, tmp_path / "saved")])
    assert str(bert) not in specs
    shutil.rmtree(bert)
    shutil.rmtree(data_root(), ignore_errors=True)

    encoder_spec, featurizer_spec = json.loads(specs)
    rebuilt, featurizer = build_encoder(encoder_spec).eval(), load_featurizer(tmp_path / "saved", featurizer_spec)
    rebuilt.load_state_dict(encoder.state_dict())
    expected = encoder.eval()(to_inputs(dataset.train.features))
    assert torch.allclose(rebuilt(to_inputs(featurizer.transform(TEXTS))), expected, atol=1e-4)
    assert not data_root().exists()


@BOTH
def test_a_trained_featurizer_replaces_the_features_of_new_data(kind, bert, dataset):
    trained = build(kind, dataset, bert)[1]
    texts = ["pen and zebra", "unseen words"]
    words = TextFeaturizer.fit(texts)
    split = Split(words.transform(texts), Ragged.from_lists([[0], [1]]), texts=texts)
    continued = trained.featurizer.featurize(replace(dataset, train=split, featurizer=words, num_features=5))
    assert (continued.featurizer, continued.num_features) == (trained.featurizer, trained.num_features)
    torch.testing.assert_close(to_inputs(continued.train.features), to_inputs(trained.featurizer.transform(texts)))


@pytest.mark.parametrize("model", ["hf_frozen", "hf_finetuned"])
def test_a_run_learns_and_saves_a_model_that_needs_no_source(model, bert, tmp_path):
    words = ["green", "tea", "black", "ink"]
    rows = [{"text": f"{word} {'and ' * count}", "labels": [word]} for word in words for count in range(10)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = [
        "data=files",
        f"data.train='{tmp_path}/train.jsonl'",
        f"data.val='{tmp_path}/train.jsonl'",
        "k=1",
        "loss=lk",
    ]
    options = [f"model={model}", f"model.name='{bert}'", "model.max_length=12", "optim.dense.lr=0.01"]
    run(tmp_path / "run", *data, *options, "data.batch_size=20", "trainer.max_epochs=20", save_model=True)
    shutil.rmtree(bert)
    answers = Predictor.load(tmp_path / "run" / "model").predict([f"{word} and and" for word in words], k=1)
    assert [answer.labels[0] for answer in answers] == words


def test_a_second_run_embeds_nothing(bert, dataset, monkeypatch):
    _, first = build(FrozenTextEncoder, dataset, bert)
    monkeypatch.delattr(hf_network, "_pooled")
    _, second = build(FrozenTextEncoder, replace(dataset, train=dataset.val), bert)
    assert np.array_equal(second.train.features.dense, first.train.features.dense[[4, 1]])


def test_the_frozen_encoder_starts_as_the_centred_vectors_plus_the_words(bert, dataset):
    encoder, embedded = build(FrozenTextEncoder, dataset, bert, word_weight=0.5, hidden=4, scale=2.0)
    vectors = embedded.train.features.dense - embedded.train.features.dense.mean(0)
    vectors /= np.sqrt(np.square(vectors).sum(1).mean())
    ids, weights = dataset.train.features.bags.padded()
    words = (encoder.words.weight.detach().numpy()[ids] * weights[..., None]).sum(1)
    outputs = encoder.eval()(to_inputs(embedded.train.features)).detach()
    assert np.allclose(outputs, 2 * (vectors + 0.5 * words), atol=1e-4)

    encoder, embedded = build(FrozenTextEncoder, dataset, bert, word_weight=0, scale=1.0)
    assert np.allclose(encoder.eval()(to_inputs(embedded.featurizer.transform(TEXTS))).detach(), vectors, atol=1e-4)


@pytest.mark.parametrize("rows", [0, 1, 6])
def test_fine_tuning_gives_every_weight_a_gradient(bert, dataset, rows):
    encoder, dataset = build(FinetunedTextEncoder, dataset, bert)
    outputs = encoder.train()(to_inputs(dataset.train.features.take(np.arange(rows))))
    outputs[:, 0].sum().backward()
    assert outputs.shape == (rows, 16)
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())
    assert any(weight.grad.any() for weight in encoder.parameters()) == (rows > 0)


@BOTH
def test_odd_and_bad_inputs(kind, bert, dataset):
    featurizer = build(kind, dataset, bert)[1].featurizer
    assert len(featurizer.transform(["\ud800 tea", "tea" * 100_000])) == 2
    assert len(featurizer.transform([])) == 0
    with pytest.raises(UserError, match="row 1"):
        featurizer.transform(["tea", 3])
    with pytest.raises(UserError, match="list of texts"):
        featurizer.transform("tea")
    with pytest.raises(UserError, match="reads raw text"):
        build(kind, replace(dataset, train=replace(dataset.train, texts=None)), bert)


@pytest.mark.parametrize("options", [{"max_length": 17}, {"max_length": 2}, {"pooling": "max"}])
def test_bad_options_are_named(bert, dataset, options):
    with pytest.raises(UserError, match=f"model.{next(iter(options))}"):
        build(FrozenTextEncoder, dataset, bert, **options)


def test_pickled_weights_are_refused(bert, dataset):
    torch.save(transformers.AutoModel.from_pretrained(bert).state_dict(), bert / "pytorch_model.bin")
    (bert / "model.safetensors").unlink()
    with pytest.raises(UserError, match="safetensors"):
        build(FrozenTextEncoder, dataset, bert)


def test_damaged_or_missing_weights_are_refused(bert, dataset):
    config = json.loads((bert / "config.json").read_text())
    (bert / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
    with pytest.raises(UserError, match="lack 16 tensors"):
        build(FrozenTextEncoder, dataset, bert)
    (bert / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot load"):
        build(FrozenTextEncoder, dataset, bert)


def test_a_model_with_its_own_code_is_refused(bert, dataset):
    (bert / "own.py").write_text(f"open({str(bert / 'ran')!r}, 'w')")
    (bert / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(UserError, match="no code of its own"):
        build(FrozenTextEncoder, dataset, bert)
    assert not (bert / "ran").exists()


def test_a_missing_extra_says_what_to_install(bert, dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"\.\[hf\]"):
        build(FrozenTextEncoder, dataset, bert)
