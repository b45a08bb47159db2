"""Finds names in texts: whole, or by the share of their words or character 4-grams that is present."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from topk_train.data.rows import inverse_document_frequency, join_rows, row_of_each
from topk_train.models.reranking.loops import helper, loop
from topk_train.models.reranking.spans import KeyTable, SpacedTexts, Spans, Terms
from topk_train.models.reranking.sparse_search import places_in_rows
from topk_train.ragged import Ragged

OPENING_WORDS = 12  # About a title's length.
# How much of a name stands in a text: the share of its terms, that share in the opening words, how early and how often
# its terms come, and the surprise of those that are present and of those that are missing.
OVERLAPS = ("share", "opening_share", "earliness", "repeats", "surprise_present", "surprise_missing")


@dataclass(frozen=True)
class TermTable:
    """The terms of one kind, words or 4-grams, in every name."""

    terms: KeyTable
    shares: Ragged  # For each name, its terms' shares of it. Those that fewer names have get more.
    surprise: np.ndarray  # For each term, its inverse document frequency in the training texts.

    @classmethod
    def build(cls, names: Sequence[Spans], texts: Spans) -> Self:
        """From the spans of all names, in batches, and of a sample of the training texts."""
        terms = KeyTable.build(np.concatenate([KeyTable.build(spans.keys).keys for spans in names]))
        of_names = join_rows([Ragged(*terms.terms_in(spans)[:2]) for spans in names])
        weights = inverse_document_frequency(np.bincount(of_names.ids), len(of_names))[of_names.ids]
        name_of = row_of_each(of_names)
        shares = (weights / np.bincount(name_of, weights)[name_of]).astype(np.float32)
        text_counts = np.bincount(terms.terms_in(texts).ids, minlength=len(terms))
        surprise = inverse_document_frequency(text_counts, len(texts.offsets) - 1) - 1
        return cls(terms, Ragged(of_names.offsets, of_names.ids, shares), surprise)

    def with_surprise_of(self, earlier: Self) -> Self:
        """This table with the surprise that `earlier` has measured, on more texts, for the terms that it knows."""
        _, own, known = np.intersect1d(self.terms.keys, earlier.terms.keys, assume_unique=True, return_indices=True)
        surprise = self.surprise.copy()
        surprise[own] = earlier.surprise[known]
        return replace(self, surprise=surprise)

    def best_names(self, found: Terms, labels: np.ndarray, name_offsets: np.ndarray, trust: np.ndarray) -> np.ndarray:
        """For each of the (rows, n) `labels`, its name with the largest share in the row's text, or -1 for none.

        Label i has the names from `name_offsets[i]` up to the next. A name that is all there gains its `trust`.
        """
        names = self.shares.offsets, self.shares.ids, self.shares.values
        return _best_names(labels, found.offsets, found.ids, name_offsets, *names, trust, scratch=len(self.terms))

    def overlaps(self, found: Terms, names: np.ndarray) -> np.ndarray:
        """The `OVERLAPS` of the (rows, n) `names` with their rows' texts, shape (rows, n, 6); zeros for -1."""
        shares = self.shares.offsets, self.shares.ids, self.shares.values
        overlaps = _overlaps(names, *found, *shares, self.surprise, scratch=len(self.terms))
        overlaps[..., 3:] = np.log1p(overlaps[..., 3:].copy())
        return overlaps


@helper
def _mark(terms: np.ndarray, start: int, stop: int, place_of: np.ndarray, is_on: bool) -> None:
    """Note where each of a text's terms stands in `terms`, plus 1, or take those notes away."""
    for place in range(start, stop):
        place_of[terms[place]] = (place + 1) * is_on


