"""The examples run, and learn."""

from importlib import import_module
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def importable(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)


def test_own_encoder():
    assert import_module("own_encoder").main() == ["drink", "wood"]


@pytest.mark.parametrize("name", ["torch_dataset", "lightning_module", "hugging_face_trainer"])
def test_recall_is_far_above_guessing(name):
    assert import_module(name).main() > 0.9
