"""Finds the known word that a mistyped word stands for."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from topk_train.data.rows import offsets_of

MIN_LETTERS = 5  # One edit turns most shorter words into another real word.
MAX_LETTERS = 40
_WORDS_PER_PASS = 1024
# A string's hash is the sum of its code points, each times the random factor of its place. Whole words and words with
# a gap have factors of their own, so that neither is taken for the other. NumPy keeps this stream the same for good.
_WHOLE, _GAPPED = np.random.PCG64(0).random_raw((2, MAX_LETTERS + 1))


def _with_a_gap(length: int) -> list[np.ndarray]:
    """The factors of a word with each of its letters blanked out in turn."""
    return [np.where(np.arange(length) == place, 0, _GAPPED[:length]) for place in range(length)]


@cache
def _factors_of_edits(length: int) -> np.ndarray:
    """The matrix that turns a word's code points into the hashes of its edits, shape (length, edits).

    A shorter word is padded with zeros, which add nothing.
    """
    edits = _with_a_gap(length)  # A wrong letter.
    edits += [np.delete(_GAPPED[: length + 1], place) for place in range(length + 1)]  # A missing letter.
    edits += [np.insert(_WHOLE[: length - 1], place, 0) for place in range(length)]  # A letter too many.
    edits += [_WHOLE[[*range(place - 1), place, place - 1, *range(place + 1, length)]] for place in range(1, length)]
    return np.stack(edits, axis=1)


def _may_be_mistyped(word: str) -> bool:
    """A word with a digit is a code, and is exact."""
    return MIN_LETTERS - 1 <= len(word) <= MAX_LETTERS and (word.isalpha() or not any(map(str.isdigit, word)))


class Speller:
    """Looks for known words that are one edit away: a letter added, dropped, replaced, or swapped with the next.

    It keeps the hash of each known word, whole and with a gap for each letter, so that no alphabet has to be tried.
    The word's id fills a hash's last bits. That leaves a chance of a false match: one in three million for a typo
    among 100,000 words, and one in 40,000 among a million.

    Args:
        words: The known words.
        ids: Their ids. Commoner words have lower ids.

    Example:
        >>> Speller(["thermodynamics", "zebra"], np.arange(2)).nearest(["thermodynamcs", "zebar", "quartz"]).tolist()
        [0, 1, -1]
    """

    def __init__(self, words: Sequence[str], ids: np.ndarray) -> None:
        self._id_limit = np.uint64(1 << int(ids.max(initial=0) + 1).bit_length())
        self._hash_bits = ~(self._id_limit - np.uint64(1))
        lengths = np.fromiter(map(len, words), np.int64, len(words))
        codes, starts = np.frombuffer("".join(words).encode("utf-32-le"), "<u4"), offsets_of(lengths)
        is_used = (lengths >= MIN_LETTERS) & (lengths <= MAX_LETTERS + 1)
        self._entries = np.empty(np.sum(lengths[is_used] + 1) + 1, np.uint64)
        self._entries[-1], filled = 2**64 - 1, 0  # Every search ends at the last entry at the latest.
        for length in np.flatnonzero(np.bincount(lengths[is_used])).tolist():
            places = np.flatnonzero(lengths == length)
            letters = codes[starts[places, None] + np.arange(length)].astype(np.uint64)
            entries = self._entries[filled : filled + len(places) * (length + 1)].reshape(len(places), -1)
            entries[:, 0] = letters @ _WHOLE[:length]
            letters *= _GAPPED[:length]
            np.subtract(letters.sum(axis=1, keepdims=True), letters, out=entries[:, 1:])
            entries &= self._hash_bits
            entries |= ids[places, None].astype(np.uint64)
            filled += entries.size
        self._entries.sort()

    def nearest(self, words: Sequence[str]) -> np.ndarray:
        """For each word, the id of the commonest known word within one edit, or -1."""
        found = np.full(len(words), -1, np.int32)
        places = [place for place, word in enumerate(words) if _may_be_mistyped(word)]
        places.sort(key=lambda place: len(words[place]))  # Words of a like length need little padding.
        for start in range(0, len(places), _WORDS_PER_PASS):
            part = places[start : start + _WORDS_PER_PASS]
            letters = np.array([words[place] for place in part]).view(np.uint32).reshape(len(part), -1)
            hashes = letters @ _factors_of_edits(letters.shape[1]) & self._hash_bits
            ids = (self._entries[self._entries.searchsorted(hashes)] - hashes).min(axis=1)
            found[part] = np.where(ids < self._id_limit, ids.view(np.int64), -1)
        return found
