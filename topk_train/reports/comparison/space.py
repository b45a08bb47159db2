"""Turns a point of the search into settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from topk_train.reports.comparison.search import Point


@dataclass(frozen=True)
class Axis:
    """A step along it multiplies each of `keys` by `factor`."""

    name: str
    keys: tuple[str, ...]
    factor: float


def usable_axes(axes: Sequence[Axis], start: Mapping[str, Any], held: Collection[str]) -> list[Axis]:
    """Each axis with just the keys that can move: those that are not `held`, and are above 0 in `start`."""

    def can_move(key: str) -> bool:
        return key not in held and type(start.get(key)) in (int, float) and start[key] > 0

    return [Axis(axis.name, keys, axis.factor) for axis in axes if (keys := tuple(filter(can_move, axis.keys)))]


def settings_at(point: Point, axes: Sequence[Axis], start: Mapping[str, Any]) -> dict[str, float]:
    """Moved values are rounded, so that the printed ones are the ones that were run.

    >>> settings_at((-1.0,), [Axis("rate", ("lr",), 3.0)], {"lr": 0.1})
    {'lr': 0.0333}
    """
    return {
        key: float(f"{start[key] * axis.factor**steps:.3g}") if steps else start[key]
        for steps, axis in zip(point, axes, strict=True)
        for key in axis.keys
    }
