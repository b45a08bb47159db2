"""Featurises one text or sparse row in plain Python.

For a dozen features, the featurisers' array operations cost more in overhead than a whole index search. These
functions give the same values to the last bit, and return None for anything unusual, which the featuriser then takes.
"""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from typing import Any

import torch

from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.featurizers.words import split_words
from topk_train.data.limits import MAX_FEATURES
from topk_train.models.inputs import Inputs

Bag = list[tuple[int, float]]  # by ascending id


def _text_bag(featurizer: TextFeaturizer, text: str) -> Bag:
    vocabulary = featurizer.vocabulary
    words = [vocabulary.get(word, -1) for word in split_words(text)]
    counts = Counter(words)
    if len(featurizer.pair_keys):
        keys = featurizer.pair_keys.data
        for first, second in pairwise(words):
            key = first << 32 | second
            if (place := bisect_left(keys, key)) < len(keys) and keys[place] == key:
                counts[featurizer.pair_ids.item(place)] += 1
    return [(term, 1 + math.log(count)) for term, count in sorted(counts.items()) if term >= 0]


def _sparse_bag(featurizer: SparseFeaturizer, row: dict[Any, Any]) -> Bag | None:
    if not (set(map(type, row)) == {int} and set(map(type, row.values())) <= {float, int}):
        return None
    base, numbers = featurizer.index_base, sorted(row)
    if numbers[0] < base or numbers[-1] >= MAX_FEATURES or not all(-1e38 < value < 1e38 for value in row.values()):
        return None
    stop, values = featurizer.num_features + base, array("f", map(row.__getitem__, numbers))
    return [(number - base, value) for number, value in zip(numbers, values, strict=True) if value and number < stop]


def single_row_inputs(featurizer: Featurizer, raw: Any) -> Inputs | None:
    """As `to_inputs(featurizer.transform([raw]))`, or None."""
    bag: Bag | None
    if type(featurizer) is TextFeaturizer and type(raw) is str:
        bag, idf, normalize = _text_bag(featurizer, raw), featurizer.idf, True
    elif type(featurizer) is SparseFeaturizer and type(raw) is dict:
        bag, idf, normalize = _sparse_bag(featurizer, raw), featurizer.idf, featurizer.normalize  # type: ignore[assignment]
    else:
        return None
    if not bag:
        return None
    values = [value if idf is None else value * idf.item(feature) for feature, value in bag]
    length = math.sqrt(sum([value * value for value in values])) if normalize else 1
    return Inputs(
        torch.frombuffer(array("q", [0, len(bag)]), dtype=torch.int64),
        torch.frombuffer(array("q", [feature for feature, _ in bag]), dtype=torch.int64),
        torch.frombuffer(array("f", [value / length for value in values]), dtype=torch.float32),
    )
