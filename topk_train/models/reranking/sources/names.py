"""Evidence from the labels' names that stand in a text, whole or in part."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np

from topk_train.data.dataset import Dataset
from topk_train.data.rows import offsets_of, row_of_each
from topk_train.models.reranking.name_tables import OPENING_WORDS, PhraseTable, TermTable
from topk_train.models.reranking.source import Findings, RowContent, Source
from topk_train.models.reranking.spans import MAX_CHARACTERS, SpacedTexts, folded_words, places_in
from topk_train.models.reranking.sparse_search import InvertedIndex, values_of
from topk_train.ragged import Ragged

PROPOSED_BY_GRAMS = 20
PROPOSED_BY_MENTIONS = 12
MAX_POSTINGS = 500
POSTINGS_PER_QUERY = 8000
MAX_NAMES, MAX_NAME_CHARACTERS = 8, 200  # For a label, and for a name.
# How much training text is read, to count the mentions of names and to count their terms.
CHARACTERS_FOR_MENTIONS, CHARACTERS_FOR_TERMS = 2**25, 2**20
CHARACTERS_PER_PASS, NAMES_PER_PASS = 2**18, 2**14
# Labels' own strings that fewer of their texts mention than this are codes, and not names.
LEAST_RECALL_OF_OWN_STRINGS = 0.002
SEPARATORS = re.compile(r"[;|\n\t、，；،؛]|[,:](?=\s)")
QUALIFIER = re.compile(r"\([^()]*\)|<[^<>]*>")
OVERLAPS = ("share", "opening_share", "surprise_present", "surprise_missing")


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
        *(f"gram_{overlap}" for overlap in OVERLAPS),
        *(f"word_{overlap}" for overlap in OVERLAPS),
        *("mentions", "earliness", "stands_alone", "precision", "precision_if_mentioned", "times_mentioned"),
        *("recall", "name_rank", "text_length"),
    )

    label_names: Ragged  # For each label, the numbers of its names.
    name_labels: np.ndarray
    grams: TermTable
    words: TermTable
    phrases: PhraseTable
    gram_index: InvertedIndex
    mention_index: InvertedIndex  # From a phrase to the names that spell it, weighted by their precision.
    # For each name: the training texts that mention it, and the shares of those that have its label and of its label's
    # texts that mention it.
    mention_counts: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def build(cls, dataset: Dataset, least_recall: float = LEAST_RECALL_OF_OWN_STRINGS) -> Self | None:
        texts, label_texts = dataset.train.texts, dataset.label_texts or dataset.label_names
        if texts is None or label_texts is None:
            return None
        listed = list(map(names_in, label_texts))
        names = [name for label in listed for name in label]
        if not names:
            return None
        label_names = Ragged(offsets_of(list(map(len, listed))), np.arange(len(names), dtype=np.int32))

        def batches() -> Iterator[SpacedTexts]:
            starts = range(0, len(names), NAMES_PER_PASS)
            return map(SpacedTexts, (names[start : start + NAMES_PER_PASS] for start in starts))

        phrases = PhraseTable.build(batches())
        mentions, hits, chances = _count_in_training(dataset, phrases, label_names)
        if dataset.label_texts is None and hits.sum() < least_recall * chances.sum():
            return None
        # One imagined mention at the mean precision keeps a rare name's figure from being 0 or 1.
        precision = ((hits + (hits.sum() + 1) / (mentions.sum() + 2)) / (mentions + 1)).astype(np.float32)
        recall = ((hits + (hits.sum() + 1) / (chances.sum() + 2)) / (chances + 1)).astype(np.float32)

        rows = np.concatenate(_spread_rows(texts, CHARACTERS_FOR_TERMS))
        sample = SpacedTexts(texts[row] for row in rows.tolist())
        grams, words = (
            TermTable.build([(terms(batch), len(batch.word_counts)) for batch in batches()], terms(sample), len(rows))
            for terms in (SpacedTexts.grams, SpacedTexts.words)
        )
        spellings = Ragged.from_matrix(phrases.phrase_of_name[:, None], precision[:, None])
        return cls(
            label_names,
            row_of_each(label_names).astype(np.int32),
            grams,
            words,
            phrases,
            InvertedIndex.build(grams.shares, len(grams.keys), MAX_POSTINGS),
            InvertedIndex.build(spellings, len(phrases.keys), PROPOSED_BY_MENTIONS),
            mentions.astype(np.float32),
            precision,
            recall,
        )

    def for_fold(self, fold: Dataset) -> Self:
        return cast(Self, self.build(fold, least_recall=0))

    def look_up(self, rows: RowContent) -> Findings:
        assert rows.texts is not None
        texts, num_rows = SpacedTexts(rows.texts), len(rows.texts)
        grams, words = self.grams.find(texts.grams(), num_rows), self.words.find(texts.words(), num_rows)
        mentions = self.phrases.find(texts)

        # In a long text, the 4-grams of many names turn up by chance, so those of the opening count for more.
        gram_query = Ragged(grams.offsets, grams.ids, np.where(values_of(grams) <= OPENING_WORDS, 1.5, 1))
        by_grams = self.gram_index.search(gram_query, PROPOSED_BY_GRAMS, POSTINGS_PER_QUERY)[0]
        by_mentions = self.mention_index.search(mentions.phrases, PROPOSED_BY_MENTIONS, POSTINGS_PER_QUERY)[0]
        proposed_names = np.hstack([by_grams, by_mentions])

        mention_keys = row_of_each(mentions.phrases) << 32 | mentions.phrases.ids
        mention_table = np.zeros((len(mention_keys) + 1, 3), np.float32)  # The last row is for no mention.
        mention_table[:-1, 0] = np.log1p(values_of(mentions.phrases))
        mention_table[:-1, 1] = 1 / np.sqrt(1 + mentions.positions)
        mention_table[:-1, 2] = mentions.stands_alone

        def evidence(asked_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
            names_of_pair = self.label_names.take(labels)
            pair_of, names = row_of_each(names_of_pair), names_of_pair.ids
            row_of = asked_rows[pair_of]
            mentioned = mention_table[places_in(mention_keys, row_of << 32 | self.phrases.phrase_of_name[names])]
            by_name = np.column_stack(
                [
                    *self.grams.overlap(grams, row_of, names),
                    *self.words.overlap(words, row_of, names),
                    mentioned,
                    np.log(self.precision[names]),
                    np.sqrt(self.precision[names]) * (mentioned[:, 0] > 0),
                    np.log1p(self.mention_counts[names]),
                    self.recall[names],
                    np.log1p(np.arange(len(names)) - names_of_pair.offsets[pair_of]),
                    np.log1p(texts.word_counts[row_of]),
                ]
            )
            # A label is described by the name that fits best: by its 4-grams, and then by its precision.
            fit = by_name[:, 0] + by_name[:, self.columns.index("precision_if_mentioned")]
            has_name = names_of_pair.lengths > 0
            described = np.zeros((len(labels), len(self.columns)), np.float32)
            described[has_name] = by_name[np.lexsort((-fit, pair_of))[names_of_pair.offsets[:-1][has_name]]]
            return described

        return Findings(np.where(proposed_names >= 0, self.name_labels[proposed_names], -1), evidence)


def _count_in_training(dataset: Dataset, phrases: PhraseTable, label_names: Ragged) -> list[np.ndarray]:
    """For each name: the training texts that mention it, those of them with its label, and all with its label."""
    texts, mentioned, hits, chances = dataset.train.texts, [], [], []
    assert texts is not None
    for rows in _spread_rows(texts, CHARACTERS_FOR_MENTIONS):
        labels = dataset.train.labels.take(rows)
        names = label_names.take(labels.ids)
        true_names = Ragged(names.offsets[labels.offsets], names.ids)
        found, found_true = phrases.count_mentions(SpacedTexts(texts[row] for row in rows.tolist()), true_names)
        mentioned.append(found)
        hits.append(found_true)
        chances.append(names.ids)
    mentions = np.bincount(np.concatenate(mentioned), minlength=len(phrases.keys))[phrases.phrase_of_name]
    return [mentions, *(np.bincount(np.concatenate(part), minlength=len(mentions)) for part in (hits, chances))]


SOURCE = Names
