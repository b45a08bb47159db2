"""Removes the marks that writers may leave out, so that two spellings of a word become one."""

import unicodedata

# Marks in other ranges carry the word, and stay: Indic and Thai vowel signs, or the voicing marks of kana.
_OPTIONAL_MARKS = (
    (0x0300, 0x036F),  # Accents of Latin and Greek, and the stress marks of Cyrillic.
    (0x0591, 0x05C7),  # Hebrew vowel points and cantillation.
    (0x0610, 0x06ED),  # Arabic vowel marks, hamza and Quranic signs.
    (0x0730, 0x074A),  # Syriac vowel points.
    (0x1AB0, 0x1AFF),
    (0x1DC0, 0x1DFF),
    (0xFE00, 0xFE2F),  # Variation selectors and half marks.
)
# Letters that Unicode does not decompose, but that are commonly typed as a plainer one.
_PLAIN_LETTERS = {
    **{"\u0131": "i", "ø": "o", "ł": "l", "đ": "d", "ħ": "h", "æ": "ae", "œ": "oe"},
    **{"\u0451": "\u0435", "\u0450": "\u0435", "\u045d": "\u0438"},  # Cyrillic yo, and two stressed vowels.
    **{"\u0671": "\u0627", "\u0649": "\u064a", "\u06cc": "\u064a", "\u06a9": "\u0643"},  # Arabic alef, yeh and kaf.
    "\u0640": "",  # The Arabic tatweel only stretches a word.
}


def _is_optional_mark(character: str) -> bool:
    return unicodedata.category(character) == "Mn" and any(
        low <= ord(character) <= high for low, high in _OPTIONAL_MARKS
    )


def _plain_form(character: str) -> str:
    if character in _PLAIN_LETTERS:
        return _PLAIN_LETTERS[character]
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    script = unicodedata.name(character, "").partition(" ")[0]
    if script == "CYRILLIC":  # Its other marked letters, such as short i, are letters in their own right.
        return character
    parts = unicodedata.normalize("NFD", character)
    if script == "HANGUL":  # A syllable becomes its letters, so that pieces and typos work as in any alphabet.
        return parts
    kept = "".join(_PLAIN_LETTERS.get(part, part) for part in parts if not _is_optional_mark(part))
    return unicodedata.normalize("NFC", kept)


class _PlainForms(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        self[code] = _plain_form(chr(code))
        return self[code]


_PLAIN_FORMS = _PlainForms()


def fold_marks(word: str) -> str:
    """A case-folded word without its accents and optional vowel marks.

    >>> [fold_marks(word.casefold()) for word in ("İzmir", "Crème", "がっこう")]
    ['izmir', 'creme', 'がっこう']
    """
    return word if word.isascii() else word.translate(_PLAIN_FORMS) or word
