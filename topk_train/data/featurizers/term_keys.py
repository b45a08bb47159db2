"""Finds many strings at once by their 64-bit hashes, in NumPy, so that threads can share the work.

Among a million terms, two have the same key with a chance of about 1 in 30 million. Keys are never saved.
"""

from functools import cache

import numpy as np

from topk_train.data.mapped import row_ranges
from topk_train.data.texts import Texts

_BASE = 0xD1342543DE82EF95
_BYTES_PER_PASS = 1 << 18


def _powers(count: int) -> np.ndarray:
    return np.full(count, _BASE, np.uint64).cumprod()


@cache
def _usual_powers() -> np.ndarray:
    return _powers(4 * _BYTES_PER_PASS)


def keys_of_spans(data: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The key of each `data[start:stop]`: a polynomial in its bytes, which running sums give for any span."""
    powers = _usual_powers() if _BYTES_PER_PASS // 8 < len(data) < 4 * _BYTES_PER_PASS else _powers(len(data) + 1)
    sums = np.zeros(len(data) + 1, np.uint64)
    np.multiply(powers[: len(data)], data + np.uint8(1), out=sums[1:])  # UTF-8 has no byte 255.
    sums.cumsum(out=sums)
    # These factors move every span to the same place.
    return (sums[stops] - sums[starts]) * powers[len(data) - starts] * np.uint64(pow(_BASE, -len(data), 2**64))


def keys_of(strings: Texts) -> np.ndarray:
    """The key of each string."""
    parts = (strings.part(*rows) for rows in row_ranges(strings.offsets, _BYTES_PER_PASS))
    return np.concatenate([keys_of_spans(part.data, part.offsets[:-1], part.offsets[1:]) for part in parts])


class KeyTable:
    """Maps distinct keys to ids. The keys are sorted, and their first bits say where to start looking.

    Example:
        >>> table = KeyTable(keys_of(Texts.of(["tea", "thé"])), np.array([4, 7]))
        >>> table.find(keys_of(Texts.of(["thé", "ink"]))).tolist()
        [7, -1]
    """

    def __init__(self, keys: np.ndarray, ids: np.ndarray) -> None:
        order, bits = keys.argsort(), len(keys).bit_length() + 1
        self._keys = np.append(keys[order], np.uint64(2**64 - 1))  # Every search ends here at the latest.
        self._ids = np.append(ids[order], -1).astype(np.int32)
        self._shift = np.uint64(64 - bits)
        sizes = np.bincount((keys >> self._shift).view(np.int64), minlength=1 << bits)
        self._starts = (sizes.cumsum() - sizes).astype(np.int32)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's id, or -1."""
        places = self._starts[(keys >> self._shift).view(np.int64)].astype(np.int64)
        searching = np.flatnonzero(self._keys[places] < keys)
        while len(searching):
            places[searching] += 1
            searching = searching[self._keys[places[searching]] < keys[searching]]
        return np.where(self._keys[places] == keys, self._ids[places], np.int32(-1))
