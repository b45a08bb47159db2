"""A TF-IDF bag of words, with pairs of neighbouring words and pieces of words where they are asked for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import compress, repeat
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.chunk import SparseRows, kind_of
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.corpus import Corpus, pair_keys_of, split_batches
from topk_train.data.featurizers.piece_rules import choose_pieces
from topk_train.data.featurizers.spelling import Speller
from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.rows import inverse_document_frequency, join_rows, keep_entries, row_of_each, slice_rows, weigh
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

_ARRAYS = {"word_ids": np.int32, "pair_keys": np.int64, "pair_ids": np.int32, "idf": np.float32}
_ENTRIES_PER_PASS = 1 << 22  # Bounds the temporary arrays.
_POSITION_BITS = 8
_LAST_POSITION = (1 << _POSITION_BITS) - 1
START_WORDS = 12  # About a title's length. The bonus for a text's start falls by a factor of e over this many words.


@dataclass(frozen=True, eq=False)
class TextFeaturizer(Featurizer):
    """Turns texts into bags of terms: words, pairs and pieces. Unknown terms are dropped.

    A term's weight in a row is (1 + ln count) × idf, and each row has length 1. A piece's entry in `idf` includes
    the style's `piece_weight`.

    Example:
        >>> featurizer = TextFeaturizer.fit(["green tea", "black tea"], fold_marks=True, mend_typos=True)
        >>> featurizer.transform(["Téa", "grean"]).bags.ids.tolist()
        [0, 1]
    """

    kind: ClassVar[str] = "text"

    words: list[str]
    word_ids: np.ndarray
    pair_keys: np.ndarray  # ascending: the first word's id << 32 | the second's
    pair_ids: np.ndarray
    idf: np.ndarray
    read_options: dict[str, Any] = field(default_factory=dict)
    style: TextStyle = field(default_factory=TextStyle)
    pieces: list[str] = field(default_factory=list)
    piece_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    @property
    def num_features(self) -> int:
        """How many terms there are."""
        return len(self.idf)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Each word's id."""
        return dict(zip(self.words, self.word_ids.tolist(), strict=True))

    @cached_property
    def _piece_vocabulary(self) -> dict[str, int]:
        return dict(zip(self.pieces, self.piece_ids.tolist(), strict=True))

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.vocabulary)

    @cached_property
    def _count_at_position(self) -> np.ndarray:
        return 1 + self.style.start_weight * np.exp(-np.arange(_LAST_POSITION + 1) / START_WORDS)

    @classmethod
    def empty(cls) -> Self:
        """A featuriser with no terms, to `extend`."""
        return cls([], **{name: np.zeros(0, dtype) for name, dtype in _ARRAYS.items()})  # type: ignore[arg-type]

    @classmethod
    def fit(cls, texts: Sequence[str], **options: Any) -> Self:
        """Learn the terms of `texts`; the options are those of `extend`."""
        return cls.empty().extend([texts], **options)[0]

    def extend(
        self,
        groups: Sequence[Sequence[str]],
        *,
        word_pairs: bool = False,
        min_count: int = 1,
        max_features: int = 1_000_000,
        word_pieces: bool | str = False,
        fold_marks: bool = False,
        mend_typos: bool = False,
        start_weight: float = 0.0,
    ) -> tuple[Self, list[Features]]:
        """Append the new terms of some texts, commonest first. Old terms keep their ids and weights.

        Args:
            groups: Lists of texts. The first is the training rows'.
            word_pairs: Also count neighbouring words that are in two rows or more.
            min_count: The fewest rows that a new term must be in.
            max_features: The most terms in all.
            word_pieces: Also count character n-grams: true, false, or "auto" to choose from the texts.
            fold_marks, mend_typos, start_weight: As in `TextStyle`. Like `word_pieces`, they apply to an empty
                featuriser alone: one that has terms goes on reading text as its model has learnt it.

        Returns:
            The extended featuriser, and the features of each group.
        """
        if self.num_features:
            style, corpus = self.style, Corpus(groups, self.style, self.vocabulary, self.num_features)
        else:
            style = TextStyle(fold_marks, mend_typos, float(start_weight), character_pairs=bool(word_pieces))
            style, corpus = choose_pieces(groups, style, word_pieces)

        keys, pair_counts = np.zeros((2, 0), np.int64)
        if word_pairs or style.character_pairs:
            keys, pair_counts = corpus.pairs(unspaced_only=not word_pairs)
            is_new = (pair_counts >= 2) & ~np.isin(keys, self.pair_keys, assume_unique=True)
            keys, pair_counts = keys[is_new], pair_counts[is_new]
        pieces, piece_counts, pieces_of_spelling = corpus.pieces(style)
        old_piece_ids = np.fromiter(map(self._piece_vocabulary.get, pieces, repeat(-1)), np.int32, len(pieces))
        piece_counts[old_piece_ids >= 0] = 0
        word_counts = corpus.word_counts
        if style.piece_sizes:
            word_counts, piece_counts = corpus.make_room(piece_counts, old_piece_ids >= 0, pieces_of_spelling)

        # No pair is commoner than its words, and words win ties, so a chosen pair's words are chosen too.
        counts = np.concatenate([word_counts, pair_counts, piece_counts])
        chosen = np.flatnonzero(counts >= min_count)
        chosen = chosen[np.argsort(-counts[chosen], kind="stable")][: max(0, max_features - self.num_features)]
        new_ids = np.full(len(counts), -1, np.int32)
        new_ids[chosen] = self.num_features + np.arange(len(chosen))
        word_ids, pair_ids, piece_ids = np.split(new_ids, np.cumsum([len(word_counts), len(pair_counts)]))
        id_of_number = np.concatenate([np.arange(self.num_features, dtype=np.int32), word_ids])
        idf = np.concatenate([self.idf, inverse_document_frequency(counts[chosen], corpus.num_rows)])
        idf[piece_ids[piece_ids >= 0]] *= style.piece_weight

        keys = keys[pair_ids >= 0]
        keys = id_of_number[keys >> 32].astype(np.int64) << 32 | id_of_number[keys & 0xFFFFFFFF]
        keys = np.concatenate([self.pair_keys, keys])
        order = np.argsort(keys)
        extended = replace(
            self,
            words=self.words + list(compress(corpus.new_words, word_ids >= 0)),
            word_ids=np.concatenate([self.word_ids, word_ids[word_ids >= 0]]),
            pair_keys=keys[order],
            pair_ids=np.concatenate([self.pair_ids, pair_ids[pair_ids >= 0]])[order],
            pieces=self.pieces + list(compress(pieces, piece_ids >= 0)),
            piece_ids=np.concatenate([self.piece_ids, piece_ids[piece_ids >= 0]]),
            idf=idf,
            style=style,
        )
        spelled_words = id_of_number[corpus.word_numbers]
        ids = np.maximum(old_piece_ids, piece_ids)[pieces_of_spelling.ids]
        spelled_pieces = keep_entries(Ragged(pieces_of_spelling.offsets, ids), ids >= 0) if extended.pieces else None
        return extended, [
            _joined([extended._bags(rows, spelled_words, spelled_pieces) for rows in group]) for group in corpus.groups
        ]

    def _look_up(self, spellings: list[str]) -> tuple[np.ndarray, Ragged | None]:
        """For each spelling, its word's id or -1, and the ids of its known pieces."""
        words = list(map(self.style.fold, spellings))
        word_ids = list(map(self.vocabulary.get, words, repeat(-1)))
        if self.style.mend_typos and -1 in word_ids:
            nearest = self._speller.nearest
            word_ids = [nearest(word) if known < 0 else known for word, known in zip(words, word_ids, strict=True)]
        if not (self.pieces and (self.style.piece_sizes or words != spellings)):
            return np.array(word_ids, np.int32), None
        known_pieces = self._piece_vocabulary
        piece_ids = [
            [known_pieces[piece] for piece in self.style.pieces(spelling) if piece in known_pieces]
            for spelling in spellings
        ]
        return np.array(word_ids, np.int32), Ragged.from_lists(piece_ids)

    def _bags(self, rows: Ragged, word_ids: np.ndarray, pieces: Ragged | None) -> Ragged:
        """The weighted terms of `rows`, whose entries are places in `word_ids` and `pieces`."""
        if pieces is not None and len(rows) > 1 and pieces.lengths[rows.ids].sum() > _ENTRIES_PER_PASS:
            halves = slice_rows(rows, 0, len(rows) // 2), slice_rows(rows, len(rows) // 2, len(rows))
            return join_rows([self._bags(half, word_ids, pieces) for half in halves])

        # An occurrence of a term is one number, so that one sort groups them: row, term, and position in the text.
        row_of, ids = row_of_each(rows), word_ids[rows.ids].astype(np.int64)
        positions = np.minimum(np.arange(len(ids)) - rows.offsets[row_of], _LAST_POSITION)
        places = row_of << (32 + _POSITION_BITS) | positions
        occurrences = (places | ids << _POSITION_BITS)[ids >= 0]
        if len(self.pair_keys):
            firsts, keys = pair_keys_of(row_of, ids)
            nearest = np.minimum(self.pair_keys.searchsorted(keys), len(self.pair_keys) - 1)
            pairs = places[firsts] | self.pair_ids[nearest].astype(np.int64) << _POSITION_BITS
            occurrences = np.concatenate([occurrences, pairs[self.pair_keys[nearest] == keys]])
        if pieces is not None:
            leading = slice(None) if self.style.words_with_pieces is None else positions < self.style.words_with_pieces
            used = pieces.take(rows.ids[leading])
            used_pieces = places[leading].repeat(used.lengths) | used.ids.astype(np.int64) << _POSITION_BITS
            occurrences = np.concatenate([occurrences, used_pieces])
        occurrences.sort()

        entries = occurrences >> _POSITION_BITS
        is_first = np.ones(len(entries), bool)
        is_first[1:] = entries[1:] != entries[:-1]
        counts = np.add.reduceat(self._count_at_position[occurrences & _LAST_POSITION], is_first.nonzero()[0])
        entries = entries[is_first]
        offsets = entries.searchsorted(np.arange(len(rows) + 1) << 32)
        return weigh(Ragged(offsets, (entries & 0xFFFFFFFF).astype(np.int32), 1 + np.log(counts)), self.idf)

    def transform(self, inputs: Any) -> Features:
        if isinstance(inputs, SparseRows) or (isinstance(inputs, np.ndarray) and inputs.ndim != 1):
            raise UserError(f"this model takes text, but the input holds {kind_of(inputs)} features; if it is text "
                            "that looks like numbers, set format=text")  # fmt: skip
        if isinstance(inputs, str):
            raise UserError("the inputs must be a list of texts; put a single text in a list")
        for row, text in enumerate(inputs if isinstance(inputs, list | tuple | np.ndarray) else ()):
            if not isinstance(text, str):
                raise RowError(row, f"this model takes text, but got {type(text).__name__} {text!r:.60}")
        batches = split_batches(inputs, self.style)
        return _joined([self._bags(rows, *self._look_up(spellings)) for rows, spellings in batches])

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "words.txt").write_bytes("\n".join(self.words).encode())  # No word holds white space.
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))
        if self.style == TextStyle():
            return {"read_options": self.read_options}
        (folder / "pieces.txt").write_bytes("\n".join(self.pieces).encode())
        np.save(folder / "piece_ids.npy", self.piece_ids)
        return {"read_options": self.read_options, "style": asdict(self.style)}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        def read_terms(name: str) -> list[str]:
            return (folder / name).read_bytes().decode(errors="replace").split()

        arrays: dict[str, Any] = {name: load_array(folder / f"{name}.npy", dtype) for name, dtype in _ARRAYS.items()}
        loaded = cls(read_terms("words.txt"), **arrays, read_options=options.get("read_options", {}))
        if "style" in options:
            style = TextStyle(**options["style"] | {"piece_sizes": tuple(options["style"]["piece_sizes"])})
            piece_ids = load_array(folder / "piece_ids.npy", np.int32)
            loaded = replace(loaded, style=style, pieces=read_terms("pieces.txt"), piece_ids=piece_ids)
        ids = [loaded.word_ids, loaded.pair_ids, loaded.piece_ids]
        sizes_agree = list(map(len, ids)) == [len(loaded.words), len(loaded.pair_keys), len(loaded.pieces)]
        if not (sizes_agree and np.array_equal(np.sort(np.concatenate(ids)), np.arange(loaded.num_features))):
            raise UserError(f"{folder}: the vocabulary's files do not agree; copy the model again")
        return loaded


def _joined(bags: list[Ragged]) -> Features:
    return Features(bags[0] if len(bags) == 1 else join_rows(bags))


FEATURIZER = TextFeaturizer
