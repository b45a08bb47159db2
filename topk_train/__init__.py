"""Top-k classification over up to millions of labels, with the consistent and sparse loss Lk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from topk_train import aliases

if TYPE_CHECKING:
    from topk_train.data.in_memory import from_arrays
    from topk_train.data.torch_datasets import from_torch
    from topk_train.estimator import TopKClassifier
    from topk_train.inference.predictor import Predictor
    from topk_train.losses import LkLoss, linear_lk_loss, linear_topk, lk_loss
    from topk_train.training.config import TrainConfig
    from topk_train.training.fit import fit
    from topk_train.training.label_head import LabelHead, RowOptimizer
    from topk_train.training.result import TrainedModel

__all__ = [
    "LabelHead",
    "LkLoss",
    "Predictor",
    "RowOptimizer",
    "TopKClassifier",
    "TrainConfig",
    "TrainedModel",
    "fit",
    "from_arrays",
    "from_torch",
    "linear_lk_loss",
    "linear_topk",
    "lk_loss",
]
__version__ = "0.1.0"

_MODULE_OF = {
    "LabelHead": "training.label_head",
    "LkLoss": "losses",
    "Predictor": "inference.predictor",
    "TopKClassifier": "estimator",
    "RowOptimizer": "training.label_head",
    "TrainConfig": "training.config",
    "TrainedModel": "training.result",
    "fit": "training.fit",
    "from_torch": "data.torch_datasets",
    "from_arrays": "data.in_memory",
    "linear_lk_loss": "losses",
    "linear_topk": "losses",
    "lk_loss": "losses",
}

aliases.install()


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, so that `--help` and a mistyped option do not wait for torch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
