"""Turns texts into the vectors of a frozen Hugging Face encoder, with or without their bags of words."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from topk_train.data.dataset import Dataset
from topk_train.data.features import Features
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.embedding_cache import EmbeddingCache, content_key, network_key
from topk_train.data.featurizers.hf_network import architecture, build_network, embed
from topk_train.data.featurizers.hf_tokens import TokenFeaturizer
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.ragged import Ragged

WEIGHTS_FILE = "network.safetensors"
WORDS_FOLDER = "words"


class TextEmbeddingFeaturizer(PretrainedFeaturizer):
    """Embeds each text as a unit vector. Only `featurize` uses the cache on the disk.

    Args:
        tokens: The network's tokeniser.
        network: The Hugging Face encoder, which is frozen here.
        pooling: How the tokens' states become one vector: mean, cls or last.
        words: A text featuriser whose bags go beside the vectors, or None.
    """

    kind = "hf_embedding"

    def __init__(self, tokens: TokenFeaturizer, network: Any, pooling: str, words: Any) -> None:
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

    def featurize(self, dataset: Dataset) -> Dataset:
        cache = EmbeddingCache(network_key(self.network, self.tokens.tokenizer.to_str(), self.pooling), self.width)
        has_our_bags = dataset.featurizer is self.words

        def features(texts: Sequence[str], present: Features | None) -> Features:
            keys = (content_key((self.tokens.prefix + text).encode(errors="replace")) for text in texts)
            vectors = cache.fetch(keys, lambda rows: self._embed(self.tokens.tokenize([texts[row] for row in rows])))
            return Features(present.bags if has_our_bags and present is not None else self._bags(texts), vectors)

        num_features = self.width if self.words is None else self.words.num_features
        return replace(self._with_text_features(dataset, features), num_features=num_features)

    def _bags(self, texts: Sequence[str]) -> Ragged | None:
        return None if self.words is None else self.words.transform(texts).bags

    def transform(self, inputs: Any) -> Features:
        tokens = self.tokens.transform(inputs).bags
        assert tokens is not None
        return Features(self._bags(inputs), self._embed(tokens))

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
