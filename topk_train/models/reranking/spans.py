"""Hashes the words and the runs of characters of many texts at once, and looks such hashes up."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from topk_train.data.featurizers.folding import fold_marks
from topk_train.data.featurizers.words import split_words
from topk_train.data.rows import offsets_of
from topk_train.models.reranking.loops import helper, loop

MAX_CHARACTERS = 20_000  # Of a text; the rest is not read.
GRAM_LENGTH = 4
SPACE = 32
MULTIPLIER = 0x2545F4914F6CDD1D  # Saved models hold hashes, so this never changes.


def folded_words(text: str) -> list[str]:
    """The words of `text`, without case or optional marks."""
    words = split_words(text, attach_marks=True)
    return words if text.isascii() else [word if word.isascii() else fold_marks(word) for word in words]


class Spans(NamedTuple):
    """Stretches of each text, in reading order. Equal stretches have equal keys."""

    offsets: np.ndarray  # Where each text's stretches start.
    keys: np.ndarray  # int64
    positions: np.ndarray  # How many of the text's words stand before each.


class Terms(NamedTuple):
    """The distinct known terms of each text."""

    offsets: np.ndarray
    ids: np.ndarray
    positions: np.ndarray  # Of a term's first use.
    counts: np.ndarray


@helper
def _extend(key: np.int64, part: np.int64) -> np.int64:
    """The hash of a sequence, from that of its start and one more part."""
    key = (key ^ part) * MULTIPLIER
    return key ^ (key >> 32 & 0xFFFFFFFF)


class SpacedTexts:
    """Texts as their folded words, with one space before and after each word.

    Example:
        >>> words = SpacedTexts(["Green tea", "TEA!"]).words
        >>> words.offsets.tolist(), words.positions.tolist(), bool(words.keys[1] == words.keys[2])
        ([0, 2, 3], [0, 1, 0], True)
    """

    def __init__(self, texts: Iterable[str]) -> None:
        spaced = [" ".join(["", *folded_words(text[:MAX_CHARACTERS]), ""]) for text in texts]
        self.offsets = offsets_of(list(map(len, spaced)))
        self.codes = np.frombuffer("".join(spaced).encode("utf-32-le", "replace"), np.int32)

    @cached_property
    def words(self) -> Spans:
        """Every word."""
        return Spans(*_hash_spans(self.offsets, self.codes, 0))

    @cached_property
    def grams(self) -> Spans:
        """Every run of `GRAM_LENGTH` characters, spaces included, so that they also tell the order of words."""
        return Spans(*_hash_spans(self.offsets, self.codes, GRAM_LENGTH))

    def phrase_keys(self) -> np.ndarray:
        """For each word, the hash of its text's words up to and with it."""
        return _hash_phrases(self.words.offsets, self.words.keys)


@loop
def _hash_spans(offsets: np.ndarray, codes: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """The runs of `length` characters, or with a length of 0 the words."""
    span_offsets, size = np.zeros(len(offsets), np.int64), 0
    keys, positions = np.empty(len(codes), np.int64), np.empty(len(codes), np.int32)
    for row in range(len(offsets) - 1):
        position = -1
        for start in range(offsets[row], offsets[row + 1] - max(1, length - 1)):
            position += int(codes[start] == SPACE)
            if length or codes[start] == SPACE:
                key, place = np.int64(0), start + int(length == 0)
                while (place < start + length) if length else (codes[place] != SPACE):
                    key = _extend(key, np.int64(codes[place]))
                    place += 1
                keys[size], positions[size] = key, position
                size += 1
        span_offsets[row + 1] = size
    return span_offsets, keys[:size], positions[:size]


@loop
def _hash_phrases(offsets: np.ndarray, words: np.ndarray) -> np.ndarray:
    keys = np.empty(len(words), np.int64)
    for row in range(len(offsets) - 1):
        key = np.int64(0)
        for word in range(offsets[row], offsets[row + 1]):
            key = keys[word] = _extend(key, words[word])
    return keys


@dataclass(frozen=True)
class KeyTable:
    """Numbers a set of hashes, and finds one in a step or two: its highest bits say where to look."""

    keys: np.ndarray  # Ascending. A key's id is its place.
    bucket_starts: np.ndarray

    @classmethod
    def build(cls, keys: np.ndarray) -> Self:
        """The table of the distinct ones among `keys`."""
        keys = np.sort(keys)
        keys = np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))
        sizes = np.bincount(_bucket_of(keys, len(keys) + 1), minlength=len(keys) + 1)
        return cls(keys, offsets_of(sizes).astype(np.int32))

    def __len__(self) -> int:
        return len(self.keys)

    def terms_in(self, spans: Spans) -> Terms:
        """The keys of the table that each text has among its `spans`."""
        return Terms(*_find_terms(*spans, self.keys, self.bucket_starts, scratch=len(self)))

    def phrases_in(self, words: Spans, is_wanted: np.ndarray) -> tuple[Terms, np.ndarray]:
        """The wanted runs of words in each text, for a table that also has every start of such a run.

        With them comes whether each is somewhere not just a part of a longer one.
        """
        found = _find_phrases(words.offsets, words.keys, self.keys, self.bucket_starts, is_wanted, scratch=len(self))
        return Terms(*found[:4]), found[4]


