"""Matches ranked ids against each row's set of ids."""

import numpy as np

from topk_train.ragged import Ragged


def find_hits(top_ids: np.ndarray, truth: Ragged) -> np.ndarray:
    """Mark the predicted labels that are true.

    Args:
        top_ids: Predicted label ids, shape (rows, width). The padding id -1 is never a hit.
        truth: Each row's true label ids.

    Returns:
        A bool array of shape (rows, width).

    >>> find_hits(np.array([[2, 0], [1, -1]]), Ragged.from_lists([[0], []])).tolist()
    [[False, True], [False, False]]
    """
    if top_ids.ndim != 2 or len(top_ids) != len(truth) or top_ids.dtype.kind not in "iu":
        raise ValueError(
            f"top_ids must be integers of shape ({len(truth)}, k), got {top_ids.dtype} of shape {top_ids.shape}"
        )
    # Each (row, id) pair becomes one 64-bit key, so that one set lookup serves all rows.
    row_keys = np.arange(len(truth), dtype=np.int64) << 32
    return np.isin(row_keys[:, None] + top_ids.astype(np.int64), np.repeat(row_keys, truth.lengths) + truth.ids)


def drop_pairs(top_ids: np.ndarray, ignored: Ragged) -> np.ndarray:
    """Remove each row's `ignored` ids from its ranking. Later ids move up, and -1 fills the end.

    >>> drop_pairs(np.array([[0, 1, 2]]), Ragged.from_lists([[0]])).tolist()
    [[1, 2, -1]]
    """
    dropped = find_hits(top_ids, ignored)
    order = np.argsort(dropped, axis=1, kind="stable")
    return np.take_along_axis(np.where(dropped, -1, top_ids), order, axis=1)


def best_without(scores: np.ndarray, ids: np.ndarray, excluded: Ragged, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` scores and ids of each ranking that are not `excluded`. -inf and -1 fill a short one.

    >>> best_without(np.array([[3.0, 2.0, 1.0]]), np.array([[7, 8, 9]]), Ragged.from_lists([[7, 9]]), 2)
    (array([[  2., -inf]]), array([[ 8, -1]]))
    """
    dropped = find_hits(ids, excluded)
    order = np.argsort(dropped, axis=1, kind="stable")[:, :count]
    scores, ids = np.where(dropped, -np.inf, scores), np.where(dropped, -1, ids)
    return np.take_along_axis(scores, order, axis=1), np.take_along_axis(ids, order, axis=1)
