"""Figure 1: the top-k risk and regret of each surrogate's exact minimiser, for p ~ Dirichlet(α, α, 1, 1, 1)."""

import numpy as np
from tqdm import tqdm

from topk_train.theory.arguments import PAPER_LOSSES
from topk_train.theory.optima import is_consistent, minimiser
from topk_train.theory.paper.settings import K, Settings
from topk_train.theory.paper.tables import Table, mean_with_interval
from topk_train.theory.topk import bayes_risk, regret


def compute(settings: Settings) -> dict[str, Table]:
    """Return Figure 1's tables by name."""
    rng, rows = np.random.default_rng(settings.seed), []
    for alpha in tqdm(settings.figure1.alphas, desc="figure1", unit="α"):
        p = rng.dirichlet([alpha, alpha, 1, 1, 1], size=settings.figure1.draws)
        least = bayes_risk(p, K)
        for loss in PAPER_LOSSES:
            regrets = regret(minimiser(loss, p, K), p, K)
            rows.append(
                {"alpha": alpha, "loss": loss}
                | mean_with_interval("risk", least + regrets)
                | mean_with_interval("regret", regrets)
                | {"consistent_share": np.mean(is_consistent(loss, p, K))}
            )
    means = [{key: row[key] for key in ("alpha", "loss", "risk", "regret")} for row in rows]
    return {"figure1": means, "figure1_intervals": rows}
