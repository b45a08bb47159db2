"""Cuts text into words, in any script."""

import re
import unicodedata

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


def is_unspaced(word: str) -> bool:
    """Whether `word` is of a script that is written without spaces."""
    return word >= "\u0e00" and any(low <= ord(word[0]) <= high for low, high in _UNSPACED)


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
            replacement = f"{_JOIN}{character} "
        elif category[0] in "LMN":  # Unlike the regex class \w, this keeps the vowel signs of Indic scripts.
            replacement = f" {character} " if is_unspaced(character) else character
        else:
            replacement = f" {character} " if category == "So" or character in _KEPT_SIGNS else " "
        self[code] = replacement
        return replacement


_REPLACEMENTS = {attach_marks: _Replacements(attach_marks) for attach_marks in (False, True)}
_ASCII = bytes(ord(c.lower()) if c.isalnum() or c in _KEPT_SIGNS else 32 for c in map(chr, range(128))).ljust(256)
_NEEDS_PYTHON = np.array([code >= 128 or chr(code) in _KEPT_SIGNS + "\x1b" for code in range(256)])


def space_out(text: str, attach_marks: bool = False) -> str:
    """`text` case-folded, with nothing but spaces between its words."""
    spaced = _normalize(text).casefold().translate(_REPLACEMENTS[attach_marks])
    return spaced.replace(f" {_JOIN}", "").replace(_JOIN, "")


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", COLOUR_CODES.sub("", text))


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
        return space_out(text, attach_marks).split()
    return text.encode().translate(_ASCII).decode().replace("+", " + ").replace("#", " # ").split()


def split_many(texts: Texts, start: int, stop: int, attach_marks: bool = False) -> tuple[Ragged, list[str]]:
    """`split_words` of a range of texts, as places in a list of their distinct words, in order of first use.

    Arrow does the splitting and hashing, so that Python never sees a word twice.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    offsets = texts.offsets[start : stop + 1] - texts.offsets[start]
    data = texts.data[texts.offsets[start] :][: offsets[-1]]
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data.tobytes().translate(_ASCII))]
    spaced = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
    is_unusual = np.zeros(len(spaced), bool)
    is_unusual[np.searchsorted(offsets, np.flatnonzero(_NEEDS_PYTHON[data]), side="right") - 1] = True
    unusual = [space_out(texts[start + row], attach_marks) for row in np.flatnonzero(is_unusual).tolist()]
    spaced = pc.replace_with_mask(spaced, pa.array(is_unusual), pa.array(unusual, pa.large_string()))

    rows = pc.ascii_split_whitespace(spaced)
    encoded = rows.flatten().dictionary_encode()
    places, words = (
        Ragged(rows.offsets.to_numpy().astype(np.int64), encoded.indices.to_numpy()),
        encoded.dictionary.to_pylist(),
    )
    if "" in words:  # Arrow finds an empty word beside a space at either end.
        empty = words.index("")
        del words[empty]
        places = keep_entries(places, places.ids != empty)
        places = Ragged(places.offsets, places.ids - (places.ids > empty))
    return places, words
