"""Top-k classification over up to millions of labels, with the consistent and sparse loss Lk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topk_train.losses import LkLoss, linear_lk_loss, linear_topk, lk_loss
    from topk_train.serving.predictor import Predictor

__all__ = ["LkLoss", "Predictor", "linear_lk_loss", "linear_topk", "lk_loss"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and a mistyped option do not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("topk_train.serving.predictor" if name == "Predictor" else "topk_train.losses"), name)
