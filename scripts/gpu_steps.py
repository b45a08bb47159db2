"""The steps that check_gpu.py times. Each function takes the label table, and returns a step over a batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient
from topk_train.losses import Lk
from topk_train.losses.surrogate import Targets
from topk_train.models.heads.exact import Head
from topk_train.models.heads.shortlist import ShortlistHead
from topk_train.parallel.ranks import ALONE
from topk_train.parallel.tally import Tally
from topk_train.training.defaults import shortlist_settings
from topk_train.training.table_optimizer import TableRule

Step = Callable[[Tensor, Tensor], object]  # It gets (batch, dim) vectors and their labels.

PRODUCT_TILE_LABELS = 2**17
SAMPLED_LABELS = 8192
MOST_CLUSTERED_LABELS = 10**7  # Clustering more would take much of the script's time.


def bare_product(weight: Tensor) -> Step:
    """Only the scores, a tile at a time. No exact step can be faster."""

    def step(hidden: Tensor, target: Tensor) -> None:
        for tile in weight.split(PRODUCT_TILE_LABELS):
            hidden.detach() @ tile.T

    return step


def lk(weight: Tensor, *, shortlist: bool = False) -> Step:
    """The loss, its backward pass, the one wait for the host, and Adagrad. A shortlist's upkeep is left out."""
    head, rule, loss = Head(weight, len(weight)), TableRule("adagrad", 1e-3), Lk(5)
    if shortlist:
        if len(weight) > MOST_CLUSTERED_LABELS:
            raise NotImplementedError("too slow to cluster here")
        options = shortlist_settings(len(weight), 1, 5, 1024) | {"min_support_found": 0.0, "audit_every": 10**9}
        head = ShortlistHead(weight, len(weight), **options)
        head.prepare(0)
    state, tally = rule.new_state(weight), Tally(ALONE, weight.device, may_wait=weight.is_cpu)
    steps = iter(range(10**9))

    def step(hidden: Tensor, target: Tensor) -> None:
        truth = Targets(target[:, None], target.new_ones((len(target), 1), dtype=torch.float64))
        losses, outcome = head(loss, hidden, truth, tally=tally)
        losses.to(compute_dtype(weight)).mean().backward()
        unsolved = tally.read([0 if outcome.unsolved is None else outcome.unsolved])
        tally.settle()
        head.conclude()
        assert not unsolved.values.any(), "a row needed more than its candidates, so this step was not exact"
        rule.apply(weight, state, RowGradient.join([head.table.pending.pop()]), 1.0, next(steps))

    return step


def dense_cross_entropy(weight: Tensor, *, is_chunked: bool = False) -> Step:
    """Softmax over all labels with fused AdamW; with `is_chunked`, by torch's `linear_cross_entropy`."""
    if is_chunked and not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise NotImplementedError(f"not in torch {torch.__version__}")
    optimizer = torch.optim.AdamW([weight.requires_grad_()], fused=True)

    def step(hidden: Tensor, target: Tensor) -> None:
        if is_chunked:
            functional.linear_cross_entropy(
                hidden, weight, target, options=torch.nn.LinearCrossEntropyOptions()
            ).backward()
        else:
            functional.cross_entropy(hidden @ weight.T, target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def sampled_softmax(weight: Tensor) -> Step:
    """Softmax over the batch's true labels and uniform negatives, with SparseAdam."""
    optimizer = torch.optim.SparseAdam([weight.requires_grad_()])

    def step(hidden: Tensor, target: Tensor) -> None:
        negatives = torch.randint(len(weight), (min(SAMPLED_LABELS, len(weight)),), device=weight.device)
        vectors = functional.embedding(torch.cat([target, negatives]), weight, sparse=True)
        functional.cross_entropy(hidden @ vectors.T, torch.arange(len(target), device=weight.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


# The others are compared with the first. The baselines get bfloat16 throughout, which is their fastest.
STEPS: dict[str, tuple[Callable[[Tensor], Step], torch.dtype]] = {
    "bare product": (bare_product, torch.bfloat16),
    "exact Lk": (lk, torch.bfloat16),
    "exact Lk, float32 with TF32": (lk, torch.float32),
    "shortlist Lk": (partial(lk, shortlist=True), torch.bfloat16),
    "dense cross-entropy": (dense_cross_entropy, torch.bfloat16),
    "linear_cross_entropy": (partial(dense_cross_entropy, is_chunked=True), torch.bfloat16),
    "sampled softmax": (sampled_softmax, torch.bfloat16),
}
