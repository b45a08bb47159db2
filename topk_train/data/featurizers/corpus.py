"""Counts the terms of training texts, from which a text featuriser chooses its vocabulary.

The texts are read in batches on all cores, and the memory does not grow with their number.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from topk_train.data.featurizers.split_texts import Pieces, Spellings, SplitTexts, text_batches
from topk_train.data.featurizers.term_bags import pair_keys_of
from topk_train.data.featurizers.term_keys import KeyTable
from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.featurizers.words import are_unspaced
from topk_train.data.machine import in_threads
from topk_train.data.rows import row_of_each
from topk_train.data.spool import is_on_disk
from topk_train.data.tally import Tally, group_keys
from topk_train.data.texts import Texts

Result = TypeVar("Result")

MIN_ROWS_OF_A_SPELLING = 5
FREE_TERMS = 2**16  # A vocabulary of this size makes a small model, so nothing is dropped from it.
LEAST_CANDIDATES = 2**19  # Of each kind of term. Words that are too rare for the vocabulary still lend it pieces.
KEPT_BYTES = 1 << 26  # So much text stays in memory once it is split. More is split again for each pass.


def _once_each(holders: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct pairs of a holder, such as a row, and an id that it holds."""
    pairs = holders << 32 | ids
    pairs.sort()
    is_first = np.ones(len(pairs), bool)
    is_first[1:] = pairs[1:] != pairs[:-1]
    pairs = pairs[is_first]
    return pairs >> 32, pairs & 0xFFFFFFFF


def _count_rows(batch: SplitTexts) -> list[np.ndarray]:
    """For each spelling, its part of the rows that have its word, and the rows that have the spelling itself."""
    rows, spellings = _once_each(row_of_each(batch.rows), batch.rows.ids)
    with_spelling = np.bincount(spellings, minlength=len(batch.spellings))
    words = group_keys(batch.spellings.word_keys)[1]
    # A row that spells a word in two ways counts once for the word.
    shared = np.flatnonzero((np.bincount(words) > 1)[words][spellings])
    repeats = np.delete(shared, group_keys(rows[shared] << 32 | words[spellings[shared]])[0])
    return [with_spelling - np.bincount(spellings[repeats], minlength=len(batch.spellings)), with_spelling]


@dataclass(frozen=True)
class CountedPieces:
    """Pieces of words, with about how many rows have each, which is 0 if it is of no use.

    Attributes:
        worth: Those rows less the ones that a single word accounts for, since the word's own feature covers them.
    """

    strings: Texts
    keys: np.ndarray
    counts: np.ndarray
    worth: np.ndarray


