"""Hashes the words, runs of words and runs of characters of many texts at once."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from topk_train.data.featurizers.folding import fold_marks
from topk_train.data.featurizers.words import split_words
from topk_train.data.rows import offsets_of

MAX_CHARACTERS = 20_000  # Of a text; the rest is not read.
GRAM_LENGTH = 4
# Saved models hold hashes, so these never change. The base is odd, and so has an inverse modulo 2**64.
BASE = 0x9E3779B97F4A7C15
INVERSE_BASE = pow(BASE, -1, 2**64)


def folded_words(text: str) -> list[str]:
    """The words of `text`, without case or optional marks."""
    words = split_words(text, attach_marks=True)
    return words if text.isascii() else list(map(fold_marks, words))


class Spans(NamedTuple):
    """Stretches of text in reading order. Equal stretches have equal keys."""

    keys: np.ndarray  # uint64
    rows: np.ndarray  # The text that each is in.
    positions: np.ndarray  # How many of that text's words stand before it.


class SpacedTexts:
    """Texts as their folded words, with one space before and after each word.

    Example:
        >>> words = SpacedTexts(["Green tea", "TEA!"]).words()
        >>> words.rows.tolist(), words.positions.tolist(), bool(words.keys[1] == words.keys[2])
        ([0, 0, 1], [0, 1, 0], True)
    """

    def __init__(self, texts: Iterable[str]) -> None:
        spaced = [" ".join(["", *folded_words(text[:MAX_CHARACTERS]), ""]) for text in texts]
        self.offsets = offsets_of(list(map(len, spaced)))
        self.codes = np.frombuffer("".join(spaced).encode("utf-32-le", "replace"), np.uint32)
        self.spaces = np.flatnonzero(self.codes == ord(" "))
        self.first_spaces = np.searchsorted(self.spaces, self.offsets)
        self.word_counts = np.diff(self.first_spaces) - 1
        self.row_of_space = np.repeat(np.arange(len(spaced)), self.word_counts + 1)
        self.position_of_space = np.arange(len(self.spaces)) - self.first_spaces[self.row_of_space]
        self.words_after_space = self.word_counts[self.row_of_space] - self.position_of_space

    @cached_property
    def _prefix_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of code × BASE**place up to each place, and the powers that shift a stretch back to place 0."""
        sums = np.zeros(len(self.codes) + 1, np.uint64)
        np.cumsum(np.full(len(self.codes), BASE, np.uint64).cumprod() * self.codes, out=sums[1:])
        return sums, np.full(len(self.codes), INVERSE_BASE, np.uint64).cumprod()

    def _keys(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        sums, shifts = self._prefix_hashes
        return (sums[stops] - sums[starts]) * shifts[starts]

    def runs(self, spaces: np.ndarray, words: np.ndarray | int) -> Spans:
        """The runs of so many words that follow these places in `self.spaces`. They must end within their texts."""
        keys = self._keys(self.spaces[spaces], self.spaces[spaces + words])
        return Spans(keys, self.row_of_space[spaces], self.position_of_space[spaces])

    def words(self) -> Spans:
        return self.runs(np.flatnonzero(self.words_after_space), 1)

    def grams(self) -> Spans:
        """Every run of `GRAM_LENGTH` characters, spaces included, so that they also tell the order of words."""
        last_space = np.cumsum(self.codes == ord(" ")) - 1
        rows = self.row_of_space[last_space]
        starts = np.flatnonzero(np.arange(len(rows)) + GRAM_LENGTH <= self.offsets[rows + 1])
        return Spans(self._keys(starts, starts + GRAM_LENGTH), rows[starts], self.position_of_space[last_space[starts]])


def places_in(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each of `keys` stands in `sorted_keys`, or -1."""
    if len(sorted_keys) == 0:
        return np.full(len(keys), -1)
    places = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[places] == keys, places, -1)
