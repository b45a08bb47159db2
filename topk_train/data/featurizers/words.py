"""Cuts text into words, in any script."""

import re
import unicodedata
from functools import partial

import numpy as np

from topk_train.data.rows import keep_entries
from topk_train.data.texts import Texts
from topk_train.ragged import Ragged

# Written without spaces, so each character counts as a word: Thai and Lao, Myanmar, Khmer, kana, and Han.
_UNSPACED = (
    (0x0E00, 0x0EFF),
    (0x1000, 0x109F),
    (0x1780, 0x17FF),
    (0x3040, 0x30FF),
    (0x3400, 0x9FFF),
    (0x20000, 0x3FFFF),
)
COLOUR_CODES = re.compile(r"\x1b\[[\d;]*m")  # What a terminal's output keeps when it is saved.
_KEPT_SIGNS = "+#"  # They tell C from C++ and C#.
_JOIN = "\0"  # Stands before a mark that belongs to the character before it.
_CUT = "\1"  # Stands after a character that ends a word unless such a mark follows.


def is_unspaced(word: str) -> bool:
    """Whether `word` is of a script that is written without spaces."""
    return word >= "\u0e00" and any(low <= ord(word[0]) <= high for low, high in _UNSPACED)


def are_unspaced(words: Texts) -> np.ndarray:
    """`is_unspaced` of each word."""
    found = words.data[words.offsets[:-1]] >= 0xE0  # In UTF-8, those scripts take three or four bytes a character.
    found[found] = list(map(is_unspaced, words.take(np.flatnonzero(found)).words()))
    return found


class _Replacements(dict[int, str]):
    """What each character becomes before the text is split at spaces; filled as characters are met."""

    def __init__(self, attach_marks: bool) -> None:
        self.attach_marks = attach_marks

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character in "\u00ad\u200c\u200d\u2060\ufeff\ufe0f":  # Invisible, and no end of a word.
            replacement = ""
        elif category[0] == "M" and self.attach_marks and is_unspaced(character):
            replacement = f"{_JOIN}{character}{_CUT}"
        elif category[0] in "LMN":  # Unlike the regex class \w, this keeps the vowel signs of Indic scripts.
            replacement = f" {character}{_CUT}" if is_unspaced(character) else character
        else:
            replacement = f" {character} " if category == "So" or character in _KEPT_SIGNS else " "
        self[code] = replacement
        return replacement


_REPLACEMENTS = {attach_marks: _Replacements(attach_marks) for attach_marks in (False, True)}
# ASCII separates words in any script. Splitting there first leaves few strings that need a look at each character.
_RUNS = bytes(code if code >= 128 or chr(code).isalnum() or chr(code) in _KEPT_SIGNS else 32 for code in range(256))
_LOWER_RUNS = _RUNS.lower()
_IS_UNUSUAL = np.array([code >= 128 or chr(code) in _KEPT_SIGNS for code in range(256)])
# These reach across ASCII separators: a colour code, and the stroke that makes one character of "=" and itself.
_ESCAPE, _STROKE = 0x1B, "\u0338".encode()


def _space_out_folded(text: str, attach_marks: bool) -> str:
    if text.isalpha() and max(text) < "\u0e00":
        return text
    spaced = text.translate(_REPLACEMENTS[attach_marks])
    return spaced.replace(_CUT + _JOIN, "").replace(_JOIN, "").replace(_CUT, " ")


def space_out(text: str, attach_marks: bool = False) -> str:
    """`text` case-folded, with nothing but spaces between its words."""
    return _space_out_folded(_normalize(text).casefold(), attach_marks)


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", COLOUR_CODES.sub("", text) if "\x1b" in text else text)


def split_strings(text: str) -> list[str]:
    """What stands between white space, with its punctuation and case."""
    return _normalize(text).encode(errors="replace").decode().split()


def split_words(text: str, attach_marks: bool = False) -> list[str]:
    """Runs of letters and digits, case-folded; an emoji or a Han character is a word by itself.

    So is a character of Thai or Khmer. With `attach_marks`, its vowel signs and tone marks stay with it.

    >>> split_words("Crème brûlée, C++ & 绿茶!")
    ['crème', 'brûlée', 'c', '+', '+', '绿', '茶']
    """
    if not text.isascii() or "\x1b" in text:
        text = _normalize(text).casefold()
    spaced = text.encode(errors="replace").translate(_LOWER_RUNS).decode().replace("+", " + ").replace("#", " # ")
    if spaced.isascii():
        return spaced.split()
    return " ".join([run if run.isascii() else _space_out_folded(run, attach_marks) for run in spaced.split()]).split()


def _split_at_spaces(offsets: np.ndarray, data: bytes) -> tuple[Ragged, Texts]:
    """What stands between each text's spaces, as places among the distinct strings, of which one may be empty."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def numbers(array: pa.Array, dtype: type, count: int) -> np.ndarray:
        return np.frombuffer(array.buffers()[1], dtype, count).copy()  # Arrow's own conversion would import pandas.

    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data)]
    rows = pc.ascii_split_whitespace(pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers))
    encoded = rows.values.dictionary_encode()
    places = Ragged(numbers(rows, np.int32, len(rows) + 1).astype(np.int64), numbers(encoded, np.int32, len(encoded)))
    ends = numbers(encoded.dictionary, np.int64, len(encoded.dictionary) + 1)
    return places, Texts(ends, np.frombuffer(encoded.dictionary.buffers()[2], np.uint8, ends[-1]).copy())


def split_batch(texts: Texts, attach_marks: bool = False) -> tuple[Ragged, Texts]:
    """`split_words` of each text, as places among their distinct words, which are in order of first use.

    Arrow does the splitting and hashing. Python sees only the strings that are not plain ASCII, and each of them once.
    """
    data = texts.data.tobytes()
    if _ESCAPE in data or (_STROKE[0] in data and _STROKE in data):
        texts = Texts.of(map(_normalize, texts))
        data = texts.data.tobytes()
    rows, runs = _split_at_spaces(texts.offsets, data.translate(_RUNS))
    runs = runs.changed(runs.has_any(_IS_UNUSUAL[runs.data]), partial(space_out, attach_marks=attach_marks))
    words_of_run, words = _split_at_spaces(runs.offsets, runs.data.tobytes().lower())
    for empty in np.flatnonzero(np.diff(words.offsets) == 0):  # Arrow finds one beside a space at either end.
        words = Texts(np.delete(words.offsets, empty), words.data)
        words_of_run = keep_entries(words_of_run, words_of_run.ids != empty)
        words_of_run = Ragged(words_of_run.offsets, words_of_run.ids - (words_of_run.ids > empty))
    in_order = words_of_run.take(rows.ids)
    return Ragged(in_order.offsets[rows.offsets], in_order.ids), words


def split_many(texts: Texts, start: int, stop: int, attach_marks: bool = False) -> tuple[Ragged, list[str]]:
    """`split_batch` of a range of texts, with the words as a list."""
    rows, words = split_batch(texts.part(start, stop), attach_marks)
    return rows, words.words()
