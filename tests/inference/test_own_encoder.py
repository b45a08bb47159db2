"""Loading a model imports the code that its folder names only when the caller allows it."""

import json
import sys

import numpy as np
import pytest
import torch

from tests.cli.in_process import run_command
from tests.inference.sample_models import save, save_identity_model
from topk_train import Predictor
from topk_train.data.featurizers.tensor import TensorFeaturizer
from topk_train.errors import UserError
from topk_train.models.encoder import build_encoder

CODE = """
from torch import nn

def make_encoder(dim=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(4, dim))
"""
ROWS = np.arange(8.0).reshape(2, 2, 2)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A model whose encoder comes from the module `own_nets`, which is not imported yet; and its answers."""
    (tmp_path / "own_nets.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    sizes = {"dim": 3, "data": "tensor", "num_features": 2}
    spec = {"kind": "external", "target": "own_nets.make_encoder", "arguments": {}, **sizes}
    encoder = build_encoder(spec, allow_imports=True)
    folder = save(tmp_path / "model", encoder, TensorFeaturizer((2, 2), "float32"), torch.randn(9, 3))
    answers = Predictor.load(folder, allow_imports=True).predict(ROWS)
    del sys.modules["own_nets"]
    yield folder, answers
    sys.modules.pop("own_nets", None)


def test_nothing_is_imported_without_leave(saved):
    folder, answers = saved
    for allowed in ((), False, ["own"], ["torch"]):
        with pytest.raises(UserError, match="allow_imports"):
            Predictor.load(folder, allow_imports=allowed)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3))
    weight = module[1].weight.clone()
    assert Predictor.load(folder, encoder=module).predict(ROWS) == answers
    assert "own_nets" not in sys.modules and torch.equal(module[1].weight, weight)

    predictor = Predictor.load(folder, allow_imports=["own_nets"])
    assert predictor.input_kind == "tensor"
    assert predictor.predict(ROWS.tolist()) == predictor.predict(torch.tensor(ROWS)) == answers


def test_a_wrong_encoder_is_not_called_damage(saved, tmp_path):
    for folder, options, message in [
        (saved[0], {"encoder": torch.nn.Linear(4, 3)}, "cannot rebuild your encoder"),
        (saved[0], {"encoder": "own_nets.make_encoder"}, "encoder must be a torch.nn.Module"),
        (saved[0], {"allow_imports": 1}, "list of package names"),
        (save_identity_model(tmp_path / "plain"), {"encoder": torch.nn.Linear(4, 4)}, "built-in encoder"),
    ]:
        with pytest.raises(UserError, match=message):
            Predictor.load(folder, **options)


def test_the_commands_take_both_options(tmp_path, saved, capsys):
    encoder = Predictor.load(saved[0], allow_imports=True).model.encoder
    del sys.modules["own_nets"]
    folder = save(tmp_path / "flat", encoder, TensorFeaturizer((4,), "float32"), torch.eye(3))
    (tmp_path / "rows.jsonl").write_text('{"embedding": [1, 2, 3, 4], "labels": [1]}\n')
    files = {"model_dir": folder, "input": tmp_path / "rows.jsonl"}
    for command, options in [("predict", files), ("evaluate", files), ("serve", {"model_dir": folder, "port": 0})]:
        with pytest.raises(SystemExit, match="allow_imports"):
            run_command(command, **options)
    with pytest.raises(SystemExit, match="cannot import encoder=absent.make"):
        run_command("predict", **files, encoder="absent.make")
    assert "own_nets" not in sys.modules

    run_command("predict", **files, allow_imports="[own_nets]")
    assert len(json.loads(capsys.readouterr().out)["labels"]) == 3
    run_command("evaluate", **files, encoder="own_nets.make_encoder")
    assert json.loads(capsys.readouterr().out)["test/r@3"] == 1
