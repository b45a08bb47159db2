"""The parts of loading, running and saving a model that need torch. Bag and linear models answer without them."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from topk_train.data.features import Features
from topk_train.errors import UserError
from topk_train.inference.manifest import in_one_line
from topk_train.models.encoder import Encoder, build_encoder
from topk_train.models.inputs import to_inputs

ROWS_PER_PASS = 256


def usable_device(device: torch.device | str) -> torch.device:
    """The device with this name; `auto` is a GPU if there is one. Raises `UserError` if it cannot be used."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot use device {str(device)!r} ({cause}); try device=cpu") from error


def module_with(spec: dict[str, Any], weights: Mapping[str, Any], **own_code: Any) -> Encoder:
    """An encoder in evaluation mode that uses these arrays or tensors, without a copy."""
    with torch.random.fork_rng(devices=[]):  # Drawing weights that are then replaced must not move the caller's seed.
        encoder = build_encoder(spec, **own_code)
    tensors = {name: item if torch.is_tensor(item) else torch.from_dlpack(item) for name, item in weights.items()}
    encoder.load_state_dict(tensors, assign=True)
    return encoder.eval()


def load_module(
    path: Path,
    spec: dict[str, Any],
    allow_imports: bool | Collection[str],
    module: nn.Module | Callable[[], nn.Module] | None,
) -> Encoder:
    """The encoder with the weights in `path`. The last two arguments are those of `build_encoder`."""
    weights = load_file(path)
    if spec["kind"] != "external":
        return module_with(spec, weights)
    # The files have passed their checksums, so a failure here comes from the user's code and not from damage.
    try:
        return module_with(spec, weights, allow_imports=allow_imports, module=module)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"cannot rebuild your encoder for the model in {path.parent} ({in_one_line(error)}); "
            "pass a module with the layers and sizes that it had in training as encoder="
        ) from error


@torch.inference_mode()
def run_module(encoder: Encoder, features: Features, device: torch.device | str) -> np.ndarray:
    """The rows' vectors, float32 (rows, dim)."""
    hidden = np.empty((len(features), encoder.dim), np.float32)
    for start in range(0, len(hidden), ROWS_PER_PASS):
        stop = min(start + ROWS_PER_PASS, len(hidden))
        part = features if stop - start == len(hidden) else features.take(np.arange(start, stop))
        hidden[start:stop] = encoder(to_inputs(part, device)).float().cpu().numpy()
    return hidden


def save_module(encoder: Encoder, path: Path) -> None:
    """Write the encoder's tensors. Tied weights are written twice, since safetensors refuses shared memory."""
    state, storages = {}, set()
    for name, tensor in encoder.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        state[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    save_file(state, path)
