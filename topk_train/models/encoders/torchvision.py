"""Any of torchvision's classifiers, trained from scratch or fine-tuned."""

from typing import Any, Self

from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.image_network import ImageNetwork
from topk_train.models.encoders._pixels import PixelEncoder, image_size


class TorchvisionEncoder(PixelEncoder):
    """The classifier's features, with the label vectors in place of its last layer."""

    kind = "torchvision"

    def __init__(
        self,
        image_size: int,
        name: str,
        resize: int | None = None,
        small_stem: bool = False,
        scale: float = 1.0,
        shift: int = 4,
        flip: bool = True,
    ) -> None:
        super().__init__(
            image_size=image_size, name=name, resize=resize, small_stem=small_stem, scale=scale, shift=shift, flip=flip
        )
        self.network = ImageNetwork(name, resize, small_stem)
        self.dim = self.network.width

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        size, pretrained = image_size(dataset, cls.kind), options.pop("pretrained", False)
        encoder = cls(size, **options)
        if pretrained:
            network = encoder.network
            encoder.network = ImageNetwork(network.name, network.resize, encoder.options["small_stem"], pretrained)
        encoder.network.check_size(size)
        return encoder, dataset

    def features(self, pixels: Tensor) -> Tensor:
        return self.network(pixels)


ENCODER = TorchvisionEncoder
