"""Counts and weighs the terms of texts whose words have been looked up."""

import numpy as np

from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.mapped import row_ranges
from topk_train.data.rows import join_rows, offsets_of, row_of_each, slice_rows, weigh
from topk_train.ragged import Ragged

START_WORDS = 12  # About a title's length. The bonus for a text's start falls by a factor of e over this many words.
_TERMS_PER_PASS = 1 << 17  # The temporary arrays then fit in a core's cache.
_POSITION_BITS = 8
_LAST_POSITION = (1 << _POSITION_BITS) - 1


def pair_keys_of(row_of: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of the first word, and the key, of each pair of neighbours. An unknown word (-1) makes it negative."""
    firsts = np.flatnonzero(row_of[1:] == row_of[:-1])
    return firsts, ids[firsts].astype(np.int64) << 32 | ids[firsts + 1]


class TermWeights:
    """The one formula for a text's bag, in training and in serving. The arguments are a `TextFeaturizer`'s fields."""

    def __init__(self, style: TextStyle, pair_keys: np.ndarray, pair_ids: np.ndarray, idf: np.ndarray) -> None:
        self.pair_keys, self.pair_ids, self.idf = pair_keys, pair_ids, idf
        self._starts_a_pair = np.zeros(len(idf) + 1, bool)  # The last entry is for an unknown word.
        self._starts_a_pair[(pair_keys >> 32).clip(0, len(idf))] = True
        self._words_with_pieces = style.words_with_pieces
        self._count_at_position = 1 + style.start_weight * np.exp(-np.arange(_LAST_POSITION + 1) / START_WORDS)

    def spellings_with_pieces(self, rows: Ragged, num_spellings: int) -> np.ndarray:
        """The spellings that stand near enough to the start of some row for their pieces to count."""
        if self._words_with_pieces is None:
            return np.arange(num_spellings)
        positions = np.arange(len(rows.ids)) - rows.offsets[:-1].repeat(rows.lengths)
        is_leading = np.zeros(num_spellings, bool)
        is_leading[rows.ids[positions < self._words_with_pieces]] = True
        return np.flatnonzero(is_leading)

    def bags_in_passes(self, rows: Ragged, word_ids: np.ndarray, pieces: Ragged | None) -> Ragged:
        """`bags`, for any number of rows."""
        most_terms = rows.offsets if pieces is None else offsets_of(1 + pieces.lengths[rows.ids])[rows.offsets]
        spans = row_ranges(most_terms, _TERMS_PER_PASS)
        return join_rows([self.bags(slice_rows(rows, *span), word_ids, pieces) for span in spans])

    def bags(self, rows: Ragged, word_ids: np.ndarray, pieces: Ragged | None) -> Ragged:
        """The weighted terms of `rows`.

        Args:
            rows: Each text's words, as places in `word_ids` and `pieces`.
            word_ids: Each spelling's word, or -1 if it is unknown.
            pieces: The ids of each spelling's known pieces, if pieces count.
        """
        # An occurrence of a term is one number, so that one sort groups them: row, term, and position in the text.
        spellings = rows.ids.astype(np.int64)
        row_of, ids = row_of_each(rows), word_ids[spellings].astype(np.int64)
        positions = np.minimum(np.arange(len(ids)) - rows.offsets[row_of], _LAST_POSITION)
        places = row_of << (32 + _POSITION_BITS) | positions
        parts = [(places | ids << _POSITION_BITS)[ids >= 0]]
        if len(self.pair_keys) and self._starts_a_pair[ids].any():
            firsts, keys = pair_keys_of(row_of, ids)
            nearest = np.minimum(self.pair_keys.searchsorted(keys), len(self.pair_keys) - 1)
            pairs = places[firsts] | self.pair_ids[nearest].astype(np.int64) << _POSITION_BITS
            parts.append(pairs[self.pair_keys[nearest] == keys])
        if pieces is not None:
            leading = slice(None) if self._words_with_pieces is None else positions < self._words_with_pieces
            used = pieces.take(spellings[leading])
            parts.append(places[leading].repeat(used.lengths) | used.ids.astype(np.int64) << _POSITION_BITS)
        occurrences = np.concatenate(parts)
        occurrences.sort()

        entries = occurrences >> _POSITION_BITS
        is_first = np.ones(len(entries), bool)
        is_first[1:] = entries[1:] != entries[:-1]
        firsts = is_first.nonzero()[0]
        counts = np.add.reduceat(self._count_at_position[occurrences & _LAST_POSITION], firsts)
        entries = entries[firsts]
        offsets = entries.searchsorted(np.arange(len(rows) + 1) << 32)
        return weigh(Ragged(offsets, entries.astype(np.int32), 1 + np.log(counts)), self.idf)
