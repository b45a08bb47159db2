"""Figure 2: linear models trained on x = p, for p ~ Dirichlet(α·centre)."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product

from tqdm import trange

from topk_train.theory.paper.learner import Learner, shuffled_batches
from topk_train.theory.paper.samples import Samples, draw_samples
from topk_train.theory.paper.settings import Settings
from topk_train.theory.paper.tables import Table, summarise


def train_epochs(learners: Sequence[Learner], data: Samples, settings: Settings, title: str) -> Iterator[int]:
    """Train all learners on the same batches by the paper's protocol. Yields the count of epochs done, from 0."""
    protocol = settings.protocol
    batches = shuffled_batches(data, protocol.batch_size, settings.seed)
    yield 0
    for epoch in trange(1, protocol.epochs + 1, desc=title, unit="epoch", mininterval=1):
        for batch in islice(batches, math.ceil(protocol.train_rows / protocol.batch_size)):
            for learner in learners:
                learner.step(*batch)
        yield epoch


def compute(settings: Settings) -> dict[str, Table]:
    """Return Figure 2's tables by name: the means over seeds, and each run."""
    protocol, options = settings.protocol, settings.figure2
    sets = list(product(options.alphas, range(settings.seed, settings.seed + options.seeds)))
    learners = [Learner(loss, [protocol.learning_rate], [seed for _, seed in sets]) for loss in options.losses]
    for _ in train_epochs(learners, draw_samples(sets, protocol.train_rows, "train"), settings, "figure2"):
        pass

    test, runs = draw_samples(sets, protocol.test_rows, "test"), []
    for learner in learners:
        scores = learner.scores(test)[0]
        for (alpha, seed), error, regret in zip(sets, test.error(scores), test.regret(scores), strict=True):
            runs.append({"alpha": alpha, "loss": learner.loss, "seed": seed, "error": error, "regret": regret})
    return {"figure2": summarise(runs, ["alpha", "loss"], ["error", "regret"]), "figure2_runs": runs}
