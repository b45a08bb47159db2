"""Bag and linear models answer in NumPy, as their torch encoders would."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.inference.sample_models import SAMPLES, save_identity_model
from topk_train import Predictor
from topk_train.cli.main import explain
from topk_train.data.features import Features
from topk_train.inference import row_encoders
from topk_train.inference.row_encoders import row_encoder_for
from topk_train.inference.tables import NarrowTable
from topk_train.models.encoders.bag import BagEncoder
from topk_train.models.encoders.mlp import MlpEncoder
from topk_train.models.inputs import to_inputs
from topk_train.ragged import Ragged

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("bits", [32, 4])
@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "dropout": 0.5}, {"rectify": True}, {"rectify": True, "bias": True}]
)
def test_a_bag_equals_its_torch_module_and_its_contributions_add_up(options, bits, monkeypatch):
    monkeypatch.setattr(row_encoders, "MAX_GATHERED_FEATURES", 3)
    rng, module = np.random.default_rng(0), BagEncoder(30, dim=11, **options)
    module.features.weight.copy_(torch.from_numpy(rng.normal(size=(30, 11))))
    encoder = row_encoder_for(module)
    if bits == 4:
        encoder = encoder.with_table(NarrowTable.of(encoder.table, 4))
        module = encoder.module
    bags = Ragged.from_lists([[1, 5, 9, 20, 21, 22, 29], [], [4]])
    features = Features(replace(bags, values=rng.normal(size=8).astype(np.float32)))
    hidden = encoder.encode(features)
    np.testing.assert_allclose(hidden, module.eval()(to_inputs(features)), atol=1e-5)

    labels, summed = rng.normal(size=(4, 11)).astype(np.float32), slice(9 if options.get("bias") else 11)
    contributions = encoder.contributions(bags.row(0), features.bags.values[:7], labels)
    np.testing.assert_allclose(contributions.sum(axis=0), labels[:, summed] @ hidden[0, summed], atol=1e-4)


@pytest.mark.parametrize(("depth", "bias"), [(0, True), (0, False), (2, True)])
def test_a_network_on_dense_features_equals_its_torch_module(depth, bias):
    torch.manual_seed(0)
    module = MlpEncoder(5, depth=depth, width=7, dropout=0.3, bias=bias).eval()
    module.mean.normal_(), module.spread.uniform_(1, 2)
    features = Features(dense=torch.randn(6, 5).numpy())
    encoder = row_encoder_for(module)
    assert encoder.dim == module.dim
    np.testing.assert_allclose(encoder.encode(features), module(to_inputs(features)).detach(), atol=1e-6)


def test_a_narrowed_model_stays_narrow_and_still_gives_torch_objects(kitchen, tmp_path):
    wide = kitchen.model
    narrow = wide.changed(
        row_encoder=wide.row_encoder.with_table(NarrowTable.of(wide.row_encoder.table, 4)),
        index=replace(wide.index, vectors=NarrowTable.of(wide.index.vectors, 8, 2)),
    )
    narrow.save(tmp_path / "model")
    loaded = Predictor.load(tmp_path / "model").model
    assert loaded.identity == narrow.identity != wide.identity
    assert not loaded.row_encoder.table.codes.flags.owndata and not loaded.index.vectors.codes.flags.owndata

    features, size = loaded.featurizer.transform(["green tea"]), len(pickle.dumps(loaded))
    hidden = loaded.encoder(to_inputs(features, loaded.device))
    best = (hidden @ loaded.label_vectors.T).topk(3)
    assert len(pickle.dumps(loaded)) == size
    for model in (narrow, loaded, replace(loaded, k=3), pickle.loads(pickle.dumps(loaded))):
        assert model.identity == narrow.identity
        assert Predictor(model).predict(["green tea"])[0].scores == pytest.approx(best.values[0].tolist(), rel=1e-5)
    doubled = Predictor(replace(loaded, label_vectors=2 * loaded.label_vectors))
    assert doubled.predict(["green tea"])[0].scores == pytest.approx((2 * best.values[0]).tolist(), rel=1e-5)


PROGRAM = """
import json, sys
from topk_train import Predictor
from topk_train.cli.main import main
import topk_train.cli.serve
linear, kitchen, labelled, *text_models = sys.argv[1:]
answers = [Predictor.load(linear, "auto").predict([[0, 3, 1, 2]])[0].labels]
answers += [Predictor.load(folder).predict(["green tea"], explain=True)[0].labels for folder in text_models]
for command in ("predict", "evaluate"):
    sys.argv[1:] = [command, f"model_dir={kitchen}", f"input={labelled}"]
    main()
print(json.dumps([answers, list(sys.modules)]))
"""


def test_answering_imports_no_training_package(kitchen_dir, indexed_dir, tmp_path):
    released = [path.parent for path in RELEASED.rglob("model.json") if '"bag"' in path.read_text()]
    text_models = [folder for folder in released if Predictor.load(folder).input_kind == "text"]
    assert any(Predictor.load(folder).model.second_stage for folder in text_models) and len(text_models) > 1
    arguments = [save_identity_model(tmp_path / "linear"), kitchen_dir, SAMPLES / "kitchen.jsonl", indexed_dir]
    command = [sys.executable, "-c", PROGRAM, *arguments, *text_models]
    answers, modules = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert answers[0] == ["1", "3", "2"] and all(answers)
    assert {"torch", "pytorch_lightning", "numba", "sklearn", "scipy"}.isdisjoint(modules)


def test_a_missing_training_package_is_named_with_the_fix():
    assert "needs torch, which is not installed" in explain(ModuleNotFoundError(name="torch"))
    assert explain(ModuleNotFoundError(name="topk_train.mistyped")) is None
