"""A small convolutional network that learns 32-pixel images from scratch in minutes on a CPU."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.encoders._pixels import PixelEncoder, image_size

PATCH, FILTERS = 4, 32
MIN_IMAGE_SIZE = 8
WHITENING_PIXELS = 2**20
WHITENING_FLOOR = 5e-4  # Keeps the faintest directions, which are mostly noise, from being blown up.
NORM_MOMENTUM = 0.3  # Short runs change the weights too fast for the usual 0.1.


def _block(inputs: int, outputs: int, kernel: int, pool: bool = False) -> nn.Sequential:
    # Pooling first leaves the norm and the activation a quarter of the work.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs, momentum=NORM_MOMENTUM),
        nn.ReLU(inplace=True),
    )


def _centred(pixels: Tensor) -> Tensor:
    return pixels / 255 - 0.5


def whitening_filters(pixels: Tensor) -> Tensor:
    """The leading principal directions of the images' patches, each scaled to unit variance."""
    patches = _centred(pixels).unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(3).flatten(0, 2).double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + WHITENING_FLOOR).sqrt()).T.flip(0)[:FILTERS]
    # An eigenvector's sign is arbitrary, and may differ between machines.
    filters *= filters.gather(1, filters.abs().argmax(1, keepdim=True)).sign()
    return filters.float().view(FILTERS, 3, PATCH, PATCH)


class SmallCnn(PixelEncoder):
    """Fixed whitening filters halve the image's side; the learnt layers then work at a quarter and an eighth of it."""

    kind = "small_cnn"

    def __init__(
        self, image_size: int, width: int = 64, dim: int = 512, scale: float = 0.25, shift: int = 1, flip: bool = True
    ) -> None:
        if image_size < MIN_IMAGE_SIZE:
            raise UserError(f"model=small_cnn needs data.image_size of {MIN_IMAGE_SIZE} or more, got {image_size}")
        if min(width, dim) < 1:
            raise UserError(f"model.width and model.dim must be positive, got {width} and {dim}")
        super().__init__(image_size=image_size, width=width, dim=dim, scale=scale, shift=shift, flip=flip)
        self.dim = dim
        self.whitening = nn.Buffer(torch.randn(FILTERS, 3, PATCH, PATCH))
        self.stem = nn.Sequential(_block(FILTERS, width, 1, pool=True), _block(width, 2 * width, 3, pool=True))
        self.residual = nn.Sequential(_block(2 * width, 2 * width, 3), _block(2 * width, 2 * width, 3))
        self.widen = _block(2 * width, dim, 1)
        self.norm = nn.BatchNorm1d(dim, affine=False, momentum=NORM_MOMENTUM)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        size = image_size(dataset, cls.kind)
        encoder, pixels = cls(size, **options), dataset.train.features.dense
        assert pixels is not None
        sample = np.array(pixels[: max(1, WHITENING_PIXELS // size**2)])
        encoder.whitening.copy_(whitening_filters(torch.from_numpy(sample)))
        return encoder, dataset

    def features(self, pixels: Tensor) -> Tensor:
        images = _centred(pixels.to(self.whitening.dtype)).permute(0, 3, 1, 2)
        maps = self.stem(nn.functional.conv2d(images, self.whitening, stride=2, padding=1))
        return self.norm(self.widen(maps + self.residual(maps)).mean((2, 3)))


ENCODER = SmallCnn
