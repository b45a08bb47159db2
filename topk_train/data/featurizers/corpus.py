"""Counts the terms of training texts, from which a text featuriser chooses its vocabulary."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count

import numpy as np

from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.featurizers.words import is_unspaced, split_many
from topk_train.data.rows import count_entries, row_of_each
from topk_train.data.texts import Texts
from topk_train.ragged import Ragged

_BATCH = 32768
_ARROW_BYTES = 1 << 20  # Python splits less than this in the time that Arrow takes to load.
MIN_ROWS_OF_A_SPELLING = 5
FREE_TERMS = 2**16  # A vocabulary of this size makes a small model, so nothing is dropped from it.


def number_strings(rows: Iterable[list[str]]) -> tuple[Ragged, list[str]]:
    """Each row's strings as places in a list of the distinct strings, which is in order of first use."""
    places: dict[str, int] = defaultdict(count().__next__)
    offsets = [0]
    ids: list[int] = []
    for row in rows:
        ids += map(places.__getitem__, row)
        offsets.append(len(ids))
    return Ragged(np.array(offsets, np.int64), np.array(ids, np.int32)), list(places)


def split_batches(texts: Sequence[str], style: TextStyle) -> Iterator[tuple[Ragged, list[str]]]:
    """Batches of texts, each as `number_strings` gives their words."""
    for start in range(0, max(len(texts), 1), _BATCH):
        if isinstance(texts, Texts) and len(texts.data) > _ARROW_BYTES and not style.whole_strings:
            yield split_many(texts, start, start + _BATCH, style.fold_marks)
        else:
            yield number_strings(map(style.split, texts[start : start + _BATCH]))


