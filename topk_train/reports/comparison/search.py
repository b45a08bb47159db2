"""A search that needs few trials: walk along each axis until the score falls, then try the top of a parabola."""

import math
from collections.abc import Callable, Iterator

Point = tuple[float, ...]  # Steps from the start along each axis.
Scores = dict[Point, float]  # Higher is better, and a run that diverged has -inf.

SMALLEST_STEP = 1 / 64
STEPS_BACK_AFTER_DIVERGENCE = 2.0


def best_point(scores: Scores) -> Point:
    """Return the point with the best score; of several, the earliest, so that a tie keeps the defaults."""
    return max(scores, key=scores.__getitem__)


def open_axes(scores: Scores) -> list[int]:
    """The axes on which no trial lies beyond the best point, on one side or the other."""
    best = best_point(scores)
    columns = zip(*scores, strict=True)
    return [axis for axis, column in enumerate(columns) if best[axis] in (min(column), max(column))]


def _moved(point: Point, axis: int, distance: float) -> Point:
    return (*point[:axis], point[axis] + distance, *point[axis + 1 :])


def _to_vertex(scores: Scores, axis: int, step: float) -> float:
    """How far from the best point the parabola through it and its two neighbours peaks."""
    best = best_point(scores)
    below, above = (scores[best] - scores[_moved(best, axis, side)] for side in (-step, step))
    if not 0 < below + above < math.inf:
        return 0.0
    return step * round(4 * (below - above) / (below + above)) / 8


def _proposals(scores: Scores, axes: int) -> Iterator[Point]:
    """Yield the points to try, perhaps twice. The caller adds each one's score before it asks for the next."""
    yield (0.0,) * axes
    while axes and max(scores.values()) == -math.inf:
        yield _moved(min(scores), 0, -STEPS_BACK_AFTER_DIVERGENCE)
    step = 1.0
    while step >= SMALLEST_STEP:
        offsets = []
        for axis in range(axes):
            for direction in (step, -step):
                previous_best = None
                while previous_best != best_point(scores):
                    previous_best = best_point(scores)
                    yield _moved(previous_best, axis, direction)
            offsets.append(_to_vertex(scores, axis, step))
        yield tuple(coordinate + offset for coordinate, offset in zip(best_point(scores), offsets, strict=True))
        step /= 2


def search(score: Callable[[int, Point], float], axes: int, trials: int) -> Scores:
    """Calls `score(trial, point)` from the origin on, `trials` times or until the steps no longer matter.

    The points depend on the scores alone, so a search resumes by replaying them, and a larger budget extends a smaller.

    >>> best_point(search(lambda trial, point: -((point[0] + 1.25) ** 2), axes=1, trials=5))
    (-1.25,)
    """
    scores: Scores = {}
    for point in _proposals(scores, axes):
        if point not in scores:
            scores[point] = score(len(scores), point)
        if len(scores) == trials:
            break
    return scores
