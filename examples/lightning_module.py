"""Gives your own LightningModule the fast step over many labels: python examples/lightning_module.py"""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from topk_train import LabelHead, RowOptimizer

LABELS = 20_000


class Tagger(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(32, 64)
        self.head = LabelHead(64, LABELS, k=5)  # In place of nn.Linear(64, LABELS) and cross-entropy.

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, labels = batch
        return self.head(self.body(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return RowOptimizer(self, torch.optim.AdamW(self.parameters(), lr=1e-3))


def main() -> float:
    torch.manual_seed(0)
    labels = 100 * torch.randint(200, (4096,))
    inputs = torch.randn(LABELS, 32)[labels] + 0.3 * torch.randn(len(labels), 32)
    model = Tagger()
    trainer = pl.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(inputs[256:], labels[256:]), batch_size=128))
    _, shown = model.head.topk(model.body(inputs[:256]))
    return float((shown == labels[:256, None]).any(dim=1).float().mean())


if __name__ == "__main__":
    print(f"Recall@5 on held-out rows: {main():.2f}")
