"""A TF-IDF bag of words, and optionally of pairs of neighbouring words."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.chunk import SparseRows, kind_of
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.words import split_many, split_words
from topk_train.data.rows import count_entries, inverse_document_frequency, join_rows, offsets_of, row_of_each, weigh
from topk_train.data.texts import Texts
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

_BATCH = 32768
_ARROW_BYTES = 1 << 20  # Python splits less than this in the time that Arrow takes to load.
_ARRAYS = {"word_ids": np.int32, "pair_keys": np.int64, "pair_ids": np.int32, "idf": np.float32}


def _word_rows(texts: Sequence[str], number: Callable[[Iterable[str]], Iterable[int]]) -> Iterator[Ragged]:
    """Batches of texts, each as the numbers of its words in order."""
    for start in range(0, max(len(texts), 1), _BATCH):
        if isinstance(texts, Texts) and len(texts.data) > _ARROW_BYTES:
            places, distinct = split_many(texts, start, start + _BATCH)
            yield Ragged(places.offsets, np.fromiter(number(distinct), np.int32, len(distinct))[places.ids])
        else:
            words = list(map(split_words, texts[start : start + _BATCH]))
            offsets = offsets_of(list(map(len, words)))
            yield Ragged(offsets, np.fromiter(number(chain.from_iterable(words)), np.int32, offsets[-1]))


def _pairs(row_of: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the key of each pair of neighbours. A pair with an unknown word (-1) gets a negative key."""
    same_row = row_of[1:] == row_of[:-1]
    return row_of[1:][same_row], (ids[:-1].astype(np.int64) << 32 | ids[1:])[same_row]


def _pairs_once_a_row(words: Ragged) -> np.ndarray:
    row_of, keys = _pairs(row_of_each(words), words.ids)
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct[count_entries(row_of, places, len(words)).ids]


