"""The rule behind every `auto`. Rules look at the data's statistics and the loss, and never at a dataset's name."""

import math
from dataclasses import dataclass
from typing import Any

from topk_train.data.dataset import Dataset
from topk_train.training.effort import Effort

FUSED_FROM_LABELS = 4096
SHORTLIST_FROM_LABELS = 10_000
GPU_SHORTLIST_FROM_LABELS = 100_000  # On one GPU. With fewer, the exact product costs less than routing's many calls.
GPU_BATCH_FACTOR = 4  # A GPU does a CPU's largest batch of shallow rows in less time than the host takes to queue it.
SHALLOW_MODELS = ("bag", "mlp", "hf_frozen", "torchvision_frozen")
BAG_EPOCHS = 6
LEAST_DIM_FOR_BIAS = 8  # A bias takes two entries, which a shorter vector cannot spare.
LEAST_STEPS = 300  # A small set gets more epochs, until the run is about this long.
MOST_SCORED_LABELS = 6400  # For one row, by the shortlist.
TABLE_ENTRIES = 2**28  # Label and feature vectors shrink to stay near 1 GB.
DENSE_SCORES = 2**26  # The most scores that a dense loss keeps at once.
# Settings that belong to an encoder, whatever the data. Pretrained vectors start well, and large steps spoil them.
RECIPES: dict[str, dict[str, Any]] = {
    "small_cnn": {
        "head.init_norm": 0.1,
        "optim.tables.name": "adam",
        "optim.tables.lr": 0.003,
        "optim.dense.name": "muon",
        "optim.dense.lr": 0.06,
    },
    "hf_frozen": {"head.init_norm": 1.0, "optim.tables.lr": 0.003, "optim.dense.lr": 1e-4},
    "hf_finetuned": {"head.init_norm": 1.0, "optim.tables.lr": 0.01, "optim.dense.lr": 5e-5},
    "torchvision_frozen": {"optim.tables.lr": 0.3},
}


@dataclass(frozen=True)
class Statistics:
    """All that the rules know of a dataset. Counts are of the training rows."""

    kind: str
    rows: int
    labels: int
    features: int
    labels_per_row: float
    features_per_row: float
    knows_p: bool  # Whether the true distribution of labels is known, as for generated data.
    has_label_texts: bool = False
    uses_idf: bool = False

    @classmethod
    def of(cls, dataset: Dataset) -> "Statistics":
        """Count what the rules need to know of `dataset`."""
        train, bags = dataset.train, dataset.train.features.bags
        return cls(
            kind=dataset.kind,
            rows=len(train),
            labels=dataset.num_labels,
            features=dataset.num_features,
            labels_per_row=len(train.labels.ids) / len(train),
            features_per_row=dataset.num_features if bags is None else len(bags.ids) / len(train),
            knows_p=dataset.val.p is not None,
            has_label_texts=dataset.label_features is not None,
            uses_idf=getattr(dataset.featurizer, "idf", None) is not None,
        )

    @property
    def has_many_labels(self) -> bool:
        """Whether there are so many labels that scoring all is slow, and that most of them have few rows."""
        return self.labels >= SHORTLIST_FROM_LABELS

    @property
    def can_learn_interactions(self) -> bool:
        """Whether each feature has so much evidence that a linear model is the limit, and overfitting is not."""
        return self.rows * self.labels_per_row >= 100 * self.features and self.features_per_row > 1


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(value, 1)))))


def _run_length(epochs: float | None) -> float:
    """1 for a full run, down to 0.5 for a short one, which cannot overfit and so gets less dropout and larger steps."""
    return 1.0 if epochs is None else min(1.0, max(0.5, math.sqrt(epochs / BAG_EPOCHS)))


def _is_shallow(data: Statistics, model: str) -> bool:
    """Whether a pass over the rows is cheap. A user's own encoder is taken to be so, unless it reads images."""
    return model in SHALLOW_MODELS or (model == "external" and data.kind not in ("image", "tensor"))


def model_name(data: Statistics) -> str:
    """The choice for `model=auto`."""
    if data.kind == "dense":
        return "linear" if data.labels > 1000 else "mlp"
    return "small_cnn" if data.kind == "image" else "bag"


def loss_choice(data: Statistics, must_be_sparse: bool) -> tuple[str, dict[str, float]]:
    """The choice for `loss=auto`, with its options."""
    if data.has_many_labels:  # A row's true labels compete for the one first place.
        return "lk_ranked", {"top1_weight": round(0.5 / max(1.0, data.labels_per_row), 2)}
    if data.labels_per_row >= 8 and not must_be_sparse:
        # With many labels a row, p is flat near its top: little of the gradient is sparse, and a smooth loss wins.
        return "lk_smooth", {"smoothing": 4.0}
    return "lk_ranked", {}


