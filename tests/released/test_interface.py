"""A program written against a release keeps working. scripts/list_interface.py wrote each list; never edit one."""

import inspect
import pkgutil
from pathlib import Path

import pytest
from hydra.utils import get_object
from omegaconf import OmegaConf

from tests.inference.sample_models import save_identity_model
from topk_train import Predictor
from topk_train.cli.main import CONF
from topk_train.server.app import create_app

LINES = [line.split() for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines()]


def released(kind):
    found = [line[1:] for line in LINES if line[0] == kind]
    assert found
    return found


def broken_call(path, *parameters):
    """Why a call that was valid would now fail, or None. Every argument is tried by position, and then by name."""
    try:
        now = inspect.signature(pkgutil.resolve_name(path))
        star = next((place for place, name in enumerate(parameters) if name.startswith("*")), len(parameters))
        by_position = [name.rstrip("=") for name in parameters[:star]]
        named = [name for name in parameters if not name.startswith("*")]
        keywords = {name.rstrip("="): 0 for name in parameters[star:] if not name.startswith("*")}
        bound = now.bind(*by_position, **keywords).arguments
        if renamed := [name for name in by_position if bound.get(name) != name]:
            return f"{path}: {renamed} have moved, or have other names"
        required = [name for name in named if not name.endswith("=")]
        now.bind(
            *(name for name in by_position if name in required), **{name: 0 for name in keywords if name in required}
        )
    except (ImportError, AttributeError, TypeError) as error:
        return f"{path}: {error}"
    return None


def test_released_functions_and_classes_take_the_same_calls():
    assert list(filter(None, (broken_call(*line) for line in released("call")))) == []


@pytest.mark.parametrize("old", ["weight hidden k", "hidden weight k * gone=", "hidden"])
def test_the_check_sees_a_break(old):
    assert broken_call("topk_train:linear_topk", "hidden", "weight", "k") is None
    assert broken_call("topk_train:linear_topk", *old.split())


def test_released_names_and_targets_resolve():
    assert all(pkgutil.resolve_name(path) is not None for (path,) in released("name"))
    assert all(callable(get_object(target)) for (target,) in released("target"))


def test_an_old_path_gives_the_same_object():
    from topk_train.serving import predictor

    from topk_train.losses.surrogate import Targets, Truth

    assert predictor.Predictor is Predictor and Truth is Targets


def test_released_configs_keep_their_keys():
    assert all((CONF / file).is_file() for (file,) in released("file"))
    for file, key in released("key"):
        node = OmegaConf.to_container(OmegaConf.load(CONF / file))
        for part in key.split("."):
            assert part in node, f"{file} has lost {key}"
            node = node[part]


def test_released_routes_are_served(tmp_path):
    app = create_app(Predictor.load(save_identity_model(tmp_path / "model")))
    assert {route for (route,) in released("route")} <= {route.path for route in app.routes}
