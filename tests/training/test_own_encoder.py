"""An encoder from outside the package trains, resumes, saves and serves."""

import json
import pickle
import sys

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from fastapi.testclient import TestClient
from torch import nn

from tests.runs import TINY, run
from topk_train import Predictor, TrainConfig, fit, from_arrays
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.errors import UserError
from topk_train.models.bags import embed_bags
from topk_train.models.encoder import Encoder
from topk_train.models.table import Table
from topk_train.server.app import create_app

DATA = load_synthetic(30, 201, 40, 40, 8)  # Batches of 20 leave a last one of one row.
ROWS = DATA.test.features.dense
CONFIG = TrainConfig.from_options({"k": 2, "trainer.max_epochs": 2, "data.batch_size": 20})


class Tower(nn.Module):
    def __init__(self, num_features, width=12, scale=1.0):
        super().__init__()
        self.num_features, self.width, self.scale = num_features, width, scale
        self.layers = nn.Sequential(nn.Linear(num_features, width), nn.BatchNorm1d(width), nn.Dropout(0.2))

    def forward(self, rows):
        return self.scale * self.layers(rows)


class Misleading(Tower):
    """Its attribute `scale` is not its argument `scale`."""

    def __init__(self, num_features, scale):
        super().__init__(num_features, scale=2 * scale)


class Words(Encoder):
    def __init__(self, num_features, dim=8):
        super().__init__(num_features=num_features, dim=dim)
        self.dim, self.table = dim, Table(torch.randn(num_features, dim))

    def forward(self, inputs):
        return embed_bags(self.table, inputs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    run(folder, *TINY, f"+model._target_={__name__}.Tower", "+model.width=7", save_model=True)
    return folder / "model"


def test_a_target_is_served_once_its_package_is_allowed(saved):
    with pytest.raises(UserError, match=r"would run that code.*allow_imports=\['tests'\]"):
        Predictor.load(saved)
    predictor = Predictor.load(saved, allow_imports=["tests"])
    assert predictor.model.encoder.dim == 7
    with TestClient(create_app(predictor)) as client:
        served = client.post("/v1/predict", json={"inputs": [[0.5] * 16]}).json()["predictions"]
    assert served == [Predictor.load(saved, encoder=Tower(16, 7)).predict([[0.5] * 16])[0].to_json()]


@pytest.mark.parametrize("target", ["planted.Net", "testsuite.Net", f"{__name__}.json.loads"])
def test_a_folder_cannot_lead_to_code_that_was_not_allowed(target, saved, tmp_path, monkeypatch):
    Predictor.load(saved, allow_imports=True).save(folder := tmp_path / "model")
    (tmp_path / "planted.py").write_text("Net = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    manifest = json.loads((folder / "model.json").read_text())
    manifest["encoder"]["target"] = target
    (folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="would run that code"):
        Predictor.load(folder, allow_imports=["tests"])
    assert "planted" not in sys.modules


def test_a_module_is_copied_trained_and_remade_from_its_attributes(tmp_path):
    module = Tower(8, scale=0.5)
    start = module.layers[0].weight.clone()
    model = fit(CONFIG, DATA, encoder=module)
    assert module.layers[0].weight.equal(start)
    assert not model.predictor.model.encoder.module.layers[0].weight.equal(start)
    model.save(tmp_path)
    for other in (Predictor.load(tmp_path, allow_imports="tests"), pickle.loads(pickle.dumps(model))):
        assert other.predict(ROWS) == model.predict(ROWS)


@pytest.mark.parametrize("make", [lambda: Misleading(8, 0.5), lambda: nn.Sequential(nn.Linear(8, 5), nn.Tanh())])
def test_a_module_that_cannot_be_remade_for_certain_is_asked_for(make, tmp_path):
    (model := fit(CONFIG, DATA, encoder=make())).save(tmp_path)
    with pytest.raises(UserError, match="pass a module like it"):
        Predictor.load(tmp_path, allow_imports=True)
    assert Predictor.load(tmp_path, encoder=make).predict(ROWS) == model.predict(ROWS)


def test_a_module_resumes_exactly_and_another_is_refused(tmp_path):
    def crash(trainer, module, *_):
        assert module.step < 15

    module, stopped = Tower(8), CONFIG.with_options({"output_dir": tmp_path, "resume": "auto"})
    with pytest.raises(AssertionError):
        fit(stopped, DATA, encoder=module, callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=crash)])
    with pytest.raises(UserError, match="encoder's layers was"):
        fit(stopped, DATA, encoder=Tower(8, width=5))
    assert fit(stopped, DATA, encoder=Tower(8)).predict(ROWS) == fit(CONFIG, DATA, encoder=module).predict(ROWS)


def test_a_subclass_of_encoder_gets_row_updates_and_can_be_continued(tmp_path):
    data = from_arrays(["green tea", "black ink", "oak desk"] * 20, ["drink", "pen", "wood"] * 20)
    config = CONFIG.with_options({"k": 1, "model._target_": f"{__name__}.Words", "model.dim": 4, "head.init": "random"})
    (first := fit(config, data)).save(tmp_path)
    second = fit(config.with_options({"init_from": tmp_path}), data)
    before, after = (model.predictor.model.encoder.module.table.weight for model in (first, second))
    assert before.shape == (data.num_features, 4) and not np.array_equal(before, after)
    assert np.allclose(before, after, atol=0.5)


@pytest.mark.parametrize(
    ("encoder", "options", "message"),
    [
        (nn.Linear(5, 4), {}, r"fails on this dense data of 8 features, for which it needs forward\(x\)"),
        (nn.Flatten(0), {}, r"must return a \(rows, dim\) tensor"),
        (nn.Linear(8, 4), {"model.dim": 4}, "model.dim has no effect"),
        (None, {"model._target_": f"{__name__}.Tower", "model.depth": 2}, "no option model.depth"),
        (None, {"model._target_": f"{__name__}.Misleading"}, "missing a required argument: 'scale'"),
        (None, {"model._target_": "builtins.object"}, "must be a torch.nn.Module"),
    ],
)
def test_an_unfit_encoder_gets_a_message(encoder, options, message):
    with pytest.raises(UserError, match=message):
        fit(CONFIG.with_options(options), DATA, encoder=encoder)
