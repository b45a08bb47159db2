"""Line charts as inline SVG. Importing matplotlib would take longer than the whole report."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from xml.etree.ElementTree import Element

import numpy as np

from topk_train.reports.html.markup import tag

Points = Sequence[tuple[float, float]]

WIDTH, HEIGHT = 460, 240
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 10, 40
MOST_POINTS = 300
MOST_DOTS = 40


def ticks(low: float, high: float, least_step: float = 0.0) -> list[float]:
    """About five round numbers that cover the range.

    >>> ticks(3, 41)
    [0, 10, 20, 30, 40, 50]
    """
    span = high - low if high - low > 1e-6 * abs(high) else abs(high) or 1.0
    power = 10 ** math.floor(math.log10(span / 5))
    step = max(least_step, next(power * digit for digit in (1, 2, 5, 10) if power * digit * 6 >= span))
    first = math.floor(low / step + 1e-9)
    return [place * step for place in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


def _drawable(points: Points) -> np.ndarray:
    """The finite points; a long curve is averaged over equal stretches."""
    array = np.array(points, np.float64).reshape(-1, 2)
    array = array[np.isfinite(array).all(axis=1)]
    if len(array) <= MOST_POINTS:
        return array
    edges = np.linspace(0, len(array), MOST_POINTS + 1).astype(int)
    return np.array([array[start:stop].mean(axis=0) for start, stop in pairwise(edges)])


def _pixels(values: Sequence[float] | np.ndarray, axis: list[float], start: int, stop: int) -> list[float]:
    return np.interp(np.asarray(values), [axis[0], axis[-1]], [start, stop]).round(1).tolist()


def line_chart(
    title: str, x_title: str, curves: Mapping[str, Points], *, as_percent: bool = False, whole_x: bool = False
) -> Element | None:
    """Draw named curves of (x, y) points as an SVG figure. Return None if no curve has a point."""
    lines = {name: line for name, points in curves.items() if len(line := _drawable(points))}
    if not lines:
        return None
    xs, ys = np.concatenate(list(lines.values())).T
    x_axis, y_axis = ticks(min(0, xs.min()), xs.max(), least_step=int(whole_x)), ticks(ys.min(), ys.max())
    across, up = (x_axis, LEFT, WIDTH - RIGHT), (y_axis, HEIGHT - BOTTOM, TOP)

    def formatted(value: float) -> str:
        return f"{100 * value:.4g}%" if as_percent else f"{value:.5g}"

    svg = tag("svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    for value, y in zip(y_axis, _pixels(y_axis, *up), strict=True):
        svg.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y))
        svg.append(tag("text", formatted(value), x=LEFT - 7, y=y + 4, text_anchor="end"))
    for value, x in zip(x_axis, _pixels(x_axis, *across), strict=True):
        svg.append(tag("text", f"{value:g}", x=x, y=HEIGHT - BOTTOM + 17, text_anchor="middle"))
    svg.append(tag("text", x_title, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))

    legend = []
    for number, (name, line) in enumerate(lines.items()):
        pixels = list(zip(_pixels(line[:, 0], *across), _pixels(line[:, 1], *up), strict=True))
        group = tag("g", tag("polyline", points=" ".join(f"{x},{y}" for x, y in pixels)), class_=f"series{number}")
        if len(line) <= MOST_DOTS:
            for (x, y), (at, value) in zip(pixels, line, strict=True):
                group.append(tag("circle", tag("title", f"{x_title} {at:.4g}: {formatted(value)}"), cx=x, cy=y, r=3))
        svg.append(group)
        legend.append(tag("span", name, class_=f"series{number}"))
    return tag("figure", tag("figcaption", tag("b", title), *(legend if len(curves) > 1 else [])), svg)
