"""The one path from encoded rows to their best labels. Predictions, the server and `evaluate` all take it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from topk_train.inference.calibration import Calibration
from topk_train.inference.encoded_rows import content_of
from topk_train.inference.query import Query
from topk_train.inference.saved_model import SavedModel
from topk_train.inference.second_stage import RowRanking
from topk_train.ragged import Ragged

ROWS_PER_PASS = 256
L4_LINK_MARGIN = 0.5


class BestLabels(NamedTuple):
    """One row's answer, by label id, best first. `Prediction` describes the fields."""

    ids: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray | None = None
    blind: bool = False


def blind_rows(model: SavedModel, hidden: np.ndarray) -> np.ndarray:
    """For each encoded row, whether it had no word or feature that the model knows."""
    hidden = np.asarray(hidden)
    return hidden[:, -1] != 0 if model.row_encoder.marks_blind_rows else np.count_nonzero(hidden, axis=1) == 0


def rerank(model: SavedModel, hidden: np.ndarray, *, exact: bool) -> list[RowRanking] | None:
    """The second stage's ranking of each encoded row, or None if the first stage must answer."""
    content = content_of(hidden)
    if model.second_stage is None or content is None:
        return None
    return model.second_stage.rank(model.index, model.label_counts, np.asarray(hidden), content, exact=exact)


def best_labels(model: SavedModel, hidden: np.ndarray, query: Query) -> list[BestLabels]:
    """The answer for each row that `Predictor.encode` returned."""
    query = query.for_rows(len(hidden), content_of(hidden))
    # L4's link is about the scores that L4 was trained on, which are the first stage's.
    rankings = None if query.variable_size else rerank(model, hidden, exact=query.exact)
    if rankings is None:
        # A recommender's probabilities were fitted to rankings without the seen items.
        content, leaves_out_seen = content_of(hidden), not getattr(model.featurizer, "allow_repeats", True)
        return _by_first_stage(model, np.asarray(hidden), query, content.bags if content and leaves_out_seen else None)
    assert model.second_stage is not None
    answers = []
    for row, ranking in enumerate(rankings):
        scores, ids = ranking.best(query.k, query.excluded_in(row), query.allowed_in(row))
        if ranking.is_blind and model.row_encoder.marks_blind_rows:
            answers.append(_blind_answer(scores, ids, query))
        else:
            calibration = model.calibration if ranking.is_blind else model.second_stage.calibration
            answers.append(_confident_answer(scores, ids, ranking.scores, query, calibration))
    return answers


def _by_first_stage(model: SavedModel, hidden: np.ndarray, query: Query, seen: Ragged | None) -> list[BestLabels]:
    index, calibration = model.index, model.calibration
    # Probabilities and L4's link compare a score with the best over all labels, whatever the query leaves out.
    reference_depth = calibration.depth if calibration and query.probabilities else 0
    if query.variable_size:
        reference_depth = max(reference_depth, query.k + 1)

    is_blind = blind_rows(model, hidden) & model.row_encoder.marks_blind_rows
    answers: dict[int, BestLabels] = {}
    for width, rows in _search_passes(query, len(hidden), is_exact=query.exact or index.codes is None):
        if query.allowed is None or reference_depth:
            queries = hidden if len(rows) == len(hidden) else hidden[rows]
            depth = reference_depth + (int(seen.lengths[rows].max()) if seen and reference_depth else 0)
            top_scores, top_ids = index.search_checked(queries, width, at_least=depth, exact=query.exact)
        for place, row in enumerate(rows):
            excluded, allowed = query.excluded_in(row), query.allowed_in(row)
            if allowed is not None:
                candidates = allowed if excluded is None else np.setdiff1d(allowed, excluded, assume_unique=True)
                scores, ids = index.rank(hidden[row], candidates, query.k)
            elif excluded is not None:
                kept = np.flatnonzero(~np.isin(top_ids[place], excluded))[: query.k]
                scores, ids = top_scores[place, kept], top_ids[place, kept]
            else:
                scores, ids = top_scores[place, : query.k], top_ids[place, : query.k]
            if is_blind[row]:
                answers[row] = _blind_answer(scores, ids, query)
            elif reference_depth:
                reference = top_scores[place]
                if seen:  # The lowest score fills up, for a user who has seen nearly every item.
                    unseen = reference[~np.isin(top_ids[place], seen.row(row))]
                    reference = np.append(unseen, np.full(reference_depth, reference[-1]))
                answers[row] = _confident_answer(scores, ids, reference, query, calibration)
            else:
                answers[row] = BestLabels(ids, scores)
    return [answers[row] for row in range(len(hidden))]


def _blind_answer(shares: np.ndarray, ids: np.ndarray, query: Query) -> BestLabels:
    """With no evidence, a label's probability is its share of the training rows, which is its score."""
    kept = shares >= (query.threshold or 0)
    return BestLabels(ids[kept], shares[kept], shares[kept] if query.probabilities else None, blind=True)


def _confident_answer(
    scores: np.ndarray, ids: np.ndarray, top_scores: np.ndarray, query: Query, calibration: Calibration | None
) -> BestLabels:
    """A row's answer with its probabilities, less the labels that fail the threshold or L4's link."""
    if query.variable_size:
        kept = scores > top_scores[min(query.k, len(top_scores) - 1)] + L4_LINK_MARGIN
        scores, ids = scores[kept], ids[kept]
    if not query.probabilities or calibration is None:
        return BestLabels(ids, scores)
    probabilities = calibration.probabilities(scores, top_scores)
    kept = probabilities >= (query.threshold or 0)
    return BestLabels(ids[kept], scores[kept], probabilities[kept])


def _search_passes(query: Query, num_rows: int, *, is_exact: bool) -> list[tuple[int, list[int]]]:
    """Groups of rows to search together, each with the number of labels to find.

    The index works harder for a wider search. Rows are therefore grouped by their own width, so that an answer never
    depends on what other rows exclude. Exact search finds the same at any width, so it takes larger groups.
    """
    if num_rows == 1 and query.excluded is None and query.allowed is None:
        return [(query.k, [0])]  # The usual request to a server, whose latency counts.
    rows_by_width = defaultdict(list)
    for row in range(num_rows):
        excluded = query.excluded_in(row)
        spare = 0 if excluded is None else len(excluded)
        width = query.k + (1 << spare.bit_length() if is_exact and spare else spare)
        rows_by_width[width if query.allowed is None else 1].append(row)  # Allowed labels are scored with no search.
    return [
        (width, rows[start : start + ROWS_PER_PASS])
        for width, rows in rows_by_width.items()
        for start in range(0, len(rows), ROWS_PER_PASS)
    ]
