"""A pretrained torchvision network that is not trained: its features are computed once, and cached."""

from typing import Any, Self

from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.data.featurizers.image_embedding import ImageEmbeddingFeaturizer
from topk_train.data.featurizers.image_network import ImageNetwork
from topk_train.errors import UserError
from topk_train.models.encoders._frozen import FrozenEncoder, embedding_device
from topk_train.models.encoders._pixels import image_size


class FrozenTorchvisionEncoder(FrozenEncoder):
    """A probe on the features of a frozen network; see `FrozenEncoder`. The network itself is in the featuriser."""

    kind = "torchvision_frozen"

    def __init__(
        self, dim: int, adapt: bool = False, hidden: int = 0, dropout: float = 0.0, scale: float = 1.0
    ) -> None:
        super().__init__(dim=dim, adapt=adapt, hidden=hidden, dropout=dropout, scale=scale)

    @classmethod
    def for_dataset(
        cls,
        dataset: Dataset,
        name: str = "resnet18",
        pretrained: bool | str = True,
        resize: int | None = 224,
        device: str = "auto",
        **options: Any,
    ) -> tuple[Self, Dataset]:
        if not pretrained:
            raise UserError("a frozen network needs model.pretrained; to train from scratch, use model=torchvision")
        size = image_size(dataset, cls.kind)
        network = ImageNetwork(name, resize, pretrained=pretrained)
        encoder = cls(network.width, **options)
        network.check_size(size)
        featurizer = ImageEmbeddingFeaturizer(ImageFeaturizer(size), network)
        dataset = featurizer.to(embedding_device(device)).featurize(dataset)
        featurizer.to("cpu")  # Leave the GPU to training.
        encoder.measure(dataset)
        return encoder, dataset


ENCODER = FrozenTorchvisionEncoder
