"""Draws precision against recall: in characters for the terminal, and as an SVG file."""

from collections.abc import Sequence

from topk_train.inference.thresholds import OperatingPoint

COLUMNS, LINES = 51, 11
SVG_TITLE = "Precision against recall · topk_train"
SIDE, MARGIN = 400, 56


def curve_as_text(curve: Sequence[OperatingPoint], marked: OperatingPoint) -> str:
    """A plot of the curve in dots, with an O at `marked`."""
    cells = [[" "] * COLUMNS for _ in range(LINES)]
    for point, sign in [*((point, ".") for point in curve), (marked, "O")]:
        cells[round((1 - point.precision) * (LINES - 1))][round(point.recall * (COLUMNS - 1))] = sign
    lines = [f"{1 - line / (LINES - 1):>9.0%} |{''.join(row)}".rstrip() for line, row in enumerate(cells)]
    recalls = "".join(f"{f'{percent}%':<10}" for percent in range(0, 101, 20))
    return "\n".join(["precision", *lines, f"{'+':>11}{'-' * COLUMNS}", f"{'recall':>9}  {recalls}".rstrip()])


def curve_as_svg(curve: Sequence[OperatingPoint], marked: OperatingPoint) -> str:
    """A plot of the curve, with the threshold of `marked` written at its point."""

    def pixel(recall: float, precision: float) -> tuple[float, float]:
        return round(MARGIN + SIDE * recall, 1), round(MARGIN + SIDE * (1 - precision), 1)

    def text(content: str, x: float, y: float, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{content}</text>'

    size, (left, bottom), (right, top) = SIDE + 2 * MARGIN, pixel(0, 0), pixel(1, 1)
    shapes = [f'<rect width="{size}" height="{size}" fill="white"/>']
    for percent in range(0, 101, 20):
        x, y = pixel(percent / 100, percent / 100)
        shapes.append(f'<path d="M{x},{top}V{bottom}M{left},{y}H{right}" stroke="#ddd"/>')
        shapes += [text(f"{percent}%", x, bottom + 18), text(f"{percent}%", left - 6, y + 4, "end")]
    points = " ".join(dict.fromkeys("{},{}".format(*pixel(point.recall, point.precision)) for point in curve))
    x, y = pixel(marked.recall, marked.precision)
    caption = f"threshold {marked.threshold:g}: precision {marked.precision:.1%}, recall {marked.recall:.1%}"
    shapes += [
        f'<polyline points="{points}" fill="none" stroke="#1f6feb" stroke-width="2"/>',
        f'<circle cx="{x}" cy="{y}" r="5" fill="#d1242f"/>',
        text(caption, right, top - 14, "end"),
        text("precision", left - 6, top - 14, "middle"),
        text("recall", size / 2, bottom + 40),
    ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size} {size}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([f"{head}<title>{SVG_TITLE}</title>", *shapes, "</svg>", ""])
