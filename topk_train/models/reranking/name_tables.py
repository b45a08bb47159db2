"""Finds names in texts: whole, or by the share of their words or character 4-grams that is present."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from topk_train.data.rows import count_entries, inverse_document_frequency, join_rows, row_of_each
from topk_train.models.reranking.spans import SpacedTexts, Spans, places_in
from topk_train.models.reranking.sparse_search import row_sums, values_in_rows, values_of
from topk_train.ragged import Ragged

OPENING_WORDS = 12  # About a title's length.


def _distinct_terms(spans: Spans, keys: np.ndarray, num_rows: int) -> tuple[Ragged, np.ndarray]:
    """Each row's distinct terms among `keys`, and the position where each first stands."""
    terms = places_in(keys, spans.keys)
    is_known = terms >= 0
    pairs, firsts = np.unique(spans.rows[is_known] << 32 | terms[is_known], return_index=True)
    offsets = np.searchsorted(pairs, np.arange(num_rows + 1) << 32)
    return Ragged(offsets, (pairs & 0xFFFFFFFF).astype(np.int32)), spans.positions[is_known][firsts]


@dataclass(frozen=True)
class TermTable:
    """The terms of one kind, words or 4-grams, in every name."""

    keys: np.ndarray  # The terms' hashes, ascending.
    shares: Ragged  # For each name, its terms' shares of it. Those that fewer names have get more.
    surprise: np.ndarray  # For each term, its inverse document frequency in the training texts.

    @classmethod
    def build(cls, names: Sequence[tuple[Spans, int]], texts: Spans, num_texts: int) -> Self:
        """`names` holds batches: the terms of some names, and how many names those are."""
        keys = np.unique(np.concatenate([np.unique(spans.keys) for spans, _ in names]))
        terms = join_rows([_distinct_terms(spans, keys, count)[0] for spans, count in names])
        weights = inverse_document_frequency(np.bincount(terms.ids, minlength=len(keys)), len(terms))[terms.ids]
        shares = Ragged(terms.offsets, terms.ids, weights / np.repeat(row_sums(terms, weights), terms.lengths))
        text_counts = np.bincount(_distinct_terms(texts, keys, num_texts)[0].ids, minlength=len(keys))
        return cls(keys, shares, inverse_document_frequency(text_counts, num_texts) - 1)

    def find(self, spans: Spans, num_rows: int) -> Ragged:
        """The terms that stand in each text. A value is 1 plus the position of the term's first use."""
        terms, positions = _distinct_terms(spans, self.keys, num_rows)
        return Ragged(terms.offsets, terms.ids, (1 + positions).astype(np.float32))

    def overlap(self, found: Ragged, rows: np.ndarray, names: np.ndarray) -> list[np.ndarray]:
        """For pairs of a row of `found` and a name, four measures of how much of the name stands in the text.

        They are its share, its share in the opening words, and the log of the surprise of the terms that are present
        and of those that are missing.
        """
        terms = self.shares.take(names)
        positions = values_in_rows(found, rows, terms, len(self.keys))
        is_present, surprise = positions > 0, self.surprise[terms.ids]
        shares = values_of(terms) * is_present
        return [
            row_sums(terms, shares),
            row_sums(terms, shares * (positions <= OPENING_WORDS)),
            np.log1p(row_sums(terms, surprise * is_present)),
            np.log1p(row_sums(terms, surprise * ~is_present)),
        ]


class Mentions(NamedTuple):
    """The distinct pairs of a text and a whole name in it, in the order of the texts."""

    phrases: Ragged  # For each text, places in `PhraseTable.keys`. A value is the number of mentions.
    positions: np.ndarray  # Of each pair's first mention.
    stands_alone: np.ndarray  # Whether some mention is not part of a longer name.


@dataclass(frozen=True)
class PhraseTable:
    """Every name as a run of words, with every start of one, so that a search can stop where no name goes on."""

    keys: np.ndarray  # Ascending.
    is_name: np.ndarray
    phrase_of_name: np.ndarray

    @classmethod
    def build(cls, batches: Iterable[SpacedTexts]) -> Self:
        """From batches of names, each of at least one word."""
        starts, wholes = [], []
        for names in batches:
            ends = np.flatnonzero(names.position_of_space)
            starts.append(names.runs(ends - names.position_of_space[ends], names.position_of_space[ends]).keys)
            wholes.append(names.runs(names.first_spaces[:-1], names.word_counts).keys)
        keys = np.unique(np.concatenate(starts))
        phrase_of_name = np.searchsorted(keys, np.concatenate(wholes)).astype(np.int32)
        return cls(keys, np.bincount(phrase_of_name, minlength=len(keys)) > 0, phrase_of_name)

    def find(self, texts: SpacedTexts) -> Mentions:
        spaces, length = np.flatnonzero(texts.words_after_space), 1
        found = [np.zeros((3, 0), np.int64)]
        while len(spaces):
            phrases = places_in(self.keys, texts.runs(spaces, length).keys)
            spaces, phrases = spaces[phrases >= 0], phrases[phrases >= 0]
            found.append(np.stack([spaces, spaces + length, phrases])[:, self.is_name[phrases]])
            spaces, length = spaces[texts.words_after_space[spaces] > length], length + 1
        starts, stops, phrases = np.concatenate(found, axis=1)

        # In this order, a mention lies inside a longer one exactly when an earlier one reaches as far.
        order = np.lexsort((-stops, starts))
        starts, stops, phrases = starts[order], stops[order], phrases[order]
        is_outermost = stops > np.maximum.accumulate(np.append(0, stops))[:-1]
        rows = texts.row_of_space[starts]
        _, firsts, pair_of = np.unique(rows << 32 | phrases, return_index=True, return_inverse=True)
        return Mentions(
            count_entries(rows, phrases, len(texts.word_counts)),
            texts.position_of_space[starts[firsts]],
            np.bincount(pair_of, is_outermost, len(firsts)) > 0,
        )

    def count_mentions(self, texts: SpacedTexts, true_names: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """The phrases that the texts mention, once a text, and those of `true_names` that their own text mentions."""
        phrases = self.find(texts).phrases
        mentioned = row_of_each(phrases) << 32 | phrases.ids
        wanted = row_of_each(true_names) << 32 | self.phrase_of_name[true_names.ids]
        return phrases.ids, true_names.ids[places_in(mentioned, wanted) >= 0]
