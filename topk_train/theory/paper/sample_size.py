"""Top-k regret against training rows and against surrogate regret, with the same tuning for every loss."""

from itertools import product

import numpy as np
from tqdm import tqdm

from topk_train.theory.paper.learner import Learner, shuffled_batches
from topk_train.theory.paper.samples import Samples, draw_samples
from topk_train.theory.paper.settings import K, SampleSize, Settings
from topk_train.theory.paper.tables import Table, summarise
from topk_train.theory.surrogates import surrogate_regret

CHECKPOINTS = 5  # After 1/16, 1/8, 1/4, 1/2 and all of the steps.


def tune(
    learner: Learner, train: Samples, validation: Samples, test: Samples, options: SampleSize, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each data set: the learning rate and the step with the least validation regret, and the test scores there."""
    stops = sorted({max(options.steps >> halvings, 1) for halvings in range(CHECKPOINTS)})
    batches, regrets, test_scores = shuffled_batches(train, options.batch_size, seed), [], []
    for step in range(options.steps):
        # The rate falls to 0, or the noise of the last steps would hide what more rows gain.
        learner.step(*next(batches), rate_factor=1 - step / options.steps)
        if step + 1 in stops:
            regrets.append(validation.regret(learner.scores(validation)))
            test_scores.append(learner.scores(test))
    stop, rate = np.divmod(np.concatenate(regrets).argmin(axis=0), len(options.learning_rates))
    chosen = np.stack(test_scores)[stop, rate, np.arange(len(stop))]
    return np.array(options.learning_rates)[rate], np.array(stops)[stop], chosen


def compute(settings: Settings) -> dict[str, Table]:
    options = settings.sample_size
    sets = list(product(options.alphas, range(settings.seed, settings.seed + options.seeds)))
    validation = draw_samples(sets, options.held_out_rows, "validation", standardise=True)
    test = draw_samples(sets, options.held_out_rows, "test", standardise=True)
    trains = {rows: draw_samples(sets, rows, "train", standardise=True) for rows in options.train_rows}
    hidden_units = {"linear": 0, "mlp": options.hidden_units}

    runs: Table = []
    trials = list(product(options.train_rows, options.losses, hidden_units))
    for rows, loss, model in tqdm(trials, desc="sample_size", unit="trial", mininterval=1):
        learner = Learner(loss, options.learning_rates, [seed for _, seed in sets], hidden_units[model])
        rates, steps, scores = tune(learner, trains[rows], validation, test, options, settings.seed)
        regrets, excesses = test.regret(scores), surrogate_regret(loss, scores, test.p, K).mean(axis=-1)
        for index, (alpha, seed) in enumerate(sets):
            runs.append(
                {"alpha": alpha, "model": model, "loss": loss, "train_rows": rows, "seed": seed}
                | {"learning_rate": rates[index], "steps": steps[index]}
                | {"regret": regrets[index], "surrogate_regret": excesses[index]}
            )
    summary = summarise(runs, ["alpha", "model", "loss", "train_rows"], ["regret", "surrogate_regret"])
    return {"sample_size": summary, "sample_size_runs": runs}
