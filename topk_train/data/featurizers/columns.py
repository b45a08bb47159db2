"""Turns rows that mix text, category and number columns into one bag of features each."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.column_rows import ColumnRows, describe_columns
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer, load_featurizer, save_featurizer
from topk_train.data.featurizers.number_scale import NumberScale
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.mapped import BLOCK_BYTES, blocks, in_memory, row_ranges
from topk_train.data.rows import join_rows, keep_entries, merge_repeats, offsets_of, row_of_each
from topk_train.data.spool import is_on_disk, part_of, spooled
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged

COLUMNS_FILE = "columns.json"
WORD_IDS_FILE = "word_ids.npy"
WORDS_FOLDER = "words"
# A category that is in this many rows gets half of its column's squared weight. At full weight, rare values such as
# the names of customers would let the model learn rows by heart, and neglect the other columns.
PRIOR_ROWS = 8
_CELLS_PER_BATCH = 1 << 18  # Bounds the temporary arrays.
_ROWS_FOR_SCALES = 1 << 16  # Enough for the quantiles that a scale keeps.


def _for_scales(numbers: np.ndarray) -> np.ndarray:
    """All the rows, or else a random sample with each column's extremes, and with a missing value if it has any."""
    if len(numbers) <= _ROWS_FOR_SCALES:
        return numbers
    rng, share = np.random.default_rng(0), _ROWS_FOR_SCALES / len(numbers)
    sample, extremes = [], numbers[:1]
    for block in blocks(numbers):
        sample.append(block[rng.random(len(block)) < share])
        both = np.concatenate([extremes, block])
        extremes = np.stack([np.fmin.reduce(both), np.fmax.reduce(both), both.max(axis=0)])  # Only `max` keeps NaN.
    return np.concatenate([*sample, extremes])


def _side_by_side(left: Ragged, right: Ragged) -> Ragged:
    """Each row's entries from both, by ascending id. The two share no id."""
    order = np.argsort(np.concatenate([row_of_each(left), row_of_each(right)]), kind="stable")
    both = join_rows([left, right])
    assert both.values is not None
    return merge_repeats(Ragged(offsets_of(left.lengths + right.lengths), both.ids[order], both.values[order]))


