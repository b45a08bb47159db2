"""Evidence from the labels' names that stand in a text, whole or in part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self, cast

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import offsets_of, row_of_each
from topk_train.models.reranking.name_tables import OPENING_WORDS, OVERLAPS, PhraseTable, TermTable
from topk_train.models.reranking.source import Findings, Reasons, RowContent, Source
from topk_train.models.reranking.spans import MAX_CHARACTERS, SpacedTexts, folded_words
from topk_train.models.reranking.sparse_search import UNIT, InvertedIndex, values_of
from topk_train.ragged import Ragged

PROPOSED_BY_GRAMS = 12
PROPOSED_BY_MENTIONS = 12
POSTINGS_PER_QUERY = 8000
MAX_NAMES, MAX_NAME_CHARACTERS = 8, 200  # For a label, and for a name.
# How much training text is read, to count the mentions of names and to count their terms.
CHARACTERS_FOR_MENTIONS, CHARACTERS_FOR_TERMS = 2**24, 2**20
CHARACTERS_PER_PASS, NAMES_PER_PASS = 2**18, 2**14
# Labels' own strings are codes, and not names, unless their own texts hold this much more of them than other texts do.
LEAST_LEAD_OF_OWN_STRINGS = 0.02
LEAST_SHOWN_SHARE = 0.5  # Less of a name than this is no reason worth showing.
SEPARATORS = re.compile(r"[;|\n\t、，；،؛]|[,:](?=\s)")
QUALIFIER = re.compile(r"\([^()]*\)|<[^<>]*>")


def names_in(label_text: str) -> list[str]:
    """The names that a label's text lists, each without its bracketed qualifier.

    >>> names_in("car, automobile | Wagen (Fahrzeug); 1,2-diol")
    ['car', 'automobile', 'Wagen', '1,2-diol']
    """
    text = label_text[: MAX_NAMES * MAX_NAME_CHARACTERS]
    parts = SEPARATORS.split(QUALIFIER.sub("", text).strip() or text)
    names = dict.fromkeys(part.strip()[:MAX_NAME_CHARACTERS] for part in parts)
    return list(filter(folded_words, names))[:MAX_NAMES]


def _spread_rows(texts: Sequence[str], characters: int) -> list[np.ndarray]:
    """Batches of evenly spaced rows, whose texts have about so many characters in all."""
    probes = range(0, len(texts), max(1, len(texts) // 256))
    mean_length = 1 + np.mean([min(len(texts[row]), MAX_CHARACTERS) for row in probes])
    count = min(len(texts), int(characters / mean_length))
    rows = np.arange(count) * len(texts) // count
    return np.array_split(rows, int(count * mean_length / CHARACTERS_PER_PASS) + 1)


@dataclass(frozen=True)
class Names(Source):
    """The names of every label: those in its text, or else its own string."""

    kind: ClassVar[str] = "names"
    columns: ClassVar[tuple[str, ...]] = (
        *(f"{terms}_{overlap}" for terms in ("gram", "word") for overlap in OVERLAPS),
        *("mentions", "earliness", "stands_alone", "precision_if_mentioned"),
        *("precision", "times_mentioned", "recall", "name_rank", "text_length"),
    )

    name_offsets: np.ndarray  # Label i has the names from `name_offsets[i]` up to the next.
    name_labels: np.ndarray
    grams: TermTable
    words: TermTable
    phrases: PhraseTable
    gram_index: InvertedIndex
    mention_index: InvertedIndex  # From a phrase to the names that spell it, weighted by their precision.
    # For each name: the training texts that mention it, those of them that have its label, and all that have its label.
    counts: np.ndarray

    @classmethod
    def build(cls, dataset: Dataset, *, may_be_codes: bool = True, earlier: Self | None = None) -> Self | None:
        """The source for `dataset.train`. With `earlier`, its counts of mentions are added to those of these rows."""
        texts, label_texts = dataset.train.texts, dataset.label_texts or dataset.label_names
        if texts is None or label_texts is None:
            return None
        listed = list(map(names_in, label_texts))
        names = [name for label in listed for name in label]
        if not names:
            return None
        label_names = Ragged(offsets_of(list(map(len, listed))), np.arange(len(names), dtype=np.int32))
        name_labels = row_of_each(label_names).astype(np.int32)
        batches = [SpacedTexts(names[start : start + NAMES_PER_PASS]) for start in range(0, len(names), NAMES_PER_PASS)]

        rows = np.concatenate(_spread_rows(texts, CHARACTERS_FOR_TERMS))
        sample = SpacedTexts(texts[row] for row in rows.tolist())
        grams = TermTable.build([batch.grams for batch in batches], sample.grams)
        if may_be_codes and dataset.label_texts is None:
            true_names = _names_of_rows(dataset.train.labels.take(rows), label_names)
            if _lead_in_own_texts(grams, sample, true_names) < LEAST_LEAD_OF_OWN_STRINGS:
                return None
        words, phrases = TermTable.build([batch.words for batch in batches], sample.words), PhraseTable.build(batches)
        counts = _count_in_training(dataset, phrases, label_names)
        if earlier is not None:
            counts += earlier._counts_of(name_labels, phrases)
            grams, words = grams.with_surprise_of(earlier.grams), words.with_surprise_of(earlier.words)

        spellings = Ragged.from_matrix(phrases.phrase_of_name[:, None], _share(counts[:, 1], counts[:, 0])[:, None])
        gram_index, mention_index = (
            InvertedIndex.build(Ragged(rows.offsets, rows.ids, np.ceil(UNIT * values_of(rows)).astype(np.int8)), width)
            for rows, width in ((grams.shares, len(grams.terms)), (spellings, len(phrases.phrases)))
        )
        return cls(label_names.offsets, name_labels, grams, words, phrases, gram_index, mention_index, counts)

    def for_fold(self, fold: Dataset) -> Self:
        return cast(Self, self.build(fold, may_be_codes=False))

    def extended(self, new_rows: Dataset, all_rows: Dataset) -> Self:
        return self.build(new_rows, may_be_codes=False, earlier=self) or self

    def _counts_of(self, labels: np.ndarray, table: PhraseTable) -> np.ndarray:
        """The counts of those names in `table`, which belong to `labels`, that this source has for the same label."""
        own = self.phrases.phrases.keys[self.phrases.phrase_of_name] ^ self.name_labels
        wanted, order = table.phrases.keys[table.phrase_of_name] ^ labels, np.argsort(own)
        places = order[np.searchsorted(own, wanted, sorter=order).clip(max=len(own) - 1)]
        return self.counts[places] * (own[places] == wanted)[:, None]

    @cached_property
    def _records(self) -> tuple[np.ndarray, np.ndarray]:
        """For each name, the root of its precision, and the columns that no text changes. The last is for no name."""
        mentions, hits, chances = self.counts.T
        precision, rank = _share(hits, mentions), np.arange(len(hits)) - self.name_offsets[self.name_labels]
        records = np.zeros((len(hits) + 1, 4), np.float32)
        records[:-1] = np.column_stack([np.log(precision), np.log1p(mentions), _share(hits, chances), np.log1p(rank)])
        return np.append(np.sqrt(precision), 0).astype(np.float32), records

    def look_up(self, rows: RowContent) -> Findings:
        assert rows.texts is not None
        texts, (trust, records) = SpacedTexts(rows.texts), self._records
        grams, words = self.grams.terms.terms_in(texts.grams), self.words.terms.terms_in(texts.words)
        mentions, stands_alone = self.phrases.find(texts)

        # In a long text, the 4-grams of many names turn up by chance, so those of the opening count for more.
        gram_query = Ragged(grams.offsets, grams.ids, (grams.positions < OPENING_WORDS) + np.int8(2))
        by_grams = self.gram_index.search(gram_query, PROPOSED_BY_GRAMS, POSTINGS_PER_QUERY)[0]
        mention_query = Ragged(mentions.offsets, mentions.ids, np.ones(len(mentions.ids), np.int8))
        by_mentions = self.mention_index.search(mention_query, PROPOSED_BY_MENTIONS, POSTINGS_PER_QUERY)[0]
        proposed_names = np.concatenate([by_grams, by_mentions], axis=1)

        mention_table = np.zeros((len(mentions.ids) + 1, 3), np.float32)  # The last row is for no mention.
        mention_table[:-1, 0] = np.log1p(mentions.counts)
        mention_table[:-1, 1] = 1 / np.sqrt(1 + mentions.positions)
        mention_table[:-1, 2] = stands_alone

        def evidence(labels: np.ndarray) -> np.ndarray:
            # A label is described by the name that fits best: by its 4-grams, and then by its precision.
            names = self.grams.best_names(grams, labels, self.name_offsets, trust)
            places, word_offsets = self.phrases.places_of(names, mentions), texts.words.offsets
            lengths = np.log1p(word_offsets[1:] - word_offsets[:-1], dtype=np.float32)
            parts = [
                self.grams.overlaps(grams, names),
                self.words.overlaps(words, names),
                mention_table.take(places, axis=0),
                (trust[names] * (places >= 0))[..., None],
                records.take(names, axis=0),
                lengths.repeat(names.shape[1]).reshape(*names.shape, 1),
            ]
            return np.concatenate(parts, axis=2)

        return Findings(np.where(proposed_names >= 0, self.name_labels[proposed_names], -1), evidence)

    def reasons(self, rows: RowContent, labels: np.ndarray, model_texts: Sequence[str] | None) -> Reasons:
        assert rows.texts is not None and model_texts is not None
        grams = self.grams.terms.terms_in(SpacedTexts(rows.texts).grams)
        names = self.grams.best_names(grams, labels, self.name_offsets, self._records[0])
        shares = self.grams.overlaps(grams, names)[..., 0]
        for row, place in np.argwhere(shares >= LEAST_SHOWN_SHARE).tolist():
            label = int(labels[row, place])
            for name in names_in(model_texts[label])[names[row, place] - self.name_offsets[label] :][:1]:
                yield row, place, {"name_match": {"name": name, "share": round(float(shares[row, place]), 3)}}


def _share(hits: np.ndarray, tries: np.ndarray) -> np.ndarray:
    """One imagined try at the mean rate keeps a rare name's share from being 0 or 1."""
    return (hits + (hits.sum() + 1) / (tries.sum() + 2)) / (tries + 1)


