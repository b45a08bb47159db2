"""Chooses from the training texts whether pieces of words count, and which."""

import logging
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from topk_train.data.featurizers.corpus import Corpus
from topk_train.data.featurizers.split_texts import as_texts
from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.featurizers.words import is_unspaced, split_strings, split_words

logger = logging.getLogger(__name__)

MIN_NEW_WORD_SHARE = 0.01  # Under this, nearly every word has rows of its own to learn from.
# Pieces of every word make a row five times as long. That pays where whole words often fail, and it costs only seconds
# in a small set. Elsewhere the start of a text gives most of the gain.
HIGH_NEW_WORD_SHARE, MOST_WORDS_OF_A_SMALL_SET = 0.1, 300_000
MIN_NEW_STRING_SHARE = 0.2  # Strings that mostly repeat are ids, whose characters mean nothing.
# A code has no stem of a typical length, so several sizes count: fewer where there are millions of characters.
STRING_PIECE_SIZES, FEWER_STRING_PIECE_SIZES, MANY_CHARACTERS = (2, 3, 4, 5), (2, 4), 4_000_000
LONGEST_PLAIN_WORD = 30
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 2000, 500
_NOT_IN_PLAIN_WORDS = frozenset(string.digits + string.punctuation) - frozenset("-'")


def _is_plain_word(spelling: str) -> bool:
    """Whether this string could stand in prose: letters, with punctuation at its ends or joining its parts."""
    letters = spelling.strip(string.punctuation)
    is_word = len(letters) <= LONGEST_PLAIN_WORD and _NOT_IN_PLAIN_WORDS.isdisjoint(letters)
    return is_word or any(map(is_unspaced, spelling))


def is_prose(texts: Sequence[str]) -> bool:
    """Whether the texts are phrases of a language, unlike codes, formulas, addresses of pages or lone names.

    >>> is_prose(["Green tea, from Uji"]), is_prose(["CC(=O)Oc1ccccc1 CCO C1CC1"])
    (True, False)
    """
    rows = np.random.default_rng(0).choice(len(texts), min(len(texts), _SAMPLED_ROWS), replace=False).tolist()
    stored = as_texts(texts)  # `part` leaves no page of a large file mapped.
    sample = list(filter(None, (stored.part(row, row + 1)[0][:_SAMPLED_CHARACTERS] for row in rows)))
    spellings = Counter(chain.from_iterable(map(split_strings, sample)))
    plain_characters = sum(len(word) * count for word, count in spellings.items() if _is_plain_word(word))
    all_characters = sum(len(word) * count for word, count in spellings.items())
    num_words = sum(len(split_words(text)) for text in sample)
    return plain_characters >= all_characters / 2 and num_words >= 1.5 * len(sample)


def _words_with_pieces(corpus: Corpus) -> int | None:
    """None for all words, or else a quarter of a typical text's, which about doubles a row's terms."""
    num_words = corpus.training_words
    if corpus.new_word_share >= HIGH_NEW_WORD_SHARE or num_words <= MOST_WORDS_OF_A_SMALL_SET:
        return None
    return int(np.clip(num_words / len(corpus.groups[0]) / 4, 8, 128))


def _with_pieces(style: TextStyle, corpus: Corpus, words_with_pieces: int | None = None) -> TextStyle:
    share = corpus.new_word_share
    if style.whole_strings:
        is_large = len(corpus.spellings.written.data) > MANY_CHARACTERS
        sizes: tuple[int, ...] = FEWER_STRING_PIECE_SIZES if is_large else STRING_PIECE_SIZES
    else:  # Half of a typical word is about the length of a stem.
        lengths = np.diff(corpus.new_words.character_starts().searchsorted(corpus.new_words.offsets))
        lengths = lengths[lengths > 2]
        sizes = (int(np.clip(np.ceil(lengths.sum() / max(1, len(lengths)) / 2), 3, 5)),)
    # At a third, a word's pieces together weigh about as much as the word. They lead only where words often fail.
    weight = round(float(np.clip(4 * share, 1 / 3, 1)), 2)
    unit = "strings" if style.whole_strings else "words"
    logger.info(
        "About %.0f%% of a new text's %s will be unknown, so %s also count by their pieces (lengths: %s).",
        *(100 * share, unit, "all" if words_with_pieces is None else f"the first {words_with_pieces}"),
        ", ".join(map(str, sizes)),
    )
    return replace(style, piece_sizes=sizes, piece_weight=weight, words_with_pieces=words_with_pieces)


def choose_pieces(
    texts: Sequence[str], count: Callable[[TextStyle], Corpus], style: TextStyle, word_pieces: bool | str
) -> tuple[TextStyle, Corpus]:
    """`style` with the pieces that suit the texts, and the texts as that style splits them.

    Args:
        texts: The training rows.
        count: Counts the words of all texts in a style.
        style: A style with no pieces.
        word_pieces: True, False or "auto".
    """
    if word_pieces and not is_prose(texts):
        as_strings = replace(style, whole_strings=True, character_pairs=False)
        corpus = count(as_strings)
        if word_pieces is True or corpus.new_word_share >= MIN_NEW_STRING_SHARE:
            return _with_pieces(as_strings, corpus), corpus
    corpus = count(style)
    if word_pieces is True:
        return _with_pieces(style, corpus), corpus
    if word_pieces and corpus.new_word_share >= MIN_NEW_WORD_SHARE:
        return _with_pieces(style, corpus, _words_with_pieces(corpus)), corpus
    return style, corpus