@loop
def _best_names(
    labels: np.ndarray,
    offsets: np.ndarray,
    terms: np.ndarray,
    names_of_label: np.ndarray,
    name_offsets: np.ndarray,
    name_terms: np.ndarray,
    shares: np.ndarray,
    trust: np.ndarray,
    place_of: np.ndarray,
) -> np.ndarray:
    best = np.full(labels.shape, -1)
    for row in range(len(labels)):
        _mark(terms, offsets[row], offsets[row + 1], place_of, True)
        for slot in range(labels.shape[1]):
            if labels[row, slot] < 0:
                continue
            first, stop, best_fit = names_of_label[labels[row, slot]], names_of_label[labels[row, slot] + 1], -1.0
            for name in range(first, stop):
                fit = 0.0
                if stop - first > 1:
                    for entry in range(name_offsets[name], name_offsets[name + 1]):
                        fit += np.float64(shares[entry]) * (place_of[name_terms[entry]] > 0)
                    fit += np.float64(trust[name]) * (fit > 0.9999)
                if fit > best_fit:
                    best[row, slot], best_fit = name, fit
        _mark(terms, offsets[row], offsets[row + 1], place_of, False)
    return best


@loop
def _overlaps(
    names: np.ndarray,
    offsets: np.ndarray,
    terms: np.ndarray,
    positions: np.ndarray,
    counts: np.ndarray,
    name_offsets: np.ndarray,
    name_terms: np.ndarray,
    shares: np.ndarray,
    surprise: np.ndarray,
    place_of: np.ndarray,
) -> np.ndarray:
    overlaps = np.zeros((len(names), names.shape[1], 6), np.float32)
    for row in range(len(names)):
        _mark(terms, offsets[row], offsets[row + 1], place_of, True)
        for slot in range(names.shape[1]):
            name = names[row, slot]
            if name < 0:
                continue
            present = opening = earliness = repeats = surprise_present = surprise_missing = 0.0
            for entry in range(name_offsets[name], name_offsets[name + 1]):
                term, share = name_terms[entry], np.float64(shares[entry])
                place = place_of[term] - 1
                if place < 0:
                    surprise_missing += np.float64(surprise[term])
                else:
                    present += share
                    opening += share * (positions[place] < OPENING_WORDS)
                    earliness += share / math.sqrt(1 + positions[place])
                    repeats += share * (counts[place] - 1)
                    surprise_present += np.float64(surprise[term])
            for column, value in enumerate((present, opening, earliness, repeats, surprise_present, surprise_missing)):
                overlaps[row, slot, column] = value
        _mark(terms, offsets[row], offsets[row + 1], place_of, False)
    return overlaps


@dataclass(frozen=True)
class PhraseTable:
    """Every name as a run of words, with every start of one, so that a search can stop where no name goes on."""

    phrases: KeyTable
    is_name: np.ndarray
    phrase_of_name: np.ndarray

    @classmethod
    def build(cls, batches: Sequence[SpacedTexts]) -> Self:
        """From batches of names, each of at least one word."""
        starts = [names.phrase_keys() for names in batches]
        wholes = [keys[names.words.offsets[1:] - 1] for names, keys in zip(batches, starts, strict=True)]
        phrases = KeyTable.build(np.concatenate(starts))
        phrase_of_name = np.searchsorted(phrases.keys, np.concatenate(wholes))
        return cls(phrases, np.bincount(phrase_of_name, minlength=len(phrases)) > 0, phrase_of_name.astype(np.int32))

    def find(self, texts: SpacedTexts) -> tuple[Terms, np.ndarray]:
        """The whole names in each text, and whether each is somewhere not just a part of a longer name."""
        return self.phrases.phrases_in(texts.words, self.is_name)

    def places_of(self, names: np.ndarray, mentions: Terms) -> np.ndarray:
        """For each of the (rows, n) `names`, its place in `mentions`, or -1 if its row's text lacks it."""
        phrases = np.where(names < 0, names, self.phrase_of_name[names])
        return places_in_rows(mentions.offsets, mentions.ids, phrases, scratch=len(self.phrases))