class Corpus:
    """Groups of training texts, and the counts of their words.

    Args:
        groups: The texts. The first group is the training rows'.
        style: How they are cut into words.
        known: The ids of the words that a featuriser has already.
        first_new: The number of the first word that it lacks.
        max_features: The most terms that may be chosen. Rarer ones than that allows are left out here.

    Attributes:
        spellings: The distinct words as they are spelled, in order of first use.
        word_numbers: For each spelling, the number of its word: its id if it is known.
        new_words: The words that are numbered from `first_new`.
        rows_with_word, rows_with_spelling: The rows that have each word, by its number, and each spelling.
        word_counts: The rows that have each of `new_words`.
        new_word_share: The Good-Turing estimate of the share of a new text's words that no training row has.
        training_words: How many words the first group holds.
    """

    def __init__(
        self, groups: Sequence[Texts], style: TextStyle, known: KeyTable, first_new: int, max_features: int
    ) -> None:
        self.groups, self.style, self.first_new = groups, style, first_new
        self.num_rows, self.training_words = sum(map(len, groups)), 0
        self._may_spill, self._most = any(map(is_on_disk, groups)), max(LEAST_CANDIDATES, max_features)
        self._kept: list[list[SplitTexts]] = []
        tally = self._count_spellings()
        counted = tally.commonest(self._most)
        self.spellings = Spellings.of(counted.strings or Texts.of([]), style)

        firsts, word_of = group_keys(self.spellings.word_keys)
        numbers = known.find(self.spellings.word_keys[firsts])
        new_firsts = np.sort(firsts[numbers < 0])
        numbers[word_of[new_firsts]] = np.arange(first_new, first_new + len(new_firsts))
        self._first_spellings = firsts
        self.word_numbers, self.new_words = numbers[word_of], self.spellings.words.take(new_firsts)
        rows_with_word = np.bincount(self.word_numbers, counted.counts[:, 0], first_new + len(new_firsts))
        self.rows_with_word, self.rows_with_spelling = rows_with_word.astype(np.int64), counted.counts[:, 1].copy()
        self.word_counts = self.rows_with_word[first_new:]
        singles_left_out = tally.singles - np.count_nonzero(counted.counts[:, 0] == 1)
        self.new_word_share = float(np.count_nonzero(self.word_counts == 1) + singles_left_out) / max(1, tally.total)

    def _count_spellings(self) -> Tally:
        tally, fits = Tally(self._may_spill), sum(len(texts.data) for texts in self.groups) <= KEPT_BYTES
        kept: list[list[SplitTexts]] = [[] for _ in self.groups]
        for group in range(len(self.groups)):
            for batch, counts in self.map(lambda batch: (batch, _count_rows(batch)), group):
                tally.add(batch.spellings.keys, counts, batch.spellings.written)
                self.training_words += len(batch.rows.ids) if group == 0 else 0
                if fits:
                    kept[group].append(batch)
        self._kept = kept if fits else []
        return tally

    def map(self, function: Callable[[SplitTexts], Result], group: int) -> Iterator[Result]:
        """Call `function` on each batch of a group, on all cores."""
        if self._kept:
            return in_threads(function, self._kept[group])
        batches = text_batches(self.groups[group], self.style)
        return in_threads(lambda texts: function(SplitTexts.of(texts, self.style)), batches)

    def pairs(self, unspaced_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """The ascending keys of the pairs of neighbouring words, by their numbers, and the rows that have each."""
        firsts = self._first_spellings
        if unspaced_only:
            firsts = firsts[are_unspaced(self.spellings.written)[firsts]]
        if not len(firsts):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        numbers = KeyTable(self.spellings.word_keys[firsts], self.word_numbers[firsts])

        def count(batch: SplitTexts) -> tuple[np.ndarray, list[np.ndarray]]:
            row_of = row_of_each(batch.rows)
            places, keys = pair_keys_of(row_of, numbers.find(batch.spellings.word_keys)[batch.rows.ids])
            places, keys = places[keys >= 0], keys[keys >= 0]
            distinct, pair_of = group_keys(keys)
            rows = np.bincount(_once_each(row_of[places], pair_of)[1], minlength=len(distinct))
            return keys[distinct], [rows]

        tally = Tally(self._may_spill)
        for group in range(len(self.groups)):
            for keys, counts in self.map(count, group):
                tally.add(keys, counts)
        counted = tally.commonest(self._most)
        order = counted.keys.argsort()
        keys = counted.keys[order].astype(np.int64)
        # A word's count lacks any rare spellings that were left out, and no pair may seem commoner than its words.
        most = np.minimum(self.rows_with_word[keys >> 32], self.rows_with_word[keys & 0xFFFFFFFF])
        return keys, np.minimum(counted.counts[order, 0].astype(np.int64), most)

    def _map_pieces(
        self, function: Callable[[Pieces, np.ndarray], Result], places: np.ndarray, style: TextStyle
    ) -> Iterator[Result]:
        """Call `function` with some of the spellings at `places` at a time, and with their pieces."""
        parts = self.spellings.passes(places, style)
        return in_threads(lambda part: function(Pieces.of(self.spellings, part, style), part), parts)

    def pieces(self, style: TextStyle) -> CountedPieces:
        """The pieces that `style` cuts the words into.

        Pieces that several words share are of use. One of a single word helps only with forms that training lacks, so
        the commonest of those fill what room a small vocabulary has. A whole marked spelling is of use if it is common
        beside another spelling of its word: marks then tell words apart, as Vietnamese tones do.
        """
        is_first_spelling = np.zeros(len(self.spellings), bool)
        is_first_spelling[self._first_spellings] = True
        rows_with_others = self.rows_with_word[self.word_numbers] - self.rows_with_spelling
        is_contrasting = np.minimum(self.rows_with_spelling, rows_with_others) >= MIN_ROWS_OF_A_SPELLING

        def count(pieces: Pieces, places: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], Texts]:
            keys = pieces.keys()
            firsts, piece_of = group_keys(keys)
            owners, held = _once_each(pieces.owners, piece_of)
            # A row with two words that share a piece counts twice, which saves a pass over all rows.
            rows = self.rows_with_spelling[places]
            weights = (rows, rows * rows, is_first_spelling[places], is_contrasting[places])
            order = firsts.argsort()
            counts = [np.bincount(held, weight[owners], len(firsts))[order] for weight in weights]
            return keys[firsts[order]], counts, pieces.strings(firsts[order])

        tally = Tally(self._may_spill)
        for counted_part in self._map_pieces(count, np.arange(len(self.spellings)), style):
            tally.add(*counted_part)
        counted = tally.commonest(self._most)
        strings, (rows, squares, words, contrasting) = counted.strings or Texts.of([]), counted.counts.T
        counts = np.minimum(rows, self.num_rows).astype(np.int64)

        ends = strings.data[strings.offsets[:-1]], strings.data[strings.offsets[1:] - 1]
        is_spelling, is_useful = (ends[0] == ord("<")) & (ends[1] == ord(">")), words >= 2
        lone = np.flatnonzero(~is_useful & ~is_spelling)
        room = max(0, FREE_TERMS - len(self.rows_with_word) - np.count_nonzero(is_useful))
        is_useful[lone[np.argsort(-counts[lone], kind="stable")[:room]]] = True
        is_useful |= is_spelling & (contrasting > 0)
        # squares / rows is the count of the word that a typical occurrence of the piece stands in.
        worth = np.where(is_spelling, counts, np.minimum(counts, rows - squares / rows))
        return CountedPieces(strings, counted.keys, counts * is_useful, worth)

    def make_room(self, pieces: CountedPieces, is_old: np.ndarray, style: TextStyle) -> tuple[np.ndarray, np.ndarray]:
        """The counts of the new words and pieces, with 0 for those that are dropped to keep a large model's size.

        There are no more pieces than words. In turn, a word of a single row is dropped if most of its pieces are kept.
        """
        piece_counts, word_counts = pieces.counts * ~is_old, self.word_counts.copy()
        piece_counts[np.argsort(-piece_counts, kind="stable")[max(FREE_TERMS, len(word_counts)) :]] = 0
        if len(self.rows_with_word) + np.count_nonzero(piece_counts) <= FREE_TERMS:
            return word_counts, piece_counts
        kept_keys = pieces.keys[is_old | (piece_counts > 0)]
        kept = KeyTable(kept_keys, np.zeros(len(kept_keys), np.int32))

        def covered(own: Pieces, places: np.ndarray) -> np.ndarray:
            kept_pieces = np.bincount(own.owners, kept.find(own.keys()) >= 0, len(places))
            return places[(kept_pieces > 0) & (2 * kept_pieces >= np.bincount(own.owners, minlength=len(places)))]

        is_single = (self.word_numbers >= self.first_new) & (self.rows_with_word[self.word_numbers] == 1)
        for places in self._map_pieces(covered, np.flatnonzero(is_single), style):
            word_counts[self.word_numbers[places] - self.first_new] = 0
        return word_counts, piece_counts
