"""Trains a convolutional network of your own on a plain torch Dataset: python examples/torch_dataset.py"""

import torch
from torch import Tensor, nn

from topk_train import TrainConfig, fit


class Stripes(torch.utils.data.Dataset):
    """Noisy 1 × 8 × 8 pictures, each with one bright row. The label is the number of that row."""

    def __len__(self) -> int:
        return 800

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = 0.3 * torch.randn(1, 8, 8)
        picture[0, index % 8] += 1
        return picture, index % 8


def main() -> float:
    network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, 32))
    config = TrainConfig.from_options({"k": 2, "trainer.max_epochs": 5})
    return fit(config, Stripes(), encoder=network).metrics["val/r@2"]


if __name__ == "__main__":
    print(f"Validation recall@2: {main():.2f}")
