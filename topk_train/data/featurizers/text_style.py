"""How a text featuriser cuts a text into terms."""

from dataclasses import dataclass

from topk_train.data.featurizers.folding import fold_marks
from topk_train.data.featurizers.words import split_strings, split_words


@dataclass(frozen=True)
class TextStyle:
    """The defaults read plain words, as models of format version 1 do.

    Attributes:
        fold_marks: Drop accents and optional vowel marks, and keep other marks with their letter.
        mend_typos: Read an unknown word as a known one that is one edit away.
        start_weight: How many more times a text's first word counts. The bonus fades over the next words.
        character_pairs: In scripts without spaces, neighbouring characters also count as a pair.
        piece_sizes: The lengths of the character n-grams that count beside each word.
        piece_weight: What a piece weighs beside a word that is as rare.
        words_with_pieces: Only so many words from a text's start get pieces. None is all.
        whole_strings: Split at white space alone, since punctuation and case are part of a code or formula.
    """

    fold_marks: bool = False
    mend_typos: bool = False
    start_weight: float = 0.0
    character_pairs: bool = False
    piece_sizes: tuple[int, ...] = ()
    piece_weight: float = 1.0
    words_with_pieces: int | None = None
    whole_strings: bool = False

    def split(self, text: str) -> list[str]:
        """The words of `text`, as they are spelled there."""
        return split_strings(text) if self.whole_strings else split_words(text, attach_marks=self.fold_marks)

    def fold(self, spelling: str) -> str:
        """The form that all spellings of a word share."""
        word = spelling.casefold() if self.whole_strings else spelling
        return fold_marks(word) if self.fold_marks else word

    def pieces(self, spelling: str) -> list[str]:
        """A word's character n-grams, in which `<` and `>` mark its ends, and its whole spelling if that has marks.

        >>> TextStyle(piece_sizes=(4,)).pieces("teapot")
        ['<tea', 'teap', 'eapo', 'apot', 'pot>']
        """
        word = self.fold(spelling)
        pieces = self._ngrams(word)
        if spelling != word:
            pieces.append(f"<{spelling}>")
            if self.whole_strings:  # Case tells CO from Co.
                pieces += [piece for piece in self._ngrams(spelling) if piece != piece.casefold()]
        return pieces

    def _ngrams(self, word: str) -> list[str]:
        marked = f"<{word}>"
        sizes = [size for size in self.piece_sizes if size < len(marked)]
        return [marked[start : start + size] for size in sizes for start in range(len(marked) - size + 1)]
