"""Counts strings in bounded memory, so that a decision can rest on a whole file."""

from collections import Counter
from collections.abc import Mapping
from zlib import crc32


class Tally:
    """Exact counts for all distinct strings, or beyond `limit`, for a share of them that is picked by a hash.

    Which strings are kept does not depend on the order in which they come.
    """

    def __init__(self, limit: int) -> None:
        self.counts: Counter[str] = Counter()
        self._limit, self._hashes_below = limit, 1 << 32

    def add(self, counts: Mapping[str, int]) -> None:
        self.counts.update(counts if self._hashes_below == 1 << 32 else self._kept(counts))
        while len(self.counts) > self._limit:
            self._hashes_below //= 2
            self.counts = Counter(self._kept(self.counts))

    def _kept(self, counts: Mapping[str, int]) -> dict[str, int]:
        below = self._hashes_below
        return {text: count for text, count in counts.items() if crc32(text.encode("utf-8", "replace")) < below}
