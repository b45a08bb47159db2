import math

import numpy as np
import pytest

from topk_train.reports.comparison.search import best_point, open_axes, search
from topk_train.reports.comparison.space import Axis, settings_at, usable_axes


def bowl(*top):
    return lambda trial, point: -sum((place - best) ** 2 for place, best in zip(point, top, strict=True))


@pytest.mark.parametrize("top", [(5.0,), (-5.0,)])
def test_it_walks_on_while_the_best_is_at_an_edge(top):
    assert open_axes(search(bowl(*top), 1, 4)) == [0]
    scores = search(bowl(*top), 1, 8)
    assert best_point(scores) == top and open_axes(scores) == []


def test_six_trials_find_the_top_of_a_bowl_near_the_defaults():
    for top in np.random.default_rng(0).uniform(-0.5, 0.5, (50, 2)):
        assert best_point(search(bowl(*top), 2, 6)) == pytest.approx(tuple(top), abs=1 / 16)


def test_it_follows_a_slanted_valley():
    scores = search(lambda trial, point: -2 * (point[0] - point[1]) ** 2 - (point[0] + point[1] - 4) ** 2, 2, 25)
    assert best_point(scores) == pytest.approx((2, 2), abs=0.2)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_budget_is_spent_on_distinct_points_and_a_larger_one_extends_it(axes):
    noise = np.random.default_rng(axes).random(12)
    longest = list(search(lambda trial, point: noise[trial], axes, 12))
    assert len(longest) == 12 and longest[0] == (0,) * axes
    for trials in range(1, 12):
        assert list(search(lambda trial, point: noise[trial], axes, trials)) == longest[:trials]


def test_it_retreats_from_divergence():
    scores = search(lambda trial, point: -math.inf if point[0] > -3.5 else point[0], 2, 12)
    assert best_point(scores)[0] == -3.5 and len(scores) == 12


def test_a_tie_keeps_the_defaults_and_a_flat_search_ends():
    scores = search(lambda trial, point: 1.0, 2, 10_000)
    assert best_point(scores) == (0, 0) and len(scores) < 50


@pytest.mark.parametrize("value", [1.0, -math.inf])
def test_without_axes_there_is_one_trial(value):
    assert search(lambda trial, point: value, 0, 5) == {(): value}


def test_only_free_positive_keys_move():
    axes = [Axis("rate", ("a", "held"), 2), Axis("zero", ("zero",), 2), Axis("absent", ("absent",), 2)]
    start = {"a": 0.12345, "held": 1.0, "zero": 0.0}
    usable = usable_axes(axes, start, {"held"})
    assert [settings_at((steps,), usable, start) for steps in (0, 1)] == [{"a": 0.12345}, {"a": 0.247}]
