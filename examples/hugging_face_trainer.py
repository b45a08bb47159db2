"""Gives Hugging Face's Trainer the fast step over many labels: python examples/hugging_face_trainer.py

Needs `transformers` and `accelerate`. The network here is tiny and untrained; yours would come from `from_pretrained`.
"""

import tempfile

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel, Trainer, TrainingArguments

from topk_train import LabelHead, RowOptimizer


class Tagger(nn.Module):
    def __init__(self, num_labels: int) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.bert = BertModel(BertConfig(vocab_size=100, **sizes), add_pooling_layer=False)
        self.head = LabelHead(32, num_labels, k=5)

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        hidden = self.bert(input_ids).last_hidden_state.mean(dim=1)
        return {"top_labels": self.head.topk(hidden)[1]} if labels is None else {"loss": self.head(hidden, labels)}


def main() -> float:
    torch.manual_seed(0)
    rows = [{"input_ids": [1, 2 + row % 50], "labels": 20 * (row % 50)} for row in range(1000)]
    model = Tagger(num_labels=1000)
    optimizer = RowOptimizer(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, per_device_train_batch_size=50, use_cpu=True, report_to=[])
        Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, None)).train()
    shown = model.eval()(torch.tensor([row["input_ids"] for row in rows[:50]]))["top_labels"]
    return float((shown == 20 * torch.arange(50)[:, None]).any(dim=1).float().mean())


if __name__ == "__main__":
    print(f"Recall@5 on the training rows: {main():.2f}")
