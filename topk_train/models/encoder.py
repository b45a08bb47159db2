"""The interface of encoders, and how a saved one is rebuilt."""

from typing import Any, ClassVar, Self

from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.models.inputs import Inputs
from topk_train.plugins import module_for


class Encoder(nn.Module):
    """Maps inputs to (rows, dim) vectors. A label's score is the inner product with its own vector.

    Heads have no separate bias: an encoder that wants one ends its output with a constant.
    A subclass lives in `topk_train/models/encoders/<kind>.py`, which names it `ENCODER`. Its constructor takes JSON
    values alone, reads no file and no network, and passes them all on as `options`. Randomness in `forward` must come
    from torch's default generator, which training seeds at every step.
    """

    kind: ClassVar[str]
    dim: int

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        """A new encoder sized for `dataset`, and the dataset with the features that this encoder reads."""
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def spec(self) -> dict[str, Any]:
        """With `state_dict()`, all that `build_encoder` needs."""
        return {"kind": self.kind, **self.options}


def build_encoder(spec: dict[str, Any]) -> Encoder:
    """An encoder with untrained weights."""
    options = dict(spec)
    return module_for("topk_train.models.encoders", options.pop("kind", None), "encoder").ENCODER(**options)
