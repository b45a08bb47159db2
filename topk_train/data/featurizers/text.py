"""A TF-IDF bag of words, with pairs of neighbouring words and pieces of words where they are asked for."""

from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.chunk import SparseRows, kind_of
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.corpus import Corpus
from topk_train.data.featurizers.piece_rules import choose_pieces
from topk_train.data.featurizers.spelling import MAX_LETTERS, Speller
from topk_train.data.featurizers.split_texts import (
    ARROW_BYTES,
    Pieces,
    SplitTexts,
    as_texts,
    number_strings,
    text_batches,
)
from topk_train.data.featurizers.term_bags import TermWeights
from topk_train.data.featurizers.term_keys import KeyTable, keys_of
from topk_train.data.featurizers.text_style import TextStyle
from topk_train.data.machine import in_threads
from topk_train.data.rows import inverse_document_frequency, offsets_of
from topk_train.data.spool import is_on_disk, spooled
from topk_train.data.texts import Texts
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

_ARRAYS = {"word_ids": np.int32, "pair_keys": np.int64, "pair_ids": np.int32, "idf": np.float32}
_FEW_CHARACTERS = ARROW_BYTES // 4  # For less text, dictionaries are quicker than tables of keys.
_MOST_RECENT_WORDS = 1 << 16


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
        return Speller(self.words, self.word_ids)

    @cached_property
    def _recent_pieces(self) -> dict[str, bytes]:
        return {}

    @cached_property
    def _word_table(self) -> KeyTable:
        return KeyTable(keys_of(Texts.of_words(self.words)), self.word_ids)

    @cached_property
    def _piece_table(self) -> KeyTable:
        return KeyTable(keys_of(Texts.of_words(self.pieces)), self.piece_ids)

    @cached_property
    def _weights(self) -> TermWeights:
        return TermWeights(self.style, self.pair_keys, self.pair_ids, self.idf)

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
        earlier_rows: int = 0,
    ) -> tuple[Self, list[Features]]:
        """Append the new terms of some texts, commonest first. Old terms keep their ids and weights.

        Args:
            groups: Lists of texts. The first is the training rows'.
            word_pairs: Also count neighbouring words that are in two rows or more.
            min_count: The fewest rows that a new term must be in.
            max_features: The most terms in all. Those in the most rows are kept, but a piece does not count the rows
                in which it only repeats one word.
            word_pieces: Also count character n-grams: true, false, or "auto" to choose from the texts.
            fold_marks, mend_typos, start_weight: As in `TextStyle`. Like `word_pieces`, they apply to an empty
                featuriser alone: one that has terms goes on reading text as its model has learnt it.
            earlier_rows: The rows that the old terms came from. The new terms were in none of them.

        Returns:
            The extended featuriser, and the features of each group.
        """
        texts = list(map(as_texts, groups))
        count = partial(Corpus, texts, known=self._word_table, first_new=self.num_features, max_features=max_features)
        if self.num_features:
            style, corpus = self.style, count(self.style)
        else:
            style = TextStyle(fold_marks, mend_typos, float(start_weight), character_pairs=bool(word_pieces))
            style, corpus = choose_pieces(texts[0], count, style, word_pieces)
        extended = self._with_terms_of(corpus, style, word_pairs, min_count, max_features, earlier_rows)
        # A training row's word that was not chosen is no typo.
        bags_of = partial(extended._bags_of_batch, mend_typos=False)
        bags = (spooled(corpus.map(bags_of, group), is_on_disk(texts[group])) for group in range(len(texts)))
        return extended, list(map(Features, bags))

    def _with_terms_of(
        self, corpus: Corpus, style: TextStyle, word_pairs: bool, min_count: int, max_features: int, earlier_rows: int
    ) -> Self:
        keys, pair_counts = np.zeros((2, 0), np.int64)
        if word_pairs or style.character_pairs:
            keys, pair_counts = corpus.pairs(unspaced_only=not word_pairs)
            is_new = (pair_counts >= 2) & ~np.isin(keys, self.pair_keys, assume_unique=True)
            keys, pair_counts = keys[is_new], pair_counts[is_new]
        pieces = corpus.pieces(style)
        is_old_piece = self._piece_table.find(pieces.keys) >= 0
        word_counts, piece_counts = corpus.word_counts, pieces.counts * ~is_old_piece
        if style.piece_sizes:
            word_counts, piece_counts = corpus.make_room(pieces, is_old_piece, style)

        # No pair is commoner than its words, and words win ties, so a chosen pair's words are chosen too.
        counts = np.concatenate([word_counts, pair_counts, piece_counts])
        worth = np.concatenate([word_counts, pair_counts, pieces.worth])
        chosen = np.flatnonzero(counts >= min_count)
        chosen = np.sort(chosen[np.argsort(-worth[chosen], kind="stable")][: max(0, max_features - self.num_features)])
        chosen = chosen[np.argsort(-counts[chosen], kind="stable")]
        new_ids = np.full(len(counts), -1, np.int32)
        new_ids[chosen] = self.num_features + np.arange(len(chosen))
        word_ids, pair_ids, piece_ids = np.split(new_ids, np.cumsum([len(word_counts), len(pair_counts)]))
        id_of_number = np.concatenate([np.arange(self.num_features, dtype=np.int32), word_ids])
        idf = np.concatenate([self.idf, inverse_document_frequency(counts[chosen], corpus.num_rows + earlier_rows)])
        idf[piece_ids[piece_ids >= 0]] *= style.piece_weight

        keys = keys[pair_ids >= 0]
        keys = id_of_number[keys >> 32].astype(np.int64) << 32 | id_of_number[keys & 0xFFFFFFFF]
        keys = np.concatenate([self.pair_keys, keys])
        order = np.argsort(keys)
        return replace(
            self,
            words=self.words + corpus.new_words.select(word_ids >= 0).words(),
            word_ids=np.concatenate([self.word_ids, word_ids[word_ids >= 0]]),
            pair_keys=keys[order],
            pair_ids=np.concatenate([self.pair_ids, pair_ids[pair_ids >= 0]])[order],
            pieces=self.pieces + pieces.strings.select(piece_ids >= 0).words(),
            piece_ids=np.concatenate([self.piece_ids, piece_ids[piece_ids >= 0]]),
            idf=idf,
            style=style,
        )

    def _known_pieces(self, spelling: str) -> bytes:
        """The ids of a spelling's known pieces, as the bytes of an int32 array. Those of words are remembered."""
        known = self._piece_vocabulary
        ids = array("i", [known[piece] for piece in self.style.pieces(spelling) if piece in known]).tobytes()
        if len(self._recent_pieces) >= _MOST_RECENT_WORDS:
            self._recent_pieces.clear()
        if len(spelling) <= MAX_LETTERS:
            self._recent_pieces[spelling] = ids
        return ids

    def _bags_of_few(self, texts: Sequence[str]) -> Ragged:
        """The bags of a few texts, whose terms are looked up one by one."""
        rows, spellings = number_strings(map(self.style.split, texts))
        are_folded = not self.style.whole_strings and "".join(spellings).isascii()
        words = spellings if are_folded else list(map(self.style.fold, spellings))
        word_ids = np.fromiter(map(self.vocabulary.get, words, repeat(-1)), np.int32, len(words))
        if self.style.mend_typos and len(unknown := (word_ids < 0).nonzero()[0]):
            word_ids[unknown] = self._speller.nearest([words[place] for place in unknown.tolist()])
        pieces = None
        if self.pieces and (self.style.piece_sizes or words != spellings):
            # Spellings are in order of first use, so those at the start of a lone text come first.
            leading = spellings[: self.style.words_with_pieces] if len(texts) == 1 else spellings
            recent = self._recent_pieces.get
            ids = [recent(spelling) or self._known_pieces(spelling) for spelling in leading]
            offsets = np.fromiter(accumulate(map(len, ids), initial=0), np.int64, len(ids) + 1) // 4
            pieces = Ragged(offsets, np.frombuffer(b"".join(ids), np.int32))
        return self._weights.bags(rows, word_ids, pieces)

    def _bags_of_batch(self, batch: SplitTexts, mend_typos: bool) -> Ragged:
        """The bags of a batch, whose terms are looked up all at once."""
        word_ids = self._word_table.find(batch.spellings.word_keys)
        if mend_typos and len(unknown := np.flatnonzero(word_ids < 0)):
            word_ids[unknown] = self._speller.nearest(batch.spellings.words.take(unknown).words())
        if not self.pieces:
            return self._weights.bags_in_passes(batch.rows, word_ids, None)
        piece_ids, lengths = [], np.zeros(len(word_ids), np.int64)
        for places in batch.spellings.passes(
            self._weights.spellings_with_pieces(batch.rows, len(word_ids)), self.style
        ):
            pieces = Pieces.of(batch.spellings, places, self.style)
            ids = self._piece_table.find(pieces.keys())
            piece_ids.append(ids[ids >= 0])
            lengths[places] = np.bincount(pieces.owners[ids >= 0], minlength=len(places))
        return self._weights.bags_in_passes(
            batch.rows, word_ids, Ragged(offsets_of(lengths), np.concatenate(piece_ids))
        )

    def transform(self, inputs: Any) -> Features:
        if isinstance(inputs, SparseRows) or (isinstance(inputs, np.ndarray) and inputs.ndim != 1):
            raise UserError(f"this model takes text, but the input holds {kind_of(inputs)} features; if it is text "
                            "that looks like numbers, set format=text")  # fmt: skip
        if isinstance(inputs, str):
            raise UserError("the inputs must be a list of texts; put a single text in a list")
        for row, text in enumerate(inputs if isinstance(inputs, list | tuple | np.ndarray) else ()):
            if not isinstance(text, str):
                raise RowError(row, f"this model takes text, but got {type(text).__name__} {text!r:.60}")
        characters = len(inputs.data) if isinstance(inputs, Texts) else sum(map(len, inputs))
        if characters + len(inputs) <= _FEW_CHARACTERS:
            return Features(self._bags_of_few(inputs))

        def bags_of(texts: Texts) -> Ragged:
            return self._bags_of_batch(SplitTexts.of(texts, self.style), self.style.mend_typos)

        batches = text_batches(as_texts(inputs), self.style)
        return Features(spooled(in_threads(bags_of, batches), is_on_disk(inputs)))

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


FEATURIZER = TextFeaturizer
