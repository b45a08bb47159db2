"""What the encoders that train on pixels share: augmentation, mirror averaging and tiny batches."""

from typing import Any

import torch
from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs


def image_size(dataset: Dataset, kind: str) -> int:
    """The side of the dataset's images. Other data is refused, in the name of the model `kind`."""
    if dataset.kind != "image":
        raise UserError(f"model={kind} reads images, but the data is {dataset.kind}; use data=cifar100 or data=images")
    return dataset.num_features


def augment(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each of (rows, size, size, 3) images by up to `shift` pixels, reflecting at the edges, and mirror half."""
    rows, size = pixels.shape[:2]
    last, device = size - 1, pixels.device
    places = torch.arange(size, device=device) + torch.randint(-shift, shift + 1, (2, rows, 1), device=device)
    y, x = last - (last - places.abs()).abs()
    if flip:
        x = x.where(torch.rand(rows, 1, device=device) < 0.5, last - x)
    sources = (torch.arange(rows, device=device)[:, None, None] * size + y[:, :, None]) * size + x[:, None, :]
    return pixels.reshape(-1, 3).index_select(0, sources.flatten()).view(pixels.shape)


class PixelEncoder(Encoder):
    """A subclass gives `features`. With `flip`, training mirrors images at random, and evaluation averages both."""

    def __init__(self, *, image_size: int, scale: float, shift: int, flip: bool, **options: Any) -> None:
        super().__init__(image_size=image_size, scale=scale, shift=shift, flip=flip, **options)
        if not 0 <= shift < image_size:
            raise UserError(f"model.shift must be in [0, {image_size - 1}], got {shift}")
        if not scale > 0:
            raise UserError(f"model.scale must be positive, got {scale}")
        self.scale, self.shift, self.flip = scale, shift, flip

    def features(self, pixels: Tensor) -> Tensor:
        """(rows, dim) from (rows, size, size, 3) bytes."""
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Tensor:
        pixels = inputs.dense
        assert pixels is not None
        if self.training:
            pixels = augment(pixels, self.shift, self.flip)
        if len(pixels) < 2 and (self.training or not len(pixels)):
            return self.scale * self._with_running_statistics(pixels)
        if self.flip and not self.training:
            return self.scale / 2 * (self.features(pixels) + self.features(pixels.flip(2)))
        return self.scale * self.features(pixels)

    def _with_running_statistics(self, pixels: Tensor) -> Tensor:
        """Batch norm cannot learn from under two rows, yet DDP needs a gradient for every weight from every rank."""
        was_training = self.training
        try:
            return self.eval().features(pixels if len(pixels) else pixels.new_zeros(1, *pixels.shape[1:]))[
                : len(pixels)
            ]
        finally:
            self.train(was_training)
