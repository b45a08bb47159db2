"""The interface of encoders, and how a saved one is rebuilt."""

from collections.abc import Callable, Collection
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.models.inputs import Inputs
from topk_train.plugins import module_for, takes


class Encoder(nn.Module):
    """Maps a batch of inputs to (rows, dim) vectors. A label's score is the inner product with its own vector.

    A plain `nn.Module` can serve as an encoder too. Subclass this to receive `Inputs` whole, to size the encoder from
    the data, or to give its embeddings row updates with a `Table`. A subclass sets `dim`, and passes all arguments of
    its constructor on as `options`. They must be JSON values, since a saved model is rebuilt from them.

    Randomness in `forward` must come from torch's default generator, which training seeds at every step. Heads have
    no separate bias: an encoder that wants one ends its output with a constant.

    A built-in encoder lives in `topk_train/models/encoders/<kind>.py`, which names it `ENCODER`.

    Example:
        >>> class Projection(Encoder):
        ...     def __init__(self, num_features: int, dim: int = 64):
        ...         super().__init__(num_features=num_features, dim=dim)
        ...         self.dim, self.layer = dim, nn.Linear(num_features, dim)
        ...
        ...     def forward(self, inputs):
        ...         return self.layer(inputs.dense)
        >>> Projection(10).options
        {'num_features': 10, 'dim': 64}
    """

    kind: ClassVar[str]
    dim: int
    marks_blind_rows = False  # Whether the last entry is 1 for a row with no known feature, and 0 for any other.

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def for_dataset(cls, dataset: Dataset, **options: Any) -> tuple[Self, Dataset]:
        """Make a new encoder for `dataset`, and return it with the dataset in the form that it reads.

        By default the dataset stays as it is, and a constructor that takes `num_features` is given the data's.
        """
        sizes = {"num_features": dataset.num_features} if takes(cls, "num_features") else {}
        return cls(**sizes | options), dataset

    def forward(self, inputs: Inputs) -> Tensor:
        """Return the (rows, dim) vectors of a batch."""
        raise NotImplementedError

    def spec(self) -> dict[str, Any]:
        """The JSON values from which `build_encoder` makes an encoder of the same shape."""
        return {"kind": self.kind, **self.options}


def encoder_class(kind: object) -> Any:
    """The built-in encoder of that kind."""
    return module_for("topk_train.models.encoders", kind, "encoder").ENCODER


def build_encoder(
    spec: dict[str, Any],
    *,
    allow_imports: bool | str | Collection[str] = (),
    module: nn.Module | Callable[[], nn.Module] | None = None,
) -> Encoder:
    """Make an encoder with untrained weights from a saved `spec`.

    Args:
        spec: What `Encoder.spec` returned. It may come from a file that cannot be trusted.
        allow_imports: The packages from which a user's own encoder may be imported, or True for any.
        module: A module like the user's own that was trained, or a function that makes one. Nothing is then imported.
    """
    options = dict(spec)
    kind = options.pop("kind", None)
    if kind == "external":
        return encoder_class(kind).rebuild(options, allow_imports, module)
    return encoder_class(kind)(**options)
