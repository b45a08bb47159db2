"""The numba kernels that solve Lk on each row's candidates, and list a sparse gradient's entries.

Their torch twins are `Lk.solve`, which explains the formulas, and `Outcome.pairs`.
"""

import numpy as np

from topk_train.kernels.jit import cached, claim, helper, join, team_kernel

TASK_ROWS = 16


@helper()
def _rank_best(scores: np.ndarray, best: np.ndarray) -> int:
    """Put the positions of the best scores in `best`, in order and with earlier ties first. Return their number."""
    count = 0
    for position in range(len(scores)):
        score = scores[position]
        if score > (scores[best[count - 1]] if count == len(best) else -np.inf):
            count = min(count + 1, len(best))
            place = count - 1
            while place > 0 and score > scores[best[place - 1]]:
                best[place] = best[place - 1]
                place -= 1
            best[place] = position
    return count


@helper(fastmath={"reassoc"})
def _tail(scores: np.ndarray, peak: float, level: float) -> tuple[float, int]:
    """Return the sum and the count of the centred scores above `level`."""
    total, count = 0.0, 0
    for position in range(len(scores)):
        centred = _centred(scores[position], peak)
        total += centred if centred > level else 0.0
        count += centred > level
    return total, count


@helper(fastmath=False)
def _centred(score: float, peak: float) -> float:
    """Subtract in a function of its own, where the subtraction cannot be regrouped with a sum around it."""
    return np.float64(score) - peak


@team_kernel()
def solve(
    team: np.ndarray,
    scores: np.ndarray,
    cuts: np.ndarray,
    true_ids: np.ndarray,
    true_weights: np.ndarray,
    true_scores: np.ndarray,
    bonuses: np.ndarray,
    radius: float,
    scratch: np.ndarray,
    losses: np.ndarray,
    coefs: np.ndarray,
    is_wide: np.ndarray,
) -> None:
    """Fill the last three arrays, as `Surrogate.solve_compiled` describes. `scratch` is (threads, k or more)."""
    worker = join(team)
    if worker < 0:
        return
    best, width = scratch[worker][: len(bonuses)], scores.shape[1]
    while True:
        start = claim(team) * TASK_ROWS
        if start >= len(scores):
            return
        for row in range(start, min(start + TASK_ROWS, len(scores))):
            values, gradient = scores[row], coefs[row]
            num_best = _rank_best(values, best)
            peak = np.float64(values[best[0]]) if num_best else 0.0
            total, small_floor, small_size = 0.0, -np.inf, 0
            for size in range(1, num_best + 1):
                total += _centred(values[best[size - 1]], peak)
                level = total / size + bonuses[size - 1] - 1
                if level > small_floor:
                    small_floor, small_size = level, size
            floor = max(-radius, small_floor)
            while True:
                total, count = _tail(values, peak, floor)
                level = (total - radius) / count
                if not level > floor:
                    break
                floor = level

            row_weight, true_total, is_labelled = 0.0, 0.0, False
            for j in range(true_ids.shape[1]):
                gradient[width + j] = -true_weights[row, j]
                if true_ids[row, j] >= 0:
                    row_weight, is_labelled = row_weight + true_weights[row, j], True
                    true_total += true_weights[row, j] * _centred(true_scores[row, j], peak)
            is_spoilt, share = False, row_weight / count if floor > small_floor else 0.0
            for j in range(width):
                gradient[j] = share if _centred(values[j], peak) > floor else 0.0
                is_spoilt |= not values[j] < np.inf
            for j in range(0 if floor > small_floor else small_size):
                gradient[best[j]] = row_weight / small_size
            losses[row] = (np.nan if is_spoilt else row_weight * (1 + floor) - true_total) if is_labelled else 0.0
            is_wide[row] = is_labelled and not is_spoilt and _centred(cuts[row], peak) > floor


@cached(error_model="numpy")
def list_entries(
    ids: np.ndarray,
    coefs: np.ndarray,
    upstream: np.ndarray,
    first: int,
    width: int,
    places: np.ndarray,
    out: np.ndarray,
) -> int:
    """Put the rows and columns of `Outcome.pairs` in the two rows of `places`, and its values in `out`. Count them."""
    count = 0
    for row in range(len(ids)):
        for j in range(ids.shape[1]):
            column = ids[row, j] - first
            places[0, count], places[1, count], out[count] = row, column, coefs[row, j] * upstream[row]
            count += (coefs[row, j] != 0) & (column >= 0) & (column < width)
    return count
