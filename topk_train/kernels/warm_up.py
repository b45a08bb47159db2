"""Loads the compiled kernels ahead of their use, so that compiling them is not taken for slow training."""

import logging
import threading

import torch
from torch import Tensor

from topk_train.kernels import runtime
from topk_train.kernels.candidates import CandidateRule, find_candidates
from topk_train.kernels.clusters import SIZE_MULTIPLE, score_clusters
from topk_train.kernels.matmul import LEAST_LABELS, LEAST_PRODUCT, chosen_products, inner_products
from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient, descend

log = logging.getLogger(__name__)

NOTICE_SECONDS = 2


def _warm_up_head(scores: Tensor, labels: Tensor, with_clusters: bool) -> None:
    """Run the kernels from a head's product to its gradient. `scores` is square, with a row for each of `labels`."""
    factor = scores.new_ones(LEAST_LABELS, LEAST_PRODUCT // LEAST_LABELS**2)
    inner_products(factor, factor)
    size, zeros = len(labels), labels.new_zeros(scores.shape)
    true_scores, weights = chosen_products(scores, scores, zeros, 0), scores.double()
    results = (weights.new_empty(size), weights.new_empty(size, 2 * size), labels.new_empty(size, dtype=torch.bool))
    scratch = labels.new_empty(torch.get_num_threads(), size)
    runtime.run("cpu_lk", "solve", scores, scores[0], zeros, weights, true_scores, weights[0], 1.0, scratch, *results)
    entries = labels.new_empty(2, size**2), scores.new_empty(size**2)
    runtime.run("cpu_lk", "list_entries", zeros, weights, scores[0], 0, size, *entries)
    if with_clusters:  # All labels are shared, and form one cluster.
        clusters = (labels[None], labels.new_zeros(size, 1), zeros, labels, zeros[0])
        runtime.run("cpu_shortlist", "select", scores, scores, true_scores, *clusters, 0, (1, 1.0, 1.0))


def warm_up(dtype: torch.dtype, with_clusters: bool) -> None:
    """Run each training kernel once on a tiny table of `dtype`. `with_clusters` adds those of the shortlist head."""
    notice = threading.Timer(NOTICE_SECONDS, log.info, ["Preparing the CPU kernels; only the first run compiles them."])
    notice.start()
    try:
        table, ids = torch.ones(SIZE_MULTIPLE, SIZE_MULTIPLE, dtype=dtype), torch.arange(SIZE_MULTIPLE)
        vectors = table.to(compute_dtype(table), copy=True)
        find_candidates([(0, vectors)], CandidateRule(1))
        descend(table, None, RowGradient(ids, ids, vectors[0], vectors), 0.0, 0.0)
        if runtime.is_compiled(vectors):
            _warm_up_head(vectors, ids, with_clusters)
        if with_clusters:
            score_clusters(vectors, table, ids[None], torch.zeros(SIZE_MULTIPLE, 1, dtype=torch.int64))
    finally:
        notice.cancel()