def loss_settings(data: Statistics) -> dict[str, Any]:
    """The offset of `bce`: the log-odds of an average label."""
    return {"loss.offset": math.log((data.labels_per_row + 0.01) / max(1, data.labels - data.labels_per_row))}


def batch_size(data: Statistics, model: str, *, on_gpu: bool = False, ranks: int = 1) -> int:
    """The rows of one batch, over all ranks.

    The data sets how many steps an epoch needs. The machines only raise the upper limit, so that a large set keeps
    them busy and a small one trains alike on all of them.
    """
    if not _is_shallow(data, model):
        per_rank = 32 if model == "hf_finetuned" else 128
        return _power_of_two(data.rows / 150, per_rank, per_rank * ranks)
    room = ranks * (GPU_BATCH_FACTOR if on_gpu else 1)
    if model == "bag" and data.has_many_labels:  # The rows of a batch share few labels, so a larger one loses nothing.
        return _power_of_two(data.rows / 75, 16, 1024 * room)
    return _power_of_two(data.rows / 150, 16, 512 * room)


def head_name(data: Statistics, is_sparse: bool, batch: int, *, on_gpu: bool = False, ranks: int = 1) -> str:
    """The choice for `head=auto`. Only a loss with a sparse gradient can do without most scores."""
    if not is_sparse:  # Ranks split the rows or the labels, and so the scores in either case.
        return "dense" if batch * data.labels <= DENSE_SCORES * ranks else "fused"
    if data.labels >= (GPU_SHORTLIST_FROM_LABELS * ranks if on_gpu else SHORTLIST_FROM_LABELS):
        return "shortlist"
    return "fused" if data.labels >= FUSED_FROM_LABELS else "dense"


def _bag_dim(data: Statistics) -> int:
    return _power_of_two(TABLE_ENTRIES / (data.labels + data.features), 64, 256 if data.can_learn_interactions else 512)


def light_bag_settings(data: Statistics, effort: Effort) -> dict[str, Any]:
    """The settings of a bag that a second stage will follow; none where the full one is wanted."""
    # No source of evidence stands in for interactions, so such a bag keeps its length, unless time comes first.
    if data.rows < effort.light_from_rows or (data.can_learn_interactions and effort.epoch_factor >= 1):
        return {}
    return {
        "model.dim": min(effort.light_dim, _bag_dim(data)),
        "trainer.max_epochs": effort.light_epochs,
        "trainer.check_val_every_n_epoch": effort.light_epochs,  # So short a run ends at its best.
    }


def model_settings(data: Statistics, model: dict[str, Any], epochs: float | None) -> dict[str, Any]:
    """The options of a bag, by config key. `model` is its config, which may still hold an `auto`."""
    if model["kind"] != "bag":
        return {}
    if (dim := model.get("dim", "auto")) == "auto":
        dim = _bag_dim(data)
    dropout = round(min(0.5, 0.3 + dim / 2560) * _run_length(epochs), 3) if data.has_many_labels else 0.3
    return {
        "model.dim": dim,
        "model.dropout": dropout,
        "model.feature_dropout": 0.0 if data.has_many_labels else 0.1,
        "model.rectify": data.can_learn_interactions,
        "model.bias": dim >= LEAST_DIM_FOR_BIAS,
    }


