"""Encoders as a saved model runs them: features in, NumPy vectors out.

Bags and networks on dense features need only NumPy. Every other kind runs as its torch module.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from topk_train.data.features import Features
from topk_train.inference.mapped_arrays import write_arrays
from topk_train.inference.tables import NarrowTable, VectorTable, table_arrays, table_from

FEATURE_TABLE = "features.weight"
BAG_BIAS_ENTRY, MLP_BIAS_ENTRY = 0.5, 0.25  # Those of the torch encoders, which a test compares with these.
MAX_GATHERED_FEATURES = 8192


class RowEncoder(ABC):
    """A trained encoder that only answers.

    Attributes:
        dim: The size of a row's vector.
        marks_blind_rows: Whether the last entry is 1 for a row with no known feature, and 0 for any other.
        module: The same encoder as a torch module, in evaluation mode.
    """

    dim: int
    marks_blind_rows = False
    module: Any

    @abstractmethod
    def encode(self, features: Features) -> np.ndarray:
        """The rows' vectors, float32 (rows, dim)."""

    @abstractmethod
    def spec(self) -> dict[str, Any]:
        """As `Encoder.spec`."""

    @abstractmethod
    def save(self, path: Path) -> None:
        """Write the weights as a safetensors file."""


class ArrayEncoder(RowEncoder):
    """An encoder in NumPy.

    Args:
        spec: That of the torch encoder.
        arrays: Its weights, under the names of its `state_dict`. A table may be there in parts; see `table_arrays`.
    """

    def __init__(self, spec: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        self._spec, self._arrays = dict(spec), dict(arrays)

    def spec(self) -> dict[str, Any]:
        return dict(self._spec)

    def save(self, path: Path) -> None:
        write_arrays(path, self._arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._spec, self._arrays)  # Without `module`, which would be a second copy.

    def _float_weights(self) -> dict[str, np.ndarray]:
        return self._arrays

    @cached_property
    def module(self) -> Any:  # type: ignore[override]
        from topk_train.inference.torch_modules import module_with

        return module_with(self._spec, self._float_weights())


class BagArrays(ArrayEncoder):
    """`BagEncoder`. Each row is summed on its own, so its vector never depends on the rest of the batch."""

    def __init__(self, spec: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(spec, arrays)
        self.dim, self.marks_blind_rows = spec["dim"], bool(spec.get("bias"))
        self.table: VectorTable = table_from(arrays, FEATURE_TABLE, self.dim)
        if len(self.table) != spec["num_features"]:
            raise ValueError("the table of features and the encoder differ in size")
        self._rectified = slice(self.dim // 2 if spec["rectify"] else self.dim, None)

    def with_table(self, table: VectorTable) -> "BagArrays":
        """The same encoder with another form of its table of features."""
        return BagArrays(self._spec, table_arrays(FEATURE_TABLE, table))

    def _float_weights(self) -> dict[str, np.ndarray]:
        return {FEATURE_TABLE: np.asarray(self.table)}

    def _sum(self, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        if len(ids) > MAX_GATHERED_FEATURES:
            half = len(ids) // 2
            return self._sum(ids[:half], values[:half]) + self._sum(ids[half:], values[half:])
        if isinstance(self.table, NarrowTable):
            return self.table.weighted_sum(ids, values)
        return values @ self.table.take(ids, axis=0)

    def encode(self, features: Features) -> np.ndarray:
        bags = features.bags
        assert bags is not None
        values = np.ones(len(bags.ids), np.float32) if bags.values is None else bags.values
        hidden = np.empty((len(bags), self.dim), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # The caller names a row whose vector is not finite.
            for row, (start, stop) in enumerate(pairwise(bags.offsets.tolist())):
                hidden[row] = self._sum(bags.ids[start:stop], values[start:stop])
        np.maximum(hidden[:, self._rectified], 0, out=hidden[:, self._rectified])
        if self.marks_blind_rows:
            has_features = bags.lengths > 0
            hidden[:, -2], hidden[:, -1] = BAG_BIAS_ENTRY * has_features, ~has_features
        return hidden

    def contributions(self, ids: np.ndarray, values: np.ndarray, label_vectors: np.ndarray) -> np.ndarray:
        """What each feature of one row adds to each label's score, shape (features, labels).

        With a label's bias, they add up to its score: a ReLU passes all the terms of a positive sum, and none of any
        other.
        """
        is_passed = np.ones(self.dim, bool)
        is_passed[self._rectified] = self._sum(ids, values)[self._rectified] > 0
        if self.marks_blind_rows:
            is_passed[-2:] = False
        return values[:, None] * (self.table[ids] @ (label_vectors * is_passed).T)


class MlpArrays(ArrayEncoder):
    """`MlpEncoder`, which at depth 0 is the linear model."""

    def __init__(self, spec: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        super().__init__(spec, arrays)
        places = range(0, 2 * spec["depth"], 2)  # A ReLU follows each layer.
        self._layers = [(arrays[f"layers.{place}.weight"], arrays[f"layers.{place}.bias"]) for place in places]
        self._mean, self._spread, self._has_bias = arrays["mean"], arrays["spread"], bool(spec["bias"])
        if self._mean.shape != (spec["inputs"],):
            raise ValueError("the weights and the encoder differ in size")
        self.dim = len(self._layers[-1][1] if self._layers else self._mean) + self._has_bias

    def encode(self, features: Features) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):  # The caller names a row whose vector is not finite.
            hidden = (np.asarray(features.dense, np.float32) - self._mean) / self._spread
            for weight, bias in self._layers:
                # In float32, BLAS rounds a row differently by its place in the batch.
                hidden = np.maximum(hidden.astype(np.float64) @ weight.T + bias, 0).astype(np.float32)
        return np.hstack([hidden, np.full((len(hidden), int(self._has_bias)), MLP_BIAS_ENTRY, np.float32)])


class TorchEncoder(RowEncoder):
    """Runs a torch `Encoder` whose weights are on `device`."""

    def __init__(self, module: Any, device: Any) -> None:
        self.module, self._device = module, device
        self.dim, self.marks_blind_rows = module.dim, module.marks_blind_rows

    def encode(self, features: Features) -> np.ndarray:
        from topk_train.inference.torch_modules import run_module

        return run_module(self.module, features, self._device)

    def spec(self) -> dict[str, Any]:
        return self.module.spec()

    def save(self, path: Path) -> None:
        from topk_train.inference.torch_modules import save_module

        save_module(self.module, path)


ARRAY_ENCODERS: dict[str, type[ArrayEncoder]] = {"bag": BagArrays, "mlp": MlpArrays}


def row_encoder_for(module: Any, device: Any = "cpu") -> RowEncoder:
    """The form in which a torch `Encoder` answers. Weights that are float32 and on the CPU are shared, not copied."""
    if module.kind not in ARRAY_ENCODERS:
        return TorchEncoder(module, device)
    arrays = {name: tensor.detach().float().cpu().numpy() for name, tensor in module.state_dict().items()}
    return ARRAY_ENCODERS[module.kind](module.spec(), arrays)
