"""Finds the known word that a mistyped word stands for."""

from bisect import bisect_left
from collections.abc import Mapping

MIN_LETTERS = 5  # One edit turns most shorter words into another real word.
MAX_LETTERS = 40
_LAST_CHARACTER = chr(0x10FFFF)


class Speller:
    """Looks for known words that are one edit away: a letter added, dropped, replaced, or swapped with the next.

    The sorted words serve as a trie, so that only letters which continue a known word are tried.

    Args:
        vocabulary: Each word's id. Commoner words have lower ids.

    Example:
        >>> speller = Speller({"thermodynamics": 0, "zebra": 1})
        >>> [speller.nearest(word) for word in ("thermodynamcs", "zebar", "quartz")]
        [0, 1, -1]
    """

    def __init__(self, vocabulary: Mapping[str, int]) -> None:
        self._ids = {word: number for word, number in vocabulary.items() if len(word) >= MIN_LETTERS}
        self._sorted_words = sorted(self._ids)
        self._known_extensions: dict[str, list[str]] = {}

    def nearest(self, word: str) -> int:
        """The id of the commonest known word within one edit, or -1. A word with a digit is a code, and is exact."""
        if not MIN_LETTERS - 1 <= len(word) <= MAX_LETTERS or any(map(str.isdigit, word)):
            return -1
        known = self._ids.keys() & self._edits(word)
        return min(map(self._ids.__getitem__, known), default=-1)

    def _edits(self, word: str) -> list[str]:
        edits: list[str] = []
        for place in range(len(word) + 1):
            head, tail, rest = word[:place], word[place:], word[place + 1 :]
            longer_heads = self._extensions(head)
            edits += head + rest, head + rest[:1] + tail[:1] + rest[1:]
            edits += [longer + ending for ending in (tail, rest) for longer in longer_heads]
            if word[: place + 1] not in longer_heads:  # No known word starts like this, so the typo is no later.
                break
        return edits

    def _extensions(self, prefix: str) -> list[str]:
        """The starts of known words that are `prefix` and one more letter."""
        if prefix in self._known_extensions:
            return self._known_extensions[prefix]
        words, extensions = self._sorted_words, []
        place = bisect_left(words, prefix + "\0")
        while place < len(words) and words[place].startswith(prefix):
            extensions.append(words[place][: len(prefix) + 1])
            place = bisect_left(words, extensions[-1] + _LAST_CHARACTER, place + 1)
        if len(extensions) > 1:  # There are fewer such prefixes than words, which bounds the cache.
            self._known_extensions[prefix] = extensions
        return extensions