@helper
def _bucket_of(key: np.ndarray, buckets: int) -> np.ndarray:
    return ((key >> 33) + 2**30) * buckets >> 31


@helper
def _id_of(key: np.int64, keys: np.ndarray, bucket_starts: np.ndarray) -> int:
    bucket = _bucket_of(key, len(bucket_starts) - 1)
    for place in range(bucket_starts[bucket], bucket_starts[bucket + 1]):
        if keys[place] == key:
            return place
    return -1


@loop
def _find_terms(
    offsets: np.ndarray,
    span_keys: np.ndarray,
    span_positions: np.ndarray,
    keys: np.ndarray,
    bucket_starts: np.ndarray,
    place_of: np.ndarray,
) -> tuple[np.ndarray, ...]:
    found_offsets, ids, size = np.zeros(len(offsets), np.int64), np.empty(len(span_keys), np.int32), 0
    positions, counts = np.empty(len(ids), np.int32), np.zeros(len(ids), np.int32)
    for row in range(len(offsets) - 1):
        for span in range(offsets[row], offsets[row + 1]):
            term = _id_of(span_keys[span], keys, bucket_starts)
            if term >= 0:
                if place_of[term] == 0:
                    ids[size], positions[size] = term, span_positions[span]
                    size += 1
                    place_of[term] = size
                counts[place_of[term] - 1] += 1
        for place in range(found_offsets[row], size):
            place_of[ids[place]] = 0
        found_offsets[row + 1] = size
    return found_offsets, ids[:size], positions[:size], counts[:size]


@loop
def _find_phrases(
    offsets: np.ndarray,
    words: np.ndarray,
    keys: np.ndarray,
    bucket_starts: np.ndarray,
    is_wanted: np.ndarray,
    place_of: np.ndarray,
) -> tuple[np.ndarray, ...]:
    most_for_a_word = 4  # A text has room for so many distinct phrases for each of its words.
    found_offsets, ids, size = np.zeros(len(offsets), np.int64), np.empty(most_for_a_word * len(words), np.int32), 0
    positions, counts, stands_alone = np.empty_like(ids), np.zeros_like(ids), np.zeros_like(ids)
    for row in range(len(offsets) - 1):
        room, reached = size + most_for_a_word * (offsets[row + 1] - offsets[row]), -1
        for start in range(offsets[row], offsets[row + 1]):
            key, longest = np.int64(0), -1
            for last in range(start, offsets[row + 1]):
                key = _extend(key, words[last])
                phrase = _id_of(key, keys, bucket_starts)
                if phrase < 0:
                    break
                if is_wanted[phrase] and place_of[phrase] == 0 and size < room:
                    ids[size], positions[size] = phrase, start - offsets[row]
                    size += 1
                    place_of[phrase] = size
                if place_of[phrase]:
                    counts[place_of[phrase] - 1] += 1
                    if last > reached:  # No phrase that starts earlier, or here, goes as far.
                        reached, longest = last, place_of[phrase] - 1
            if longest >= 0:
                stands_alone[longest] = 1
        for place in range(found_offsets[row], size):
            place_of[ids[place]] = 0
        found_offsets[row + 1] = size
    return found_offsets, ids[:size], positions[:size], counts[:size], stands_alone[:size]
