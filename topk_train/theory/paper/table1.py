"""Table 1: the cells of the simplex on which one report is optimal, for n = 4 with p4 fixed at 1/4."""

from itertools import product

import numpy as np

from topk_train.theory.arguments import PAPER_LOSSES
from topk_train.theory.discrete import discrete_loss, reports
from topk_train.theory.optima import is_consistent, optimal_report
from topk_train.theory.paper.settings import Settings
from topk_train.theory.paper.tables import Table

SLICE = np.column_stack([np.eye(3) * 0.75, np.full(3, 0.25)])
TOLERANCE = 1e-12


def _clip(polygon: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """The part of a convex polygon with ⟨normal, p⟩ ≤ 0."""
    sides = polygon @ normal
    sides[np.abs(sides) < TOLERANCE] = 0
    corners = []
    for this in range(len(polygon)):
        last = this - 1
        if sides[last] * sides[this] < 0:
            corners.append((sides[this] * polygon[last] - sides[last] * polygon[this]) / (sides[this] - sides[last]))
        if sides[this] <= 0:
            corners.append(polygon[this])
    return np.array(corners).reshape(-1, len(normal))


def _area(polygon: np.ndarray) -> float:
    x, y = polygon[:, 0], polygon[:, 1]
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def compute(settings: Settings) -> dict[str, Table]:
    cells: Table = []
    corners: Table = []
    for k, loss in product((2, 3), PAPER_LOSSES):
        candidates = reports(loss, SLICE.shape[1], k)
        matrix = discrete_loss(loss, candidates, k)
        for report, own_losses in zip(candidates, matrix, strict=True):
            polygon = SLICE
            for rival_losses in matrix:
                polygon = _clip(polygon, own_losses - rival_losses)
            # At k = 3, p4 sits on the threshold 1/(k + 1), so two reports can tie on a whole cell. One stands for it.
            if _area(polygon) < TOLERANCE or (optimal_report(loss, polygon.mean(axis=0), k) != report).any():
                continue
            cell = {"k": k, "loss": loss, "report": " ".join(map(str, report))}
            consistent = is_consistent(loss, polygon.mean(axis=0), k)
            cells.append(cell | {"consistent": int(consistent), "area_share": _area(polygon) / _area(SLICE)})
            corners += [cell | dict(zip(("p1", "p2", "p3", "p4"), corner, strict=True)) for corner in polygon]
    return {"table1": cells, "table1_corners": corners}
