"""The NumPy training loop against torch, autograd and the losses that real training uses."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from topk_train import losses, theory
from topk_train.theory.arguments import LOSSES
from topk_train.theory.paper.gradients import score_gradient
from topk_train.theory.paper.learner import Learner, shuffled_batches
from topk_train.theory.paper.samples import CENTRE, draw_samples


def torch_loss(name, k):
    return {
        "l2": partial(losses.l2_hinge_loss, k=k),
        "l3": partial(losses.l3_hinge_loss, k=k),
        "l4": partial(losses.l4_hinge_loss, k=k),
        "lk": partial(losses.lk_loss, k=k),
        "lk_smooth": partial(losses.lk_loss, k=k, smoothing=1.0, smoother="entropy"),
        "lk_sparse": partial(losses.lk_loss, k=k, smoothing=1.0, smoother="quadratic"),
        "lk_ranked": partial(losses.surrogate_loss, losses.ranked_lk(k)),
        "cross_entropy": losses.cross_entropy_loss,
        "bce": losses.bce_loss,
    }[name]


@pytest.mark.parametrize(("n", "k"), [(5, 3), (4, 1), (7, 6)])
@pytest.mark.parametrize("name", LOSSES)
def test_values_and_gradients_match_the_training_losses(name, n, k):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(300, n)) * np.geomspace(0.05, 4, 300)[:, None], rng.integers(n, size=300)
    tensor = torch.tensor(scores, requires_grad=True)
    values = torch_loss(name, k)(tensor, torch.tensor(labels), reduction="none")
    values.sum().backward()

    np.testing.assert_allclose(theory.surrogate_loss(name, scores, k)[range(300), labels], values.detach(), atol=1e-6)
    np.testing.assert_allclose(score_gradient(name, scores.T, np.eye(n)[labels].T, k).T, tensor.grad, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_gradient_at_ties_is_a_subgradient(name):
    rng = np.random.default_rng(0)
    scores, one_hot = rng.integers(4, size=(2000, 5)) / 2, np.eye(5)[rng.integers(5, size=2000)]
    step = rng.normal(0, 0.05, size=scores.shape)
    rise = ((theory.surrogate_loss(name, scores + step, 3) - theory.surrogate_loss(name, scores, 3)) * one_hot).sum(1)

    assert (rise >= (score_gradient(name, scores.T, one_hot.T, 3).T * step).sum(axis=1) - 1e-12).all()


@pytest.mark.parametrize("hidden_units", [0, 8])
def test_one_of_the_batched_models_follows_torch_adam(hidden_units):
    data = draw_samples([(1, 0), (8, 1)], 100, "train")
    learner = Learner("lk_smooth", [0.3, 0.01], seeds=[0, 1], hidden_units=hidden_units, score_scale=2.0)
    parameters = [torch.tensor(parameter[1, 1], requires_grad=True) for parameter in learner.parameters]
    optimiser = torch.optim.Adam(parameters, lr=0.01)

    def model(features):
        *first, weight, bias = parameters
        hidden = torch.tensor(features[1])
        return 2 * (weight @ ((first[0] @ hidden + first[1]).relu() if first else hidden) + bias).T

    for features, one_hot in islice(shuffled_batches(data, 40, seed=0), 20):
        learner.step(features, one_hot)
        optimiser.zero_grad()
        torch_loss("lk_smooth", 3)(model(features), torch.tensor(one_hot[:, 0, 1].argmax(axis=0))).backward()
        optimiser.step()

    np.testing.assert_allclose(learner.scores(data)[1, 1], model(data.features).detach(), atol=1e-4)


def test_an_epoch_shows_each_row_once_with_its_own_label():
    data = draw_samples([(8, 0)], 100, "train")
    batches = list(islice(shuffled_batches(data, 40, seed=0), 3))
    seen = [row for x, one_hot in batches for row in zip(x[0, 0], one_hot[:, 0, 0].argmax(axis=0), strict=True)]

    assert sorted(seen) == sorted(zip(data.features[0, 0], data.labels[0], strict=True))


def test_labels_follow_p_and_splits_differ():
    train, test = (draw_samples([(1, 0)], 20_000, split, standardise=True) for split in ("train", "test"))

    assert np.bincount(train.labels[0]) / 20_000 == pytest.approx(CENTRE, abs=0.01)
    assert train.error(train.p) == pytest.approx(theory.bayes_risk(train.p, 3).mean(), abs=0.003)
    assert train.features[0].std(axis=1) == pytest.approx(1, abs=0.03)
    assert not np.allclose(train.p, test.p)
