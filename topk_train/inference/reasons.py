"""Says why a label was suggested: the parts of the input that raised it, and what the second stage found."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from topk_train.data.featurizers.columns import ColumnsFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.featurizers.words import is_unspaced, split_words
from topk_train.inference.row_encoders import BagArrays
from topk_train.inference.saved_model import SavedModel
from topk_train.models.reranking.source import RowContent

MOST_WORDS = 5
LEAST_SHARE_OF_STRONGEST = 0.1  # Nearly every word adds a little to nearly every label.
_OUTER_PUNCTUATION = "\"'“”„«»()[]{}¿¡,.;:!?\u2018\u2019"


def _bare(word: str) -> str:
    return word.strip(_OUTER_PUNCTUATION) or word


def _text_parts(featurizer: TextFeaturizer, text: str) -> dict[str, set[int]]:
    """Each word of `text` with its features, which include its pieces; and each pair of words that has one of its own.

    The featuriser is asked about the words one by one, so this holds however it folds, mends and cuts them.
    """
    words = [
        word
        for string in text.split()
        for word in (split_words(string, attach_marks=True) if any(map(is_unspaced, string)) else [string])
    ]
    singles, pairs = list(dict.fromkeys(words)), list(dict.fromkeys(pairwise(words)))
    bags = featurizer.transform([*singles, *map(" ".join, pairs)]).bags
    assert bags is not None
    features = {word: set(bags.row(place).tolist()) for place, word in enumerate(singles)}
    for place, (first, second) in enumerate(pairs, start=len(singles)):
        if own := set(bags.row(place).tolist()) - features[first] - features[second]:
            space = "" if is_unspaced(first) and is_unspaced(second) else " "
            features.setdefault(_bare(first) + space + _bare(second), set()).update(own)
    parts: dict[str, set[int]] = defaultdict(set)
    spelling: dict[str, str] = {}  # The first of the spellings that differ only in case.
    for word, ids in features.items():
        parts[spelling.setdefault(_bare(word).casefold(), _bare(word))] |= ids
    return parts


def _column_parts(featurizer: ColumnsFeaturizer, ids: set[int], text: str | None) -> dict[str, set[int]]:
    """The number columns by name, the row's categories as `column=value`, and the words of its text."""
    parts, first_id = {}, 0
    for name, scale in featurizer.numbers.items():
        parts[name] = set(range(first_id, first_id := first_id + scale.num_features))
    for name, known in featurizer.categories.items():
        parts |= {f"{name}={value}": {feature} for value, (feature, _) in known.items() if feature in ids}
    if featurizer.words is not None and text:
        for word, word_ids in _text_parts(featurizer.words, text).items():
            parts.setdefault(word, set()).update(featurizer.word_ids[list(word_ids)].tolist())
    return parts


def _parts(model: SavedModel, ids: list[int], text: str | None) -> dict[str, set[int]]:
    """What a reader would call the parts of a row, each with its feature ids."""
    featurizer: Any = model.featurizer
    if isinstance(featurizer, TextFeaturizer):
        return _text_parts(featurizer, text or "")
    if isinstance(featurizer, ColumnsFeaturizer):
        return _column_parts(featurizer, set(ids), text)
    if featurizer.kind == "history":  # Its features are its labels.
        return {str(item) if model.label_names is None else model.label_names[item]: {item} for item in ids}
    return {str(featurizer.raw_id(feature)): {feature} for feature in ids}


def raising_words(model: SavedModel, rows: RowContent, row: int, labels: np.ndarray) -> list[list[dict[str, Any]]]:
    """For each of `labels`, the parts of the row that add most to its first-stage score. Only a bag can tell.

    Words that share a feature, such as a piece, share its contribution equally.
    """
    encoder, bags = model.row_encoder, rows.bags
    if not isinstance(encoder, BagArrays) or bags is None:
        return [[] for _ in labels]
    entries = slice(*bags.offsets[row : row + 2])
    ids = bags.ids[entries]
    values = np.ones(len(ids), np.float32) if bags.values is None else bags.values[entries]
    contributions = encoder.contributions(ids, values, model.index.vectors[labels])

    place_of = {feature: place for place, feature in enumerate(ids.tolist())}
    parts = _parts(model, list(place_of), None if rows.texts is None else rows.texts[row])
    places = [[place_of[feature] for feature in features if feature in place_of] for features in parts.values()]
    for place, sharers in Counter(place for of_part in places for place in of_part).items():
        contributions[place] /= sharers
    weights = np.array([contributions[of_part].sum(axis=0) for of_part in places]).reshape(len(parts), len(labels))

    words, reasons = list(parts), []
    for of_label in weights.T:
        least = LEAST_SHARE_OF_STRONGEST * of_label.max(initial=0)
        strongest = [part for part in np.argsort(-of_label, kind="stable")[:MOST_WORDS] if of_label[part] > least]
        reasons.append([{"word": words[part], "weight": round(float(of_label[part]), 4)} for part in strongest])
    return reasons


def reasons_for(model: SavedModel, rows: RowContent, labels: Sequence[np.ndarray]) -> list[list[dict[str, Any]]]:
    """For each row, one dict for each of its `labels`, as `Prediction.reasons` describes it."""
    reasons = [
        [{"words": words} for words in raising_words(model, rows, row, of_row)] for row, of_row in enumerate(labels)
    ]
    if model.second_stage is not None and (rows.bags is not None or rows.texts is not None):
        by_sources = model.second_stage.reasons(rows, list(labels), model.label_texts or model.label_names)
        for of_row, found in zip(reasons, by_sources, strict=True):
            for reason, evidence in zip(of_row, found, strict=True):
                reason |= evidence
    return reasons
