"""Loads the compiled kernels ahead of their use, so that compiling them is not taken for slow training."""

import logging
import threading

import torch

from topk_train.kernels.candidates import CandidateRule, find_candidates
from topk_train.kernels.clusters import SIZE_MULTIPLE, score_clusters
from topk_train.kernels.rows import RowGradient, descend

log = logging.getLogger(__name__)

NOTICE_SECONDS = 3


def warm_up(dtype: torch.dtype, with_clusters: bool) -> None:
    """Run each training kernel once on a tiny input of `dtype`. `with_clusters` adds those of the shortlist head."""
    notice = threading.Timer(NOTICE_SECONDS, log.info, ["Preparing the CPU kernels; only the first run compiles them."])
    notice.start()
    try:
        vectors, ids = torch.ones(SIZE_MULTIPLE, SIZE_MULTIPLE, dtype=dtype), torch.arange(SIZE_MULTIPLE)
        for scores in (vectors, vectors.double()):  # Thresholds are always solved in float64.
            find_candidates([(0, scores)], CandidateRule(1))
        descend(vectors.clone(), None, RowGradient(ids, ids, vectors[0], vectors), 0.0, 0.0)
        if with_clusters:
            import faiss  # noqa: F401

            score_clusters(vectors, vectors, ids[None], torch.zeros(SIZE_MULTIPLE, 1, dtype=torch.int64))
    finally:
        notice.cancel()