def pair_keys_of(row_of: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of the first word, and the key, of each pair of neighbours. An unknown word (-1) makes it negative."""
    firsts = np.flatnonzero(row_of[1:] == row_of[:-1])
    return firsts, ids[firsts].astype(np.int64) << 32 | ids[firsts + 1]


class Corpus:
    """Groups of training texts, split into words once.

    Attributes:
        groups: For each group, its batches of rows, which hold places in `spellings`.
        spellings: The distinct words as they are spelled.
        word_numbers: For each spelling, the number of its folded word. A word of `vocabulary` has its id, and
            `new_words` are numbered from `first_new`.
        rows_with_word, rows_with_spelling: The rows that have each word, by its number, and each spelling.
        word_counts: The rows that have each of `new_words`.
    """

    def __init__(
        self, groups: Sequence[Sequence[str]], style: TextStyle, vocabulary: Mapping[str, int], first_new: int
    ) -> None:
        places: dict[str, int] = defaultdict(count().__next__)
        self.groups = [
            [
                Ragged(rows.offsets, np.fromiter(map(places.__getitem__, spellings), np.int32)[rows.ids])
                for rows, spellings in split_batches(texts, style)
            ]
            for texts in groups
        ]
        self.spellings = list(places)
        self.num_rows = sum(map(len, groups))
        numbers: dict[str, int] = defaultdict(count(first_new).__next__, vocabulary)
        self.word_numbers = np.fromiter(map(numbers.__getitem__, map(style.fold, self.spellings)), np.int32)
        self.new_words = list(numbers)[len(vocabulary) :]
        self.rows_with_word = self._count_rows(self.word_numbers, first_new + len(self.new_words))
        self.first_new, self.word_counts = first_new, self.rows_with_word[first_new:]
        self.rows_with_spelling = self.rows_with_word[self.word_numbers]
        if len(np.unique(self.word_numbers)) < len(self.spellings):
            self.rows_with_spelling = self._count_rows(np.arange(len(self.spellings)), len(self.spellings))

    def _count_rows(self, numbers: np.ndarray, size: int) -> np.ndarray:
        """In how many rows each number occurs, given the number of each spelling."""
        counts = np.zeros(size, np.int64)
        for rows in chain.from_iterable(self.groups):
            counts += np.bincount(count_entries(row_of_each(rows), numbers[rows.ids], len(rows)).ids, minlength=size)
        return counts

    def pairs(self, unspaced_only: bool) -> tuple[np.ndarray, np.ndarray]:
        """The keys of the pairs of neighbouring words, by their numbers, and the rows that have each."""
        numbers = self.word_numbers
        if unspaced_only:
            numbers = np.where(np.fromiter(map(is_unspaced, self.spellings), bool), numbers, -1)
        once_a_row = [np.zeros(0, np.int64)]
        for rows in chain.from_iterable(self.groups) if (numbers >= 0).any() else ():
            row_of = row_of_each(rows)
            firsts, keys = pair_keys_of(row_of, numbers[rows.ids])
            distinct, places = np.unique(keys[keys >= 0], return_inverse=True)
            once_a_row.append(distinct[count_entries(row_of[firsts[keys >= 0]], places, len(rows)).ids])
        return np.unique(np.concatenate(once_a_row), return_counts=True)

    def pieces(self, style: TextStyle) -> tuple[list[str], np.ndarray, Ragged]:
        """The distinct pieces, about how many rows have each (0 if it is of no use), and each spelling's pieces.

        Pieces that several words share are of use. One of a single word helps only with forms that training lacks, so
        the commonest of those fill what room a small vocabulary has. A whole marked spelling is of use if it is common
        beside another spelling of its word: marks then tell words apart, as Vietnamese tones do.
        """
        entries, pieces = number_strings(map(style.pieces, self.spellings))
        spelling_of = row_of_each(entries)
        by_spelling = count_entries(spelling_of, entries.ids, len(entries))
        by_word = count_entries(self.word_numbers[spelling_of].astype(np.int64), entries.ids, 0)
        is_useful = np.bincount(by_word.ids, minlength=len(pieces)) >= 2
        # A row with two words that share a piece counts twice, which saves a pass over all rows.
        counts = np.bincount(by_spelling.ids, self.rows_with_spelling[row_of_each(by_spelling)], len(pieces))
        counts = np.minimum(counts, self.num_rows).astype(np.int64)

        is_spelling = np.fromiter((piece[0] + piece[-1] == "<>" for piece in pieces), bool, len(pieces))
        lone = np.flatnonzero(~is_useful & ~is_spelling)
        room = max(0, FREE_TERMS - len(self.rows_with_word) - np.count_nonzero(is_useful))
        is_useful[lone[np.argsort(-counts[lone], kind="stable")[:room]]] = True

        rows_with_others = self.rows_with_word[self.word_numbers] - self.rows_with_spelling
        is_contrasting = np.minimum(self.rows_with_spelling, rows_with_others) >= MIN_ROWS_OF_A_SPELLING
        is_useful[entries.ids[is_contrasting[spelling_of] & is_spelling[entries.ids]]] = True
        return pieces, counts * is_useful, entries

    def make_room(
        self, piece_counts: np.ndarray, is_old_piece: np.ndarray, pieces_of_spelling: Ragged
    ) -> tuple[np.ndarray, np.ndarray]:
        """The counts of the new words and pieces, with 0 for those that are dropped to keep a large model's size.

        There are no more pieces than words. In turn, a word of a single row is dropped if most of its pieces are kept.
        """
        piece_counts, word_counts = piece_counts.copy(), self.word_counts.copy()
        piece_counts[np.argsort(-piece_counts, kind="stable")[max(FREE_TERMS, len(word_counts)) :]] = 0
        if len(self.rows_with_word) + np.count_nonzero(piece_counts) > FREE_TERMS:
            is_kept = (is_old_piece | (piece_counts > 0))[pieces_of_spelling.ids]
            kept_pieces = np.bincount(row_of_each(pieces_of_spelling), is_kept, len(self.spellings))
            is_covered = (kept_pieces > 0) & (2 * kept_pieces >= pieces_of_spelling.lengths)
            covered = self.word_numbers[is_covered & (self.word_numbers >= self.first_new)] - self.first_new
            word_counts[covered[word_counts[covered] == 1]] = 0
        return word_counts, piece_counts
