"""Sample predictions and mistakes."""

import base64
import io
from xml.etree.ElementTree import Element

import numpy as np

from topk_train.data.dataset import Split
from topk_train.data.tensor_rows import TensorRows
from topk_train.reports.html.markup import Content, section, table, tag, user_text
from topk_train.reports.html.rows import STAGE_NAMES, RankedRows

EXAMPLES = 8
MOST_LABELS = 10
MOST_VALUES = 6
THUMBNAIL = 64


def _thumbnail(pixels: np.ndarray) -> Element:
    from PIL import Image

    image, png = Image.fromarray(np.asarray(pixels)), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(png, "PNG")
    return tag("img", src=f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", alt="input image")


def _input(split: Split, row: int) -> Element:
    dense, bags = split.features.dense, split.features.bags
    if isinstance(dense, TensorRows):
        return tag("code", f"a tensor of shape {tuple(dense.shape[1:])}")
    if dense is not None and dense.ndim == 4:
        return _thumbnail(dense[row])
    if split.texts is not None:
        return user_text(split.texts[row], 300)
    if bags is not None:
        bag = bags.take(np.array([row]))
        values = np.ones(len(bag.ids)) if bag.values is None else bag.values
        largest = np.argsort(-np.abs(values), kind="stable")[: MOST_VALUES + 1]
        entries = [f"{bag.ids[index]}:{values[index]:.2g}" for index in largest]
    else:
        assert dense is not None
        entries = [f"{value:.2g}" for value in dense[row, : MOST_VALUES + 1]]
    return tag("code", " ".join(entries[:MOST_VALUES] + ["…"] * (len(entries) > MOST_VALUES)))


def _labels(ranked: RankedRows, labels: np.ndarray, is_hit: np.ndarray) -> Element:
    chips = [
        tag("span", user_text(ranked.label_name(label), 120), class_="label hit" if hit else "label")
        for label, hit in zip(labels[:MOST_LABELS].tolist(), is_hit, strict=False)
    ]
    return tag("div", *chips, f"and {len(labels) - MOST_LABELS:,} more" if len(labels) > MOST_LABELS else None)


def _examples(ranked: RankedRows, indices: np.ndarray) -> Element:
    rows: list[list[Content]] = []
    for index in np.sort(np.random.default_rng(0).choice(indices, min(EXAMPLES, len(indices)), replace=False)):
        row, true, shown = int(ranked.rows[index]), ranked.truth.row(index), ranked.ids[index, : ranked.k]
        rows.append(
            [
                str(row),
                _input(ranked.split, row),
                _labels(ranked, true, np.isin(true, shown)),
                _labels(ranked, shown, ranked.hits[index]),
            ]
        )
    return table(["Row", "Input", "True", f"Top {ranked.k}, best first"], rows, "examples")


def predictions(ranked: RankedRows) -> Element:
    """Build the section that shows random rows with their top k."""
    note = f"{STAGE_NAMES[ranked.stage].capitalize()} rows drawn at random, counted from 0. A tick marks a hit."
    return section("predictions", "Sample predictions", note, _examples(ranked, np.arange(len(ranked.rows))))


def mistakes(ranked: RankedRows) -> Element:
    """Build the section that shows random rows with no true label in their top k."""
    wrong = np.flatnonzero(~ranked.hits[:, : ranked.k].any(axis=1) & (ranked.truth.lengths > 0))
    note = f"Labelled rows with no true label in the top {ranked.k}: {len(wrong):,} among {ranked.describe()}."
    return section("mistakes", "Mistakes", note, _examples(ranked, wrong) if len(wrong) else None)