@dataclass(frozen=True, eq=False)
class TextFeaturizer(Featurizer):
    """A term's weight in a row is (1 + ln count) × idf, and each row has length 1. Unknown words are dropped."""

    kind: ClassVar[str] = "text"

    words: list[str]
    word_ids: np.ndarray
    pair_keys: np.ndarray  # ascending: the first word's id << 32 | the second's
    pair_ids: np.ndarray
    idf: np.ndarray
    read_options: dict[str, Any] = field(default_factory=dict)

    @property
    def num_features(self) -> int:
        return len(self.idf)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(zip(self.words, self.word_ids.tolist(), strict=True))

    @classmethod
    def empty(cls) -> Self:
        return cls([], **{name: np.zeros(0, dtype) for name, dtype in _ARRAYS.items()})  # type: ignore[arg-type]

    @classmethod
    def fit(cls, texts: Sequence[str], **options: Any) -> Self:
        """Learn the terms of `texts`; the options are those of `extend`."""
        return cls.empty().extend([texts], **options)[0]

    def extend(
        self,
        groups: Sequence[Sequence[str]],
        *,
        word_pairs: bool = False,
        min_count: int = 1,
        max_features: int = 1_000_000,
    ) -> tuple[Self, list[Features]]:
        """A featuriser with the new terms of these groups of texts appended, commonest first, and their features.

        Old terms keep their ids and weights. A new word must be in `min_count` rows, and a new pair in at least two.
        """
        numbers: dict[str, int] = defaultdict(count(self.num_features).__next__, self.vocabulary)
        numbered = [list(_word_rows(texts, lambda words: map(numbers.__getitem__, words))) for texts in groups]
        batches = list(chain.from_iterable(numbered))
        new_words = list(numbers)[len(self.words) :]
        once_a_row = [count_entries(row_of_each(batch), batch.ids, len(batch)).ids for batch in batches]
        word_counts = np.bincount(np.concatenate(once_a_row), minlength=self.num_features)[self.num_features :]
        keys, pair_counts = self._new_pairs(batches if word_pairs else [])

        # No pair is commoner than its words, and words win ties, so a chosen pair's words are chosen too.
        counts = np.concatenate([word_counts, pair_counts])
        chosen = np.flatnonzero(counts >= min_count)
        chosen = chosen[np.argsort(-counts[chosen], kind="stable")][: max(0, max_features - self.num_features)]
        new_ids = np.full(len(counts), -1, np.int32)
        new_ids[chosen] = self.num_features + np.arange(len(chosen))
        word_ids, pair_ids = np.split(new_ids, [len(new_words)])
        id_of_number = np.concatenate([np.arange(self.num_features, dtype=np.int32), word_ids])

        keys = keys[pair_ids >= 0]
        keys = id_of_number[keys >> 32].astype(np.int64) << 32 | id_of_number[keys & 0xFFFFFFFF]
        keys = np.concatenate([self.pair_keys, keys])
        order = np.argsort(keys)
        extended = type(self)(
            self.words + [word for word, is_kept in zip(new_words, (word_ids >= 0).tolist(), strict=True) if is_kept],
            np.concatenate([self.word_ids, word_ids[word_ids >= 0]]),
            keys[order],
            np.concatenate([self.pair_ids, pair_ids[pair_ids >= 0]])[order],
            np.concatenate([self.idf, inverse_document_frequency(counts[chosen], sum(map(len, groups)))]),
            self.read_options,
        )
        renumbered = ((Ragged(batch.offsets, id_of_number[batch.ids]) for batch in group) for group in numbered)
        return extended, [extended._features(group) for group in renumbered]

    def _new_pairs(self, batches: list[Ragged]) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the unknown pairs that are in two rows or more, and in how many rows each is."""
        seen = np.concatenate([np.zeros(0, np.int64), *map(_pairs_once_a_row, batches)])
        keys, counts = np.unique(seen, return_counts=True)
        is_new = (counts >= 2) & ~np.isin(keys, self.pair_keys, assume_unique=True)
        return keys[is_new], counts[is_new]

    def _bags(self, words: Ragged) -> Ragged:
        row_of, ids = row_of_each(words), words.ids
        if len(self.pair_keys):
            pair_rows, keys = _pairs(row_of, ids)
            places = np.searchsorted(self.pair_keys, keys).clip(max=len(self.pair_keys) - 1)
            found = self.pair_keys[places] == keys
            row_of, ids = (
                np.concatenate([row_of, pair_rows[found]]),
                np.concatenate([ids, self.pair_ids[places[found]]]),
            )
        known = ids >= 0
        counts = count_entries(row_of[known], ids[known], len(words))
        assert counts.values is not None
        return weigh(Ragged(counts.offsets, counts.ids, 1 + np.log(counts.values, dtype=np.float64)), self.idf)

    def _features(self, batches: Iterable[Ragged]) -> Features:
        bags = list(map(self._bags, batches))
        return Features(bags[0] if len(bags) == 1 else join_rows(bags))

    def transform(self, inputs: Any) -> Features:
        if isinstance(inputs, SparseRows) or (isinstance(inputs, np.ndarray) and inputs.ndim != 1):
            raise UserError(f"this model takes text, but the input holds {kind_of(inputs)} features; if it is text "
                            "that looks like numbers, set format=text")  # fmt: skip
        if isinstance(inputs, str):
            raise UserError("the inputs must be a list of texts; put a single text in a list")
        for row, text in enumerate(inputs if isinstance(inputs, list | tuple | np.ndarray) else ()):
            if not isinstance(text, str):
                raise RowError(row, f"this model takes text, but got {type(text).__name__} {text!r:.60}")
        return self._features(_word_rows(inputs, lambda words: map(self.vocabulary.get, words, repeat(-1))))

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "words.txt").write_bytes("\n".join(self.words).encode())  # No word holds white space.
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))
        return {"read_options": self.read_options}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        arrays = {name: load_array(folder / f"{name}.npy", dtype) for name, dtype in _ARRAYS.items()}
        words = (folder / "words.txt").read_bytes().decode(errors="replace").split()
        ids = np.sort(np.concatenate([arrays["word_ids"], arrays["pair_ids"]]))
        sizes_agree = len(words) == len(arrays["word_ids"]) and len(arrays["pair_keys"]) == len(arrays["pair_ids"])
        if not (sizes_agree and np.array_equal(ids, np.arange(len(arrays["idf"])))):
            raise UserError(f"{folder}: the vocabulary's files do not agree; copy the model again")
        return cls(words, **arrays, read_options=options.get("read_options", {}))


FEATURIZER = TextFeaturizer
