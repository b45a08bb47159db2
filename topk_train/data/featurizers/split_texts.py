"""A batch of texts as the distinct words in it, and those words' pieces. Most of the work is in Arrow and NumPy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import numpy as np

from topk_train.data.featurizers.term_keys import keys_of, keys_of_spans
from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.featurizers.words import split_batch
from topk_train.data.mapped import row_ranges
from topk_train.data.rows import offsets_of, row_of_each
from topk_train.data.texts import Texts
from topk_train.ragged import Ragged

BATCH_BYTES = 1 << 21
ARROW_BYTES = 1 << 18  # Python splits less than this in the time that Arrow takes to load.
_PIECES_PER_PASS = 1 << 17


def number_strings(rows: Iterable[list[str]]) -> tuple[Ragged, list[str]]:
    """Each row's strings as places in a list of the distinct strings, which is in order of first use."""
    places: dict[str, int] = defaultdict(count().__next__)
    offsets = [0]
    ids: list[int] = []
    for row in rows:
        ids += map(places.__getitem__, row)
        offsets.append(len(ids))
    return Ragged(np.array(offsets, np.int64), np.array(ids, np.int32)), list(places)


def as_texts(texts: Sequence[str]) -> Texts:
    return texts if isinstance(texts, Texts) else Texts.of(texts)


def text_batches(texts: Texts, style: TextStyle) -> Iterator[Texts]:
    """Consecutive parts of `texts`, in memory. They depend on the texts alone, and not on the number of threads."""
    size = BATCH_BYTES // 8 if style.whole_strings else BATCH_BYTES  # Codes get pieces of many sizes.
    return (texts.part(*rows) for rows in row_ranges(texts.offsets, size))


@dataclass(frozen=True)
class Spellings:
    """Distinct words as they are `written`, each of them folded in `words`, and the keys of both."""

    written: Texts
    keys: np.ndarray
    words: Texts
    word_keys: np.ndarray

    @classmethod
    def of(cls, written: Texts, style: TextStyle) -> Self:
        words, keys = written, keys_of(written)
        if style.whole_strings:
            words = Texts.of_words(map(style.fold, written.words()))
        elif style.fold_marks:
            words = written.changed(written.has_any(written.data >= 128), style.fold)
        return cls(written, keys, words, keys if words is written else keys_of(words))

    def __len__(self) -> int:
        return len(self.keys)

    def passes(self, places: np.ndarray, style: TextStyle) -> Iterator[np.ndarray]:
        """`places` in parts that are small enough to cut into pieces at once."""
        offsets = offsets_of(self.words.offsets[places + 1] - self.words.offsets[places])
        spans = row_ranges(offsets, _PIECES_PER_PASS // max(1, len(style.piece_sizes)))
        return (places[start:stop] for start, stop in spans)


@dataclass(frozen=True)
class SplitTexts:
    """Texts as `rows` of places in `spellings`, which are in order of first use."""

    rows: Ragged
    spellings: Spellings

    @classmethod
    def of(cls, texts: Texts, style: TextStyle) -> Self:
        if len(texts.data) > ARROW_BYTES and not style.whole_strings:
            rows, written = split_batch(texts, style.fold_marks)
        else:
            rows, listed = number_strings(map(style.split, texts))
            written = Texts.of_words(listed)
        return cls(rows, Spellings.of(written, style))


@dataclass(frozen=True)
class Pieces:
    """What `TextStyle.pieces` gives for each of many spellings, as spans of one array of UTF-8.

    Attributes:
        owners: Which of those spellings each piece belongs to, ascending.
    """

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    owners: np.ndarray

    @classmethod
    def of(cls, spellings: Spellings, places: np.ndarray, style: TextStyle) -> Self:
        """The pieces of the spellings at `places`."""
        words = spellings.words.take(places)
        differing = np.flatnonzero(spellings.keys[places] != spellings.word_keys[places])
        marked = _marked(Texts.join([words, spellings.written.take(places[differing])]))
        owner_of = np.concatenate([np.arange(len(words)), differing])
        first_bytes = marked.character_starts()
        characters = Ragged(first_bytes.searchsorted(marked.offsets), first_bytes[:-1])
        string_of, in_words = row_of_each(characters), characters.offsets[len(words)]
        room = characters.offsets[1:].repeat(characters.lengths) - np.arange(len(string_of))

        def ngram_starts(size: int) -> np.ndarray:
            fits = room >= size
            fits[characters.offsets[:-1][characters.lengths == size]] = False  # A whole word is no piece.
            return np.flatnonzero(fits)

        all_starts = {size: ngram_starts(size) for size in style.piece_sizes}
        spans: list[tuple[np.ndarray, Any]] = [(starts[starts < in_words], size) for size, starts in all_starts.items()]
        spans.append((characters.offsets[len(words) : -1], characters.lengths[len(words) :]))
        if style.whole_strings:
            cased_before = offsets_of(_is_cased(marked))
            for size, starts in all_starts.items():
                has_case = cased_before[starts + size] > cased_before[starts]
                spans.append((starts[(starts >= in_words) & has_case], size))
        starts = np.concatenate([starts for starts, _ in spans])
        stops = np.concatenate([starts + size for starts, size in spans])
        owners = owner_of[string_of[starts]]
        order = owners.argsort(kind="stable")
        return cls(marked.data, first_bytes[starts[order]], first_bytes[stops[order]], owners[order])

    def keys(self) -> np.ndarray:
        return keys_of_spans(self.data, self.starts, self.stops)

    def strings(self, places: np.ndarray) -> Texts:
        """The pieces at these places."""
        return Texts.of_spans(self.data, self.starts[places], self.stops[places])


def _marked(words: Texts) -> Texts:
    """Each word between < and >."""
    offsets = words.offsets + 2 * np.arange(len(words) + 1)
    data, is_letter = np.empty(offsets[-1], np.uint8), np.ones(offsets[-1], bool)
    for places, mark in ((offsets[:-1], "<"), (offsets[1:] - 1, ">")):
        data[places], is_letter[places] = ord(mark), False
    data[is_letter] = words.data
    return Texts(offsets, data)


def _is_cased(strings: Texts) -> np.ndarray:
    """For each character of the strings, whether case folding changes it."""
    codes = np.frombuffer(strings.data.tobytes().decode().encode("utf-32-le"), "<u4")
    return np.isin(codes, [code for code in np.unique(codes).tolist() if chr(code) != chr(code).casefold()])
