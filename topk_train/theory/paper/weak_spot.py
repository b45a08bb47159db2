"""Why does Lk lose at small α in Figure 2? Changes one thing at a time in the paper's protocol."""

from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from tqdm import tqdm

from topk_train.theory.paper.exact_fit import fit_lk_exactly
from topk_train.theory.paper.figure2 import train_epochs
from topk_train.theory.paper.learner import Learner, to_one_hot
from topk_train.theory.paper.samples import CENTRE, Samples, draw_samples
from topk_train.theory.paper.settings import NUM_LABELS, K, Settings
from topk_train.theory.paper.tables import Table, summarise
from topk_train.theory.topk import argmax_link

UNCHANGED = "paper's protocol"
STEEPNESS = 100.0


def _variants(settings: Settings) -> dict[str, dict[str, Any]]:
    options = settings.weak_spot
    changes: dict[str, dict[str, Any]] = {
        UNCHANGED: {},
        f"gradients × {STEEPNESS:g}": {"loss_scale": STEEPNESS},
        **{f"learning rate {rate:g}": {"learning_rates": [rate]} for rate in options.learning_rates},
        **{f"scores × {scale:g}": {"score_scale": scale} for scale in options.score_scales},
        "one hidden layer": {"hidden_units": options.hidden_units},
    }
    return {name: {"learning_rates": [settings.protocol.learning_rate]} | change for name, change in changes.items()}


def _gradient_norms(learner: Learner, train: Samples) -> dict[str, np.ndarray]:
    """For each seed: the mean norm of a row's gradient in its scores, and the norm of the full gradient."""
    by_score, by_parameter = learner.gradients(train.features, to_one_hot(train.labels))
    return {
        "score_gradient": np.linalg.norm(by_score[0], axis=-2).mean(axis=-1),
        "weight_gradient": np.sqrt(sum((gradient[0] ** 2).sum(axis=(-2, -1)) for gradient in by_parameter)),
    }


def _best_multiple_of_p(train: Samples) -> float:
    """Scores c·p are linear and have no regret for any c > 0. This c gives them the least Lk."""
    return minimize_scalar(lambda c: train.loss("lk", c * train.p).mean(), bounds=(1e-3, 100)).x


def _by_seed(fixed: dict[str, Any], seeds: range, measures: dict[str, np.ndarray]) -> Table:
    return [
        fixed | {"seed": seed} | {name: float(values[index]) for name, values in measures.items()}
        for index, seed in enumerate(seeds)
    ]


def compute(settings: Settings) -> dict[str, Table]:
    protocol, options = settings.protocol, settings.weak_spot
    seeds = range(settings.seed, settings.seed + options.seeds)
    sets = [(options.alpha, seed) for seed in seeds]
    train, test = draw_samples(sets, protocol.train_rows, "train"), draw_samples(sets, protocol.test_rows, "test")
    learners = {
        (variant, loss): Learner(loss, seeds=seeds, **change)
        for variant, change in _variants(settings).items()
        for loss in options.losses
    }

    curves: Table = []
    for epoch in train_epochs(list(learners.values()), train, settings, "weak_spot"):
        if epoch == protocol.epochs or (epoch.bit_count() <= 1 and 2 * epoch <= protocol.epochs):
            for loss in options.losses:
                learner = learners[UNCHANGED, loss]
                measures = {"regret": test.regret(learner.scores(test)[0]), **_gradient_norms(learner, train)}
                curves += _by_seed({"loss": loss, "epoch": epoch}, seeds, measures)

    def judge(variant: str, loss: str, train_scores: np.ndarray, test_scores: np.ndarray) -> Table:
        lists_commonest = np.isin(argmax_link(test_scores, K), CENTRE.argsort()[-2:]).sum(axis=-1) == 2
        measures = {
            "regret": test.regret(test_scores),
            "train_loss": train.loss(loss, train_scores),
            "lists_two_commonest": lists_commonest.mean(axis=-1),
        }
        return _by_seed({"variant": variant, "loss": loss}, seeds, measures)

    runs: Table = []
    for (variant, loss), learner in learners.items():
        runs += judge(variant, loss, learner.scores(train)[0], learner.scores(test)[0])
    problems = tqdm(list(zip(train.p, train.labels, strict=True)), desc="weak_spot, exact fit", unit="seed")
    exact = np.stack([fit_lk_exactly(p, labels, NUM_LABELS, K).weight.T for p, labels in problems])
    runs += judge("exact linear minimiser", "lk", train.p @ exact, test.p @ exact)
    multiple = _best_multiple_of_p(train)
    runs += judge("scores c·p, best c", "lk", multiple * train.p, multiple * test.p)
    return {
        "weak_spot": summarise(runs, ["variant", "loss"], ["regret", "train_loss", "lists_two_commonest"]),
        "weak_spot_runs": runs,
        "weak_spot_curves": summarise(curves, ["loss", "epoch"], ["regret", "score_gradient", "weight_gradient"]),
    }
