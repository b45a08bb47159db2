from types import SimpleNamespace

import numpy as np

from topk_train.theory.paper.learner import Learner
from topk_train.theory.paper.sample_size import tune
from topk_train.theory.paper.samples import Samples, draw_samples


def test_tuning_follows_the_validation_set_and_not_the_test_set():
    sets, options = [(4, 0), (4, 1)], SimpleNamespace(steps=64, batch_size=100, learning_rates=[1e-6, 0.1])
    train, validation, test = (draw_samples(sets, 500, split) for split in ("train", "validation", "test"))
    # With p reversed, a model looks the worse the more it has learned.
    misleading = Samples((1 - validation.p) / 4, validation.labels, validation.features)

    def chosen(validation):
        return tune(Learner("cross_entropy", options.learning_rates, [0, 1]), train, validation, test, options, seed=0)

    rates, steps, scores = chosen(validation)
    misled_rates, _, misled_scores = chosen(misleading)

    assert rates.tolist() == [0.1, 0.1] and misled_rates.tolist() == [1e-6, 1e-6]
    assert np.isin(steps, [4, 8, 16, 32, 64]).all()
    assert (test.regret(scores) < test.regret(misled_scores) / 2).all()
