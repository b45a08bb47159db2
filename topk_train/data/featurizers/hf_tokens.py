"""Turns texts into a Hugging Face tokenizer's ids, in order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from topk_train.data.dataset import Dataset
from topk_train.data.features import Features
from topk_train.data.featurizers.hf_network import import_transformers
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.data.spool import RowSpool, is_on_disk
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

TOKENIZER_FILE = "tokenizer.json"
TEXTS_PER_CALL = 4096
# The tokenizer reads a whole text before it truncates. No vocabulary comes near this many characters a token.
CHARACTERS_PER_TOKEN = 100


class TokenFeaturizer(PretrainedFeaturizer):
    """Tokenises texts. A row's "bag" holds its token ids in order, repeats included."""

    kind = "hf_tokens"

    def __init__(self, tokenizer: Any, prefix: str = "", read_options: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.prefix, self.read_options = tokenizer, prefix, read_options or {}

    def tokenize(self, texts: Sequence[str]) -> Ragged:
        """The token ids of each text after `prefix`, cut to the tokenizer's longest input."""
        limit = CHARACTERS_PER_TOKEN * self.tokenizer.truncation["max_length"]
        parts = RowSpool(may_spill=is_on_disk(texts))
        for start in range(0, max(1, len(texts)), TEXTS_PER_CALL):
            # JSON can spell half a surrogate pair, which the tokenizer refuses.
            batch = [text[:limit].encode(errors="replace").decode() for text in texts[start : start + TEXTS_PER_CALL]]
            encodings = self.tokenizer.encode_batch_fast([self.prefix + text for text in batch])
            parts.append(Ragged.from_lists([encoding.ids for encoding in encodings]))
        return parts.finish()

    def featurize(self, dataset: Dataset) -> Dataset:
        dataset = self._with_text_features(dataset, lambda texts, _: Features(self.tokenize(texts)))
        return replace(dataset, num_features=self.tokenizer.get_vocab_size())

    def transform(self, inputs: Any) -> Features:
        if isinstance(inputs, str) or not hasattr(inputs, "__iter__"):
            raise UserError(
                "this model takes a list of texts; for a file of text that looks like numbers, set format=text"
            )
        texts = list(inputs)
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise RowError(row, f"expected text, got {type(text).__name__}")
        return Features(bags=self.tokenize(texts))

    def save(self, folder: Path) -> dict[str, Any]:
        self.tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
        return {"prefix": self.prefix, "read_options": self.read_options}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        import_transformers()
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"cannot read {folder / TOKENIZER_FILE} ({error}); copy the model again") from error
        return cls(tokenizer, options["prefix"], options["read_options"])


FEATURIZER = TokenFeaturizer
