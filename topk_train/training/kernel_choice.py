"""The rule behind `trainer.kernels=auto` on a CPU."""

from topk_train.kernels.runtime import Choice
from topk_train.training.defaults import Statistics

# Loading numba and its kernels takes about a second, or five the first time. Plain torch loses about that second, over
# a run of the usual length, when an epoch has this many scores.
SCORES_THAT_REPAY_NUMBA = 6_000_000
SCORES_PER_FEATURE = 150  # Updating the vector of one of a row's features costs plain torch as much as so many scores.


def cpu_kernels(data: Statistics) -> Choice:
    """Choose numba if the job is large enough to repay loading it, and otherwise torch.

    The two differ in their last bits. So the rule looks at neither the length of the run nor numba's cache, and a run
    that is resumed, extended or repeated elsewhere gets the same kernels.
    """
    features_per_row = 0 if data.kind in ("dense", "image", "tensor") else data.features_per_row
    scores_per_epoch = data.rows * (data.labels + SCORES_PER_FEATURE * features_per_row)
    return "numba" if scores_per_epoch >= SCORES_THAT_REPAY_NUMBA else "torch"
