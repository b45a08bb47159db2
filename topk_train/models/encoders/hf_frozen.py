"""A Hugging Face text encoder that is not trained, joined with a bag of words that is."""

from typing import Any, Self

import torch
from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.hf_embedding import TextEmbeddingFeaturizer
from topk_train.data.featurizers.hf_network import load_pretrained
from topk_train.data.featurizers.hf_tokens import TokenFeaturizer
from topk_train.data.featurizers.pretrained import require_texts
from topk_train.errors import UserError
from topk_train.models.bags import embed_bags
from topk_train.models.encoders._frozen import FrozenEncoder, embedding_device
from topk_train.models.inputs import Inputs
from topk_train.models.table import Table


class FrozenTextEncoder(FrozenEncoder):
    """The sentence's meaning comes from the frozen vector; names and rare terms, which it blurs, from the words."""

    kind = "hf_frozen"

    def __init__(
        self,
        dim: int,
        num_words: int,
        word_weight: float = 1.0,
        adapt: bool = True,
        hidden: int = 0,
        dropout: float = 0.1,
        scale: float = 3.0,
    ) -> None:
        super().__init__(
            dim=dim,
            num_words=num_words,
            word_weight=word_weight,
            adapt=adapt,
            hidden=hidden,
            dropout=dropout,
            scale=scale,
        )
        if not word_weight >= 0:
            raise UserError(f"model.word_weight must be 0 or more, got {word_weight}")
        self.word_weight = word_weight
        self.words = Table(torch.randn(num_words, dim) * dim**-0.5) if num_words else None

    @classmethod
    def for_dataset(
        cls,
        dataset: Dataset,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_length: int = 128,
        pooling: str = "auto",
        prefix: str = "",
        device: str = "auto",
        **options: Any,
    ) -> tuple[Self, Dataset]:
        require_texts(dataset)
        network, tokenizer, pooling = load_pretrained(name, max_length, pooling)
        tokens = TokenFeaturizer(tokenizer, prefix, getattr(dataset.featurizer, "read_options", {}))
        words = dataset.featurizer if options.get("word_weight", 1) and dataset.num_features else None
        featurizer = TextEmbeddingFeaturizer(tokens, network, pooling, words)
        encoder = cls(featurizer.width, 0 if words is None else dataset.num_features, **options)
        dataset = featurizer.to(embedding_device(device)).featurize(dataset)
        featurizer.to("cpu")  # Leave the GPU to training.
        encoder.measure(dataset)
        return encoder, dataset

    def forward(self, inputs: Inputs) -> Tensor:
        vectors = super().forward(inputs)
        if self.words is None:
            return vectors
        return vectors + self.scale * self.word_weight * self.dropout(embed_bags(self.words, inputs))


ENCODER = FrozenTextEncoder
