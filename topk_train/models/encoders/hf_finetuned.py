"""A Hugging Face text encoder that is trained with the label vectors."""

from typing import Any, Self

from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.hf_network import POOLINGS, architecture, build_network, embed, load_pretrained
from topk_train.data.featurizers.hf_tokens import TokenFeaturizer
from topk_train.data.featurizers.pretrained import require_texts
from topk_train.errors import UserError
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs


class FinetunedTextEncoder(Encoder):
    """The pooled output, at length `scale`."""

    kind = "hf_finetuned"

    def __init__(self, architecture: dict[str, Any], pooling: str, scale: float = 4.0) -> None:
        super().__init__(architecture=architecture, pooling=pooling, scale=scale)
        if pooling not in POOLINGS or not scale > 0:
            raise UserError(f"model needs a pooling among {POOLINGS} and scale > 0; got {pooling!r} and {scale}")
        self.pooling, self.scale = pooling, scale
        network: Any = build_network(architecture)
        self.network, self.dim = network, network.config.hidden_size

    @classmethod
    def for_dataset(
        cls,
        dataset: Dataset,
        name: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_length: int = 128,
        pooling: str = "auto",
        prefix: str = "",
        **options: Any,
    ) -> tuple[Self, Dataset]:
        require_texts(dataset)
        network, tokenizer, pooling = load_pretrained(name, max_length, pooling)
        encoder = cls(architecture(network), pooling, **options)
        encoder.network.load_state_dict(network.state_dict())
        featurizer = TokenFeaturizer(tokenizer, prefix, getattr(dataset.featurizer, "read_options", {}))
        return encoder, featurizer.featurize(dataset)

    def forward(self, inputs: Inputs) -> Tensor:
        assert inputs.offsets is not None and inputs.ids is not None
        return self.scale * embed(self.network, inputs.offsets, inputs.ids, self.pooling)


ENCODER = FinetunedTextEncoder
