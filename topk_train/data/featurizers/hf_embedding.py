"""Turns texts into the vectors of a frozen Hugging Face encoder, with or without their bags of words."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from topk_train.data.dataset import Features
from topk_train.data.embedding_cache import EmbeddingCache, content_key, network_key
from topk_train.data.featurizer import Featurizer, load_featurizer, save_featurizer
from topk_train.data.featurizers.hf_network import architecture, build_network, embed
from topk_train.data.featurizers.hf_tokens import TokenFeaturizer
from topk_train.data.ragged import Ragged

WEIGHTS_FILE = "network.safetensors"
WORDS_FOLDER = "words"


class TextEmbeddingFeaturizer(Featurizer):
    """Gives unit vectors, and the bags of `words` if there is one. Only `embed_cached` touches the disk."""

    kind = "hf_embedding"

    def __init__(self, tokens: TokenFeaturizer, network: Any, pooling: str, words: Featurizer | None) -> None:
        self.tokens, self.pooling, self.words = tokens, pooling, words
        self.network = network.eval().requires_grad_(False)

    @property
    def read_options(self) -> dict[str, Any]:
        return self.tokens.read_options

    @property
    def width(self) -> int:
        return self.network.config.hidden_size

    def to(self, device: torch.device | str) -> Self:
        self.network.to(device)
        return self

    @torch.inference_mode()
    def _embed(self, tokens: Ragged) -> np.ndarray:
        offsets, ids = (
            torch.from_numpy(part).to(self.network.device, torch.int64) for part in (tokens.offsets, tokens.ids)
        )
        return embed(self.network, offsets, ids, self.pooling).cpu().numpy()

    def embed_cached(self, texts: Sequence[str]) -> np.ndarray:
        cache = EmbeddingCache(network_key(self.network, self.tokens.tokenizer.to_str(), self.pooling), self.width)
        keys = [content_key((self.tokens.prefix + text).encode(errors="replace")) for text in texts]
        return cache.fetch(keys, lambda rows: self._embed(self.tokens.tokenize([texts[row] for row in rows])))

    def transform(self, inputs: Any) -> Features:
        tokens = self.tokens.transform(inputs).bags
        assert tokens is not None
        bags = None if self.words is None else self.words.transform(inputs).bags
        return Features(bags, self._embed(tokens))

    def save(self, folder: Path) -> dict[str, Any]:
        save_model(self.network, str(folder / WEIGHTS_FILE))
        return {
            **self.tokens.save(folder),
            "architecture": architecture(self.network),
            "pooling": self.pooling,
            "words": None if self.words is None else save_featurizer(self.words, folder / WORDS_FOLDER),
        }

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        with torch.random.fork_rng(devices=[]):
            network = build_network(options["architecture"])
        load_model(network, folder / WEIGHTS_FILE)
        words = None if options["words"] is None else load_featurizer(folder / WORDS_FOLDER, options["words"])
        return cls(TokenFeaturizer.load(folder, options), network, options["pooling"], words)


FEATURIZER = TextEmbeddingFeaturizer