def _names_of_rows(labels: Ragged, label_names: Ragged) -> Ragged:
    """For each row, the names of all its labels."""
    names = label_names.take(labels.ids)
    return Ragged(names.offsets[labels.offsets], names.ids)


def _lead_in_own_texts(grams: TermTable, texts: SpacedTexts, true_names: Ragged) -> float:
    """How much larger a share of a name's 4-grams stands in its label's texts than in random texts."""
    found, names = grams.terms.terms_in(texts.grams), true_names.padded()[0][:, :MAX_NAMES].copy()
    shuffled = np.random.default_rng(0).permutation(names)
    own, other = (grams.overlaps(found, each)[..., 0].sum() for each in (names, shuffled))
    return float(own - other) / max(1, int(np.count_nonzero(names >= 0)))


def _count_in_training(dataset: Dataset, table: PhraseTable, label_names: Ragged) -> np.ndarray:
    """`Names.counts`, from as many of the training rows as `CHARACTERS_FOR_MENTIONS` allows."""
    texts, mentioned, hits, chances = dataset.train.texts, [], [], []
    assert texts is not None
    for rows in _spread_rows(texts, CHARACTERS_FOR_MENTIONS):
        true_names = _names_of_rows(dataset.train.labels.take(rows), label_names)
        found = Ragged(*table.find(SpacedTexts(texts[row] for row in rows.tolist()))[0][:2])
        wanted = row_of_each(true_names) << 32 | table.phrase_of_name[true_names.ids]
        present = np.append(np.sort(row_of_each(found) << 32 | found.ids), -1)
        mentioned.append(found.ids)
        hits.append(true_names.ids[present[np.searchsorted(present[:-1], wanted)] == wanted])
        chances.append(true_names.ids)
    mentions = np.bincount(np.concatenate(mentioned), minlength=len(table.phrases))[table.phrase_of_name]
    of_labels = (np.bincount(np.concatenate(part), minlength=len(mentions)) for part in (hits, chances))
    return np.column_stack([mentions, *of_labels]).astype(np.int32)


SOURCE = Names
