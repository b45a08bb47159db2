"""Cuts text into words, in any script."""

import unicodedata

# Written without spaces, so each character counts as a word: Thai and Lao, Myanmar, Khmer, kana, and Han.
_UNSPACED = (
    (0x0E00, 0x0EFF),
    (0x1000, 0x109F),
    (0x1780, 0x17FF),
    (0x3040, 0x30FF),
    (0x3400, 0x9FFF),
    (0x20000, 0x3FFFF),
)
_KEPT_SIGNS = "+#"  # They tell C from C++ and C#.


class _Replacements(dict[int, str]):
    """What each character becomes before the text is split at spaces; filled as characters are met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character in "\u00ad\u200c\u200d\u2060\ufeff\ufe0f":  # Invisible, and no end of a word.
            replacement = ""
        elif category[0] in "LMN":  # Unlike the regex class \w, this keeps the vowel signs of Indic scripts.
            replacement = f" {character} " if any(low <= code <= high for low, high in _UNSPACED) else character
        else:
            replacement = f" {character} " if category == "So" or character in _KEPT_SIGNS else " "
        self[code] = replacement
        return replacement


_REPLACEMENTS = _Replacements()
_ASCII = bytes(ord(c.lower()) if c.isalnum() or c in _KEPT_SIGNS else 32 for c in map(chr, range(128))).ljust(256)


def split_any_script(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_REPLACEMENTS).split()


def split_words(text: str) -> list[str]:
    """Runs of letters and digits, case-folded; an emoji or a Han character is a word by itself.

    >>> split_words("Crème brûlée, C++ & 绿茶!")
    ['crème', 'brûlée', 'c', '+', '+', '绿', '茶']
    """
    if not text.isascii():
        return split_any_script(text)
    return text.encode().translate(_ASCII).decode().replace("+", " + ").replace("#", " # ").split()
