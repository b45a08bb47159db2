"""The value of every `auto` setting, from the data's statistics and the loss, and never from a dataset's name."""

import math
from dataclasses import dataclass
from typing import Any

from topk_train.data.dataset import Dataset

FUSED_FROM_LABELS = 4096
SHORTLIST_FROM_LABELS = 10_000
DENSE_SCORES = 2**26  # The most scores that a dense loss keeps at once.


@dataclass(frozen=True)
class Statistics:
    kind: str
    rows: int
    labels: int
    features: int
    labels_per_row: float
    features_per_row: float
    knows_p: bool

    @classmethod
    def of(cls, dataset: Dataset) -> "Statistics":
        train, bags = dataset.train, dataset.train.features.bags
        per_row = dataset.num_features if bags is None else len(bags.ids) / len(train)
        return cls(
            dataset.kind, len(train), dataset.num_labels, dataset.num_features,
            len(train.labels.ids) / len(train), per_row, dataset.val.p is not None,
        )  # fmt: skip


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(value, 1)))))


def model_name(data: Statistics) -> str:
    if data.kind == "dense":
        return "linear" if data.labels > 1000 else "mlp"
    return "small_cnn" if data.kind == "image" else "bag"


def batch_size(data: Statistics, model: str) -> int:
    if model in ("bag", "mlp", "hf_frozen", "torchvision_frozen"):
        return _power_of_two(data.rows / 150, 16, 512)
    return 32 if model == "hf_finetuned" else 128


def head_name(data: Statistics, is_sparse: bool, batch: int) -> str:
    if not is_sparse:
        return "dense" if batch * data.labels <= DENSE_SCORES else "fused"
    return (
        "shortlist"
        if data.labels >= SHORTLIST_FROM_LABELS
        else "fused"
        if data.labels >= FUSED_FROM_LABELS
        else "dense"
    )


def shortlist_settings(labels: int, batch: int) -> dict[str, Any]:
    """Routing, scoring and upkeep each grow with about the square root of the label count."""
    size = max(4, min(labels // 4, round(math.sqrt(labels) / 4)))
    steps = math.sqrt(labels) * 256 / batch
    return {
        "head.cluster_size": size,
        "head.recluster_every": max(20, round(steps)),
        "head.refresh_every": max(2, round(steps / 16)),
        "head.audit_every": max(10, round(steps / 4)),
    }


def settings(data: Statistics, model: str, loss: str, k: int, batch: int, epochs: float | None) -> dict[str, Any]:
    """By config key. `epochs` is the user's choice, if there is one."""
    is_shallow = model in ("bag", "mlp", "hf_frozen", "torchvision_frozen")
    is_probabilistic = loss in ("cross_entropy", "bce")
    chosen_epochs = (
        max(4, min(30, math.ceil(900 * batch / data.rows))) if is_shallow else 10 if data.kind == "image" else 1
    )
    rate = 0.02 if model != "mlp" else 0.03
    return {
        "model.dim": 256,
        "model.dropout": 0.2,
        "model.feature_dropout": 0.1,
        "model.rectify": False,
        "head.init": "mean" if is_shallow else "text" if data.kind == "text" else "random",
        "head.init_norm": 0.3 * (10 if is_probabilistic and is_shallow else 1),
        "optim.tables.lr": rate * (5 if is_probabilistic else 1),
        "optim.dense.lr": 5e-5 if model == "hf_finetuned" else 2e-3,
        "optim.warmup": 0.0 if is_shallow else 0.05,
        "trainer.max_epochs": chosen_epochs,
        "trainer.check_val_every_n_epoch": math.ceil((epochs or chosen_epochs) / 10),
        "checkpoint.monitor": "val/regret" if data.knows_p else f"val/r@{k}",
        **shortlist_settings(data.labels, batch),
    }
