"""The value of every `auto` setting, from the data's statistics and the loss, and never from a dataset's name."""

import math
from dataclasses import dataclass
from typing import Any

from topk_train.data.dataset import Dataset

FUSED_FROM_LABELS = 4096
SHORTLIST_FROM_LABELS = 10_000
SHALLOW_MODELS = ("bag", "mlp", "hf_frozen", "torchvision_frozen")
BAG_EPOCHS = 6
MOST_SCORED_LABELS = 6400  # Per row, by the shortlist.
TABLE_ENTRIES = 2**28  # Label and feature vectors shrink to stay near 1 GB.
DENSE_SCORES = 2**26  # The most scores that a dense loss keeps at once.
RECIPES: dict[str, dict[str, Any]] = {
    "small_cnn": {
        "head.init_norm": 0.1,
        "optim.tables.name": "adam",
        "optim.tables.lr": 0.003,
        "optim.dense.name": "muon",
        "optim.dense.lr": 0.06,
    },
    # Pretrained vectors start well, and large steps would only spoil them.
    "hf_frozen": {"head.init_norm": 1.0, "optim.tables.lr": 0.003, "optim.dense.lr": 1e-4},
    "hf_finetuned": {"head.init_norm": 1.0, "optim.tables.lr": 0.01, "optim.dense.lr": 5e-5},
    "torchvision_frozen": {"optim.tables.lr": 0.3},
}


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


def _is_thin(data: Statistics, model: str) -> bool:
    """Whether this is a bag with so many labels that most of them have few rows."""
    return model == "bag" and data.labels >= SHORTLIST_FROM_LABELS


def batch_size(data: Statistics, model: str) -> int:
    if _is_thin(data, model):  # The rows of a batch share few labels, so a larger one loses nothing.
        return _power_of_two(data.rows / 75, 16, 1024)
    if model in SHALLOW_MODELS:
        return _power_of_two(data.rows / 150, 16, 512)
    return 32 if model == "hf_finetuned" else 128


def head_name(data: Statistics, is_sparse: bool, batch: int) -> str:
    if not is_sparse:
        return "dense" if batch * data.labels <= DENSE_SCORES else "fused"
    if data.labels >= SHORTLIST_FROM_LABELS:
        return "shortlist"
    return "fused" if data.labels >= FUSED_FROM_LABELS else "dense"


def loss_choice(data: Statistics, must_be_sparse: bool) -> tuple[str, dict[str, float]]:
    """With many labels a row, p is flat near its top: little of the gradient is sparse, and a smooth loss wins."""
    if data.labels_per_row >= 8 and data.labels < SHORTLIST_FROM_LABELS and not must_be_sparse:
        return "lk_smooth", {"smoothing": 4.0}
    if data.labels >= SHORTLIST_FROM_LABELS:  # A row's true labels compete for the one first place.
        return "lk_ranked", {"top1_weight": round(0.5 / max(1.0, data.labels_per_row), 2)}
    return "lk_ranked", {}


def loss_settings(data: Statistics) -> dict[str, Any]:
    return {"loss.offset": math.log((data.labels_per_row + 0.01) / max(1, data.labels - data.labels_per_row))}


