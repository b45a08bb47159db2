"""Loads the compiled kernels ahead of their use, so that compiling them is not taken for slow training."""

import logging
import threading

import torch

from topk_train.kernels.candidates import CandidateRule, find_candidates
from topk_train.kernels.clusters import SIZE_MULTIPLE, score_clusters
from topk_train.kernels.precision import compute_dtype
from topk_train.kernels.rows import RowGradient, descend

log = logging.getLogger(__name__)

NOTICE_SECONDS = 2


def warm_up(dtype: torch.dtype, with_clusters: bool) -> None:
    """Run each training kernel once on a tiny table of `dtype`. `with_clusters` adds those of the shortlist head."""
    notice = threading.Timer(NOTICE_SECONDS, log.info, ["Preparing the CPU kernels; only the first run compiles them."])
    notice.start()
    try:
        table, ids = torch.ones(SIZE_MULTIPLE, SIZE_MULTIPLE, dtype=dtype), torch.arange(SIZE_MULTIPLE)
        vectors = table.to(compute_dtype(table), copy=True)
        find_candidates([(0, vectors)], CandidateRule(1))
        descend(table, None, RowGradient(ids, ids, vectors[0], vectors), 0.0, 0.0)
        if with_clusters:
            score_clusters(vectors, table, ids[None], torch.zeros(SIZE_MULTIPLE, 1, dtype=torch.int64))
    finally:
        notice.cancel()