def shortlist_settings(
    labels: int, labels_per_row: float, k: int, batch: int, *, is_bag: bool = False, effort: float = 1.0
) -> dict[str, Any]:
    """The options of the shortlist head. Clusters and their upkeep grow with the square root of the label count.

    A bag with many labels does as well with a narrower search, which `effort` under 1 narrows further.
    """
    cluster_size = max(4, min(labels // 8, round(32 + math.sqrt(labels) / 5)))
    share_scored, least_probes, candidates = (1 / 40, 4, 64) if is_bag else (1 / 10, 16, 128)
    max_probes = max(least_probes, round(effort * min(MOST_SCORED_LABELS, share_scored * labels) / cluster_size))
    upkeep_steps = math.sqrt(labels) * 256 / batch
    return {
        "cluster_size": cluster_size,
        "probes": max(4, max_probes // 2),
        "max_probes": max_probes,
        "max_candidates": max(round(candidates * effort), 6 * k, math.ceil(8 * labels_per_row)),
        "recluster_every": max(100, round(upkeep_steps)),
        "refresh_every": max(16, round(upkeep_steps / 6)),
        "audit_every": max(25, round(upkeep_steps / 4)),
    }


def usual_epochs(data: Statistics, model: dict[str, Any], batch: int) -> int:
    """The length of a run at `effort=normal`, unless it is a light bag."""
    enough_steps = min(30, math.ceil(LEAST_STEPS * batch / data.rows))
    if not _is_shallow(data, model["kind"]):
        return max(10, enough_steps) if model["kind"] == "external" else 10 if data.kind == "image" else 1
    if model["kind"] != "bag" or data.rows >= 10**6:
        return max(4, enough_steps)
    return max(2 * BAG_EPOCHS if model.get("rectify") else BAG_EPOCHS, enough_steps)


def _rates(data: Statistics, model: dict[str, Any], loss: dict[str, Any], epochs: float | None) -> dict[str, Any]:
    """The optimisers, their rates, and the length of the label vectors at the start."""
    kind = model["kind"]
    # With few rows a label, a label's start is better than its first steps: the features do most of the learning.
    is_large_bag = kind == "bag" and data.has_many_labels
    step_length = 0.24 / _run_length(epochs) if is_large_bag else 0.32
    # The hinges have a margin of 1. A softmax needs wider scores, in proportion to its temperature.
    is_soft = loss["name"] in ("cross_entropy", "bce", "lk_smooth")
    temperature = loss.get("smoothing", 1.0) if is_soft else 1.0
    score_scale = max(1.0, 2.5 * temperature) if is_soft else 1.0
    if kind == "mlp" and model.get("depth") == 0:
        score_scale *= 4  # Inputs of norm 1 cannot grow, so the label vectors must make the whole margin.
    settings: dict[str, Any] = {
        "head.init_norm": min(0.4, 0.28 / _run_length(epochs)) if is_large_bag else 0.5,
        "optim.tables.name": "adagrad",
        # Adagrad moves a row by about its rate times the root of its dimension.
        "optim.tables.lr": step_length / math.sqrt(model["dim"]) if kind == "bag" else 0.03,
        "optim.tables.feature_lr_ratio": (4.5 if is_large_bag else 1.0) / max(1.0, temperature),
        # Undamped, a word that is seen once takes a full step and learns its row by heart. Several labels pull less.
        "optim.tables.damping": round(0.1 / max(1.0, data.labels_per_row) ** 2, 4) if is_large_bag else 0.0,
        "optim.dense.name": "adamw",
        "optim.dense.lr": 2e-3,
        **RECIPES.get(kind, {}),
    }
    return settings | {key: settings[key] * score_scale for key in ("head.init_norm", "optim.tables.lr")}


def training_settings(
    data: Statistics, model: dict[str, Any], loss: dict[str, Any], k: int, batch: int, epochs: float | None
) -> dict[str, Any]:
    """All other settings by config key, given the resolved `model` and `loss`, and the user's `epochs` if any."""
    is_shallow, is_large_bag = _is_shallow(data, model["kind"]), model["kind"] == "bag" and data.has_many_labels
    chosen_epochs = usual_epochs(data, model, batch)
    # Exact validation scores every label, which at large sizes costs a good part of an epoch.
    validations = 2 if data.has_many_labels else 10
    effort = _run_length(epochs) ** 2 if is_large_bag else 1.0
    shortlist = shortlist_settings(data.labels, data.labels_per_row, k, batch, is_bag=is_large_bag, effort=effort)
    return {
        "head.init": "mean" if is_shallow else "text" if data.has_label_texts else "random",
        "optim.warmup": 0.0 if is_shallow else 0.05,
        "trainer.max_epochs": chosen_epochs,
        "trainer.check_val_every_n_epoch": math.ceil((epochs or chosen_epochs) / validations),
        "checkpoint.monitor": "val/regret" if data.knows_p else f"val/r@{k}",
        **_rates(data, model, loss, epochs),
        **{f"head.{name}": value for name, value in shortlist.items()},
    }


def equivalent_rates(batch: int) -> dict[str, dict[str, float]]:
    """Rates at which the optimisers move weights about equally far, to carry a rule's rate over to another of them.

    Adagrad's steps shrink as a row is touched and Adam's do not. SGD follows the gradient, which is a mean over the
    `batch`, and a row of a table hears from only a few of its examples. The factors are rough, from validation rows.
    """
    return {
        "tables": {"adagrad": 1.0, "adam": 0.3, "sgd": 7.5 * batch},
        "dense": {"adamw": 1.0, "sgd": 75.0, "muon": 15.0},
    }