@dataclass(frozen=True, eq=False)
class ColumnsFeaturizer(Featurizer):
    """A row's bag holds the words of its text, one feature for each category, and a few for each number.

    A missing value has a feature of its own in each column, if a training row had one. Unknown words and categories
    are dropped. A row has a length of at most 1, which `text_weight` and `column_weight` share out.

    Attributes:
        numbers: How each number column is encoded. Their features come first, in this order.
        categories: For each category column, the feature id of each value and the number of rows that had it.
        words: The featuriser of the text columns, or None if there are none.
        word_ids: The feature id of each feature of `words`.
        text_weight: The length of the text's part of a row.
        column_weight: The length of each other column's part.
    """

    kind: ClassVar[str] = "columns"

    numbers: dict[str, NumberScale]
    categories: dict[str, dict[str, tuple[int, int]]]
    words: TextFeaturizer | None
    word_ids: np.ndarray
    text_weight: float
    column_weight: float
    read_options: dict[str, Any] = field(default_factory=dict)

    @property
    def num_features(self) -> int:
        number_features = sum(scale.num_features for scale in self.numbers.values())
        return number_features + sum(map(len, self.categories.values())) + len(self.word_ids)

    @property
    def description(self) -> str:
        return describe_columns(self.words is not None, list(self.categories), list(self.numbers))

    @classmethod
    def for_columns(cls, rows: ColumnRows) -> Self:
        """A featuriser to `extend`, which has the scales of the numbers in `rows` and no word or category yet."""
        numbers = _for_scales(rows.numbers)
        scales = {name: NumberScale.fit(numbers[:, place]) for place, name in enumerate(rows.number_names)}
        num_columns = len(rows.category_names) + len(rows.number_names)
        text_share = 0.0 if rows.texts is None else 0.5
        return cls(
            numbers=dict(sorted(scales.items())),
            categories={name: {} for name in sorted(rows.category_names)},
            words=None if rows.texts is None else TextFeaturizer.empty(),
            word_ids=np.zeros(0, np.int32),
            text_weight=math.sqrt(text_share),
            column_weight=math.sqrt((1 - text_share) / num_columns),
        )

    def extend(
        self, rows: ColumnRows, label_texts: Texts | None = None, **text_options: Any
    ) -> tuple[Self, Features, Features | None]:
        """Append the new categories and words of `rows`. Old features keep their ids, and numbers their scales.

        Args:
            rows: The training rows.
            label_texts: Their words are learnt too, if there is a text column.
            **text_options: Those of `TextFeaturizer.extend`. `min_count` and `max_features` also hold for the values
                of each category column.

        Returns:
            The new featuriser, the features of `rows`, and those of `label_texts`.
        """
        min_count, max_values = text_options.get("min_count", 1), text_options.get("max_features")
        next_id, categories = self.num_features, {}
        column_counts: dict[str, Counter[str]] = {name: Counter() for name in rows.category_names}
        for start, stop in self._batches(rows):
            for counts, cells in zip(column_counts.values(), rows.categories[start:stop].T, strict=True):
                counts.update(cells.tolist())
        for name, known in self.categories.items():
            counts = column_counts[name]
            commonest = sorted(counts, key=lambda value: (-counts[value], value))[:max_values]
            new_values = [value for value in commonest if counts[value] >= min_count and value not in known]
            categories[name] = known | {
                value: (next_id + place, counts[value]) for place, value in enumerate(new_values)
            }
            next_id += len(new_values)
        extended = replace(self, categories=categories)
        if self.words is None or rows.texts is None:
            return extended, extended._features(rows, None), None

        groups = [rows.texts] if label_texts is None else [rows.texts, label_texts]
        words, word_features = self.words.extend(groups, **text_options)
        new_ids = np.arange(next_id, next_id + words.num_features - len(self.word_ids), dtype=np.int32)
        extended = replace(extended, words=words, word_ids=np.concatenate([self.word_ids, new_ids]))
        label_features = None if label_texts is None else Features(extended._word_bags(word_features[1].bags))
        return extended, extended._features(rows, word_features[0]), label_features

    def continues(self, earlier: "ColumnsFeaturizer") -> bool:
        """Whether the numbers and categories of `earlier`, and the places of its words, have kept their ids here."""
        scales, earlier_scales = ([scale.to_json() for scale in each.numbers.values()] for each in (self, earlier))
        return (
            (self.description, scales) == (earlier.description, earlier_scales)
            and np.array_equal(self.word_ids[: len(earlier.word_ids)], earlier.word_ids)
            and all(known.items() <= self.categories[name].items() for name, known in earlier.categories.items())
        )

    def _word_bags(self, bags: Ragged | None) -> Ragged:
        assert bags is not None and bags.values is not None
        return Ragged(bags.offsets, self.word_ids[bags.ids], bags.values * np.float32(self.text_weight))

    def _column_entries(self, rows: ColumnRows, batch: slice) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each column's feature ids and values, shape (rows, entries). An entry with the value 0 is not in use."""
        first_id, place_of = 0, {name: place for place, name in enumerate(rows.number_names)}
        numbers, categories = in_memory(rows.numbers[batch]), rows.categories[batch]
        for name, scale in self.numbers.items():
            ids, values = scale.encode(numbers[:, place_of[name]])
            yield first_id + ids, values
            first_id += scale.num_features
        for name, known in self.categories.items():
            cells = categories[:, rows.category_names.index(name)]
            ids, counts = np.hsplit(np.array([known.get(cell, (0, 0)) for cell in cells], np.int64).reshape(-1, 2), 2)
            yield ids, np.sqrt(counts / (counts + PRIOR_ROWS))

    def _batches(self, rows: ColumnRows) -> Iterator[tuple[int, int]]:
        """Ranges of rows that hold a bounded number of cells, and of characters."""
        step = max(256, _CELLS_PER_BATCH // (len(self.numbers) + len(self.categories)))
        for start, stop in [(0, len(rows))] if rows.texts is None else row_ranges(rows.texts.offsets, BLOCK_BYTES):
            yield from ((first, min(first + step, stop)) for first in range(start, max(stop, 1), step))

    def _features(self, rows: ColumnRows, word_features: Features | None) -> Features:
        word_bags = None if word_features is None else word_features.bags

        def bags_of(start: int, stop: int) -> Ragged:
            entries = list(self._column_entries(rows, slice(start, stop)))
            values = np.hstack([values for _, values in entries]) * self.column_weight
            bags = keep_entries(Ragged.from_matrix(np.hstack([ids for ids, _ in entries]), values), values.ravel() > 0)
            return bags if word_bags is None else _side_by_side(bags, self._word_bags(part_of(word_bags, start, stop)))

        parts = (rows.texts, rows.numbers, getattr(rows.categories, "codes", None))
        return Features(spooled(starmap(bags_of, self._batches(rows)), any(map(is_on_disk, parts))))

    def transform(self, inputs: Any) -> Features:
        """`inputs` are `ColumnRows`, which `model_inputs` makes of a frame or of records."""
        if not (isinstance(inputs, ColumnRows) and self._has_own_columns(inputs)):
            raise UserError(f"this model takes a table with {self.description}; give its rows with those columns")
        if self.words is None or inputs.texts is None:
            return self._features(inputs, None)
        return self._features(inputs, self.words.transform(inputs.texts))

    def _has_own_columns(self, rows: ColumnRows) -> bool:
        has_text = self.words is None or rows.texts is not None
        return (
            has_text
            and self.numbers.keys() <= {*rows.number_names}
            and self.categories.keys() <= {*rows.category_names}
        )

    def save(self, folder: Path) -> dict[str, Any]:
        numbers = {name: scale.to_json() for name, scale in self.numbers.items()}
        # Lists of pairs, since the order of the columns decides the features' ids.
        content = {"numbers": list(numbers.items()), "categories": list(self.categories.items())}
        (folder / COLUMNS_FILE).write_text(json.dumps(content), encoding="utf-8")
        np.save(folder / WORD_IDS_FILE, self.word_ids)
        return {
            "words": None if self.words is None else save_featurizer(self.words, folder / WORDS_FOLDER),
            "text_weight": self.text_weight,
            "column_weight": self.column_weight,
            "read_options": self.read_options,
        }

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        words: Any = options["words"] and load_featurizer(folder / WORDS_FOLDER, options["words"])
        word_ids = load_array(folder / WORD_IDS_FILE, np.int32)
        try:
            content = json.loads((folder / COLUMNS_FILE).read_bytes())
            numbers = {name: NumberScale.from_json(scale) for name, scale in content["numbers"]}
            categories = {
                name: {value: (int(feature_id), int(count)) for value, (feature_id, count) in known.items()}
                for name, known in content["categories"]
            }
            loaded = cls(numbers, categories, **{**options, "words": words, "word_ids": word_ids})
            loaded._check_ids()
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder / COLUMNS_FILE} is missing or damaged ({error}); copy the model again") from None
        return loaded

    def _check_ids(self) -> None:
        """Compiled code trusts the ids, so a damaged file must not get one past the end of the table."""
        category_ids = [feature_id for known in self.categories.values() for feature_id, _ in known.values()]
        ids = np.sort(np.concatenate([np.array(category_ids, np.int64), self.word_ids]))
        has_all_words = len(self.word_ids) == (0 if self.words is None else self.words.num_features)
        if not (has_all_words and np.array_equal(ids, np.arange(self.num_features - len(ids), self.num_features))):
            raise ValueError("its feature ids do not fit the vocabulary")


FEATURIZER = ColumnsFeaturizer