def _shortlist_settings(data: Statistics, is_thin: bool, k: int, batch: int, epochs: float | None) -> dict[str, Any]:
    """Clusters and upkeep grow with the square root of the label count."""
    size = max(4, min(data.labels // 8, round(32 + math.sqrt(data.labels) / 5)))
    effort = _brevity(epochs) ** 2 if is_thin else 1.0
    share, least_probes, candidates = (1 / 40, 4, 64) if is_thin else (1 / 10, 16, 128)
    max_probes = max(least_probes, round(effort * min(MOST_SCORED_LABELS, share * data.labels) / size))
    steps = math.sqrt(data.labels) * 256 / batch
    return {
        "head.cluster_size": size,
        "head.probes": max(4, max_probes // 2),
        "head.max_probes": max_probes,
        "head.max_candidates": max(round(candidates * effort), 6 * k, math.ceil(8 * data.labels_per_row)),
        "head.recluster_every": max(100, round(steps)),
        "head.refresh_every": max(16, round(steps / 6)),
        "head.audit_every": max(25, round(steps / 4)),
    }


def _brevity(epochs: float | None) -> float:
    """From 1 for a full run down to 0.5. A short run cannot overfit, so it gets less dropout and a higher rate."""
    return 1.0 if epochs is None else min(1.0, max(0.5, math.sqrt(epochs / BAG_EPOCHS)))


def _bag_settings(data: Statistics, dim: int | None, epochs: float | None) -> dict[str, Any]:
    is_large = data.labels >= SHORTLIST_FROM_LABELS
    # With this much evidence for each feature, a linear model is the limit, and overfitting is not.
    is_rich = data.rows * data.labels_per_row >= 100 * data.features and data.features_per_row > 1
    room = TABLE_ENTRIES / (data.labels + data.features)
    dim = dim or _power_of_two(room, 64, 256 if is_rich else 512)
    return {
        "model.dim": dim,
        "model.dropout": round(min(0.5, 0.3 + dim / 2560) * _brevity(epochs), 3) if is_large else 0.3,
        "model.feature_dropout": 0.0 if is_large else 0.1,
        "model.rectify": is_rich,
    }


def _epochs(data: Statistics, model: str, batch: int, is_rich: bool) -> int:
    if model not in SHALLOW_MODELS:
        return 10 if data.kind == "image" else 1
    usual = 4 if model != "bag" or data.rows >= 10**6 else 2 * BAG_EPOCHS if is_rich else BAG_EPOCHS
    return max(usual, min(30, math.ceil(300 * batch / data.rows)))


def model_settings(data: Statistics, model: dict[str, Any], epochs: float | None) -> dict[str, Any]:
    """`model` is its config, which may still hold an `auto`."""
    if model["kind"] != "bag":
        return {}
    return _bag_settings(data, None if model["dim"] == "auto" else model["dim"], epochs)


def training_settings(
    data: Statistics, model: dict[str, Any], loss: dict[str, Any], k: int, batch: int, epochs: float | None
) -> dict[str, Any]:
    """By config key, given the resolved `model` and `loss`. `epochs` is the user's choice, if there is one."""
    kind, is_shallow = model["kind"], model["kind"] in SHALLOW_MODELS
    is_large = data.labels >= SHORTLIST_FROM_LABELS
    # With few rows a label, a label's start is better than its first steps: let the features do most of the learning.
    is_thin = _is_thin(data, kind)
    stride = 0.24 / _brevity(epochs) if is_thin else 0.32
    start = min(0.4, 0.28 / _brevity(epochs)) if is_thin else 0.5
    rate = stride / math.sqrt(model["dim"]) if kind == "bag" else 0.03  # Adagrad moves a row by about rate × √dim.
    # The hinges have a margin of 1. A softmax needs wider scores, in proportion to its temperature.
    is_soft = loss["name"] in ("cross_entropy", "bce", "lk_smooth")
    temperature = loss.get("smoothing", 1.0) if is_soft else 1.0
    widening = max(1.0, 2.5 * temperature) if is_soft else 1.0
    if kind == "mlp" and model["depth"] == 0:
        widening *= 4  # Inputs of norm 1 cannot grow, so the label vectors must make the whole margin.
    recipe = dict(RECIPES.get(kind, {}))
    chosen_epochs = _epochs(data, kind, batch, model.get("rectify", False))
    return {
        "head.init": "mean" if is_shallow else "text" if data.kind == "text" else "random",
        "head.init_norm": recipe.pop("head.init_norm", start) * widening,
        "optim.tables.name": "adagrad",
        "optim.tables.lr": recipe.pop("optim.tables.lr", rate) * widening,
        "optim.tables.feature_lr_ratio": (4.5 if is_thin else 1.0) / max(1.0, temperature),
        # Undamped, a word that is seen once takes a full step and learns its row by heart. Several labels pull less.
        "optim.tables.damping": round(0.1 / max(1.0, data.labels_per_row) ** 2, 4) if is_thin else 0.0,
        "optim.dense.name": "adamw",
        "optim.dense.lr": 2e-3,
        "optim.warmup": 0.0 if is_shallow else 0.05,
        "trainer.max_epochs": chosen_epochs,
        # Exact validation scores every label, which at large sizes costs a good part of an epoch.
        "trainer.check_val_every_n_epoch": math.ceil((epochs or chosen_epochs) / (2 if is_large else 10)),
        "checkpoint.monitor": "val/regret" if data.knows_p else f"val/r@{k}",
        **_shortlist_settings(data, is_thin, k, batch, epochs),
        **recipe,
    }
