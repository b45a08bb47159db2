"""A user's own `nn.Module` as an encoder."""

import copy
import inspect
import json
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import Inputs, to_inputs
from topk_train.plugins import call, check_options, import_target, takes

TRIAL_ROWS = 2  # A new module is tried on so many rows, to learn the size of its output.


class ExternalEncoder(Encoder):
    """Calls a user's module in the way that torch's own layers are called.

    | The data holds | The call |
    |---|---|
    | dense rows or tensors | `module(x)`, as they are |
    | images | `module(x)`, with floats in [0, 1] of shape (rows, 3, side, side) |
    | text or sparse features | `module(ids, offsets, weights)`, as for `nn.EmbeddingBag(mode="sum")` |

    A subclass of `Encoder` gets `Inputs` instead. Each must return (rows, dim) floats.

    Args:
        module: The user's module.
        dim: The size of its output.
        data: The dataset's kind.
        num_features: The dataset's feature count.
        target: The import path of what makes the module, or None if that is not known.
        arguments: The keyword arguments for `target`.
    """

    kind = "external"

    def __init__(
        self, module: nn.Module, dim: int, data: str, num_features: int, target: str | None, arguments: dict[str, Any]
    ) -> None:
        super().__init__(dim=dim, data=data, num_features=num_features, target=target, arguments=arguments)
        if not isinstance(module, nn.Module):
            raise UserError(f"an encoder must be a torch.nn.Module; got {type(module).__name__}")
        if any(getattr(layer, "sparse", False) is True for layer in module.modules()):
            raise UserError("the encoder has an embedding with sparse=True, which its optimiser refuses; unset it")
        self.module, self.dim, self.reads_images = module.train(), dim, data == "image"

    @classmethod
    def from_target(cls, target: str, options: dict[str, Any], dataset: Dataset) -> tuple[Self, Dataset]:
        """Make the module that `model._target_` names. One that takes `num_features` is given the data's."""
        make = import_target(target, "model")
        if inspect.isclass(make) and issubclass(make, Encoder):
            check_options(options, "model", make.for_dataset, make)
            module, dataset = make.for_dataset(dataset, **options)
            return cls._tried(module, dataset, target, module.options), dataset
        arguments = ({"num_features": dataset.num_features} if takes(make, "num_features") else {}) | options
        return cls._tried(call(make, "model", **arguments), dataset, target, arguments), dataset

    @classmethod
    def from_module(cls, module: nn.Module, dataset: Dataset) -> Self:
        """Wrap a copy of `module`, and note how to make another like it if that can be told for certain."""
        encoder = cls._tried(copy.deepcopy(module), dataset, None, {})
        target = f"{type(module).__module__}.{type(module).__qualname__}"
        try:
            # As in scikit-learn, a constructor's arguments are looked for among attributes of the same names.
            names = inspect.signature(type(module)).parameters
            found = module.options if isinstance(module, Encoder) else {name: getattr(module, name) for name in names}
            arguments = json.loads(json.dumps(found))
            with torch.random.fork_rng(devices=[]):
                twin = cls._tried(import_target(target, "model")(**arguments), dataset, target, arguments)
                twin.load_state_dict(encoder.state_dict())
                if torch.equal(twin._try(dataset), encoder._try(dataset)):
                    encoder.options = twin.options
        except (AttributeError, TypeError, ValueError, RuntimeError):
            pass  # Whoever loads this model has to pass a module, and is told so.
        return encoder

    @classmethod
    def _tried(cls, module: nn.Module, dataset: Dataset, target: str | None, arguments: dict[str, Any]) -> Self:
        encoder = cls(module, 0, dataset.kind, dataset.num_features, target, arguments).cpu()
        encoder.dim = encoder.options["dim"] = encoder._try(dataset).shape[1]
        return encoder

    @torch.no_grad()
    def _try(self, dataset: Dataset) -> Tensor:
        rows = np.arange(min(TRIAL_ROWS, len(dataset.val)))
        inputs = to_inputs(dataset.val.features.take(rows))
        how = "forward(x)" if inputs.ids is None else "forward(ids, offsets, weights), like nn.EmbeddingBag's"
        try:
            output = self.eval()._call(inputs)
        except (TypeError, RuntimeError, IndexError, NotImplementedError) as error:
            raise UserError(
                f"the encoder fails on this {dataset.kind} data of {dataset.num_features:,} features, for which it "
                f"needs {how}: {error}"
            ) from error
        finally:
            self.train()
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == len(rows)):
            shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise UserError(f"the encoder must return a (rows, dim) tensor; for {len(rows)} rows it gave {shape}")
        return output

    @classmethod
    def rebuild(
        cls,
        options: dict[str, Any],
        allow_imports: bool | str | Collection[str],
        module: nn.Module | Callable[[], nn.Module] | None,
    ) -> Self:
        """Make the encoder of a saved model, around the caller's `module` or else one whose import is allowed."""
        if module is not None:
            return cls(copy.deepcopy(module) if isinstance(module, nn.Module) else module(), **options)
        target = options["target"]
        own_module = "pass a module like it as encoder= (on the command line: encoder=package.function_that_makes_it)"
        if target is None:
            raise UserError(f"this model has a user's own encoder, and does not know how to make it; {own_module}")
        packages = [allow_imports] if isinstance(allow_imports, str) else allow_imports or ()

        def check_allowed(path: str) -> None:
            if not (packages is True or any(f"{path}.".startswith(f"{package}.") for package in packages)):
                raise UserError(
                    f"this model's encoder is {target!r:.200}, and loading it would run that code. If you trust it, "
                    f"set allow_imports=[{path.partition('.')[0]!r:.80}]; or {own_module}"
                )

        check_allowed(str(target))
        make = import_target(target, "model")
        check_allowed(str(getattr(make, "__module__", None)))  # A path could lead on through a package's own imports.
        return cls(make(**options["arguments"]), **options)

    def _call(self, inputs: Inputs) -> Tensor:
        if isinstance(self.module, Encoder):
            return self.module(inputs)
        dtype = next((item.dtype for item in self.parameters() if item.is_floating_point()), torch.float32)
        if inputs.offsets is not None and inputs.values is not None:
            return self.module(inputs.ids, inputs.offsets[:-1], inputs.values.to(dtype))
        assert inputs.dense is not None
        if self.reads_images:
            return self.module(inputs.dense.permute(0, 3, 1, 2).contiguous().to(dtype) / 255)
        return self.module(inputs.dense.to(dtype) if inputs.dense.is_floating_point() else inputs.dense)

    def forward(self, inputs: Inputs) -> Tensor:
        rows = len(inputs.dense) if inputs.offsets is None else len(inputs.offsets) - 1  # type: ignore[arg-type]
        if rows >= 2:
            return self._call(inputs)
        # A last batch may leave a rank one row, on which batch norm cannot train, or none, which many layers refuse.
        if rows == 0:
            inputs = inputs._replace(
                offsets=None if inputs.offsets is None else inputs.offsets.new_zeros(2),
                dense=None if inputs.dense is None else inputs.dense.new_zeros(1, *inputs.dense.shape[1:]),
            )
        was_training = self.training
        try:
            return self.eval()._call(inputs)[:rows]
        finally:
            self.train(was_training)


ENCODER = ExternalEncoder
