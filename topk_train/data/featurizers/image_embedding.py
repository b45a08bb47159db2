"""Turns pictures into the features of a frozen torchvision network."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_model, save_model

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.embedding_cache import EmbeddingCache, content_key, network_key
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.data.featurizers.image_network import ImageNetwork
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.errors import UserError

IMAGES_PER_PASS = 64
WEIGHTS_FILE = "network.safetensors"


class ImageEmbeddingFeaturizer(PretrainedFeaturizer):
    """Embeds each image as a unit vector. It takes the inputs that `ImageFeaturizer` takes."""

    kind = "image_embedding"

    def __init__(self, images: ImageFeaturizer, network: ImageNetwork) -> None:
        self.images = images
        self.network = network.eval().requires_grad_(False)

    def to(self, device: torch.device | str) -> Self:
        self.network.to(device)
        return self

    @torch.inference_mode()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Unit vectors (rows, width) of uint8 images (rows, size, size, 3)."""
        vectors = np.empty((len(pixels), self.network.width), np.float32)
        for start in range(0, len(pixels), IMAGES_PER_PASS):
            part = slice(start, start + IMAGES_PER_PASS)
            features = self.network(torch.tensor(pixels[part], device=self.network.mean.device))
            vectors[part] = torch.nn.functional.normalize(features, dim=1).cpu().numpy()
        return vectors

    def featurize(self, dataset: Dataset) -> Dataset:
        network, size = self.network, self.images.image_size
        if (dataset.kind, dataset.num_features) != ("image", size):
            raise UserError(f"this model reads images of {size} pixels; use data=images data.image_size={size}")
        cache = EmbeddingCache(network_key(network, network.name, network.resize), network.width)

        def features(split: Split) -> Features:
            pixels = split.features.dense
            assert pixels is not None
            keys = (content_key(image.tobytes()) for image in pixels)
            return Features(dense=cache.fetch(keys, lambda rows: self.embed(pixels[rows])))

        return replace(self._with_features(dataset, features), kind="dense", num_features=network.width)

    def transform(self, inputs: Any) -> Features:
        pixels = self.images.transform(inputs).dense
        assert pixels is not None
        return Features(dense=self.embed(pixels))

    def save(self, folder: Path) -> dict[str, Any]:
        save_model(self.network, str(folder / WEIGHTS_FILE))
        return {**self.images.save(folder), "name": self.network.name, "resize": self.network.resize}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        network = ImageNetwork(options["name"], options["resize"])
        load_model(network, folder / WEIGHTS_FILE)
        return cls(ImageFeaturizer.load(folder, options), network)


FEATURIZER = ImageEmbeddingFeaturizer
