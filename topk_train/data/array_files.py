"""Loads the `.npy` files of a saved model or a cache."""

from pathlib import Path

import numpy as np

from topk_train.errors import UserError


def load_array(path: Path, dtype: type | None = None) -> np.ndarray:
    """A read-only, memory-mapped array. With `dtype`, it must be a vector of that type."""
    try:
        # A plain view, because np.memmap's own indexing is several times slower.
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is missing or damaged ({error}); copy it again") from None
    if dtype is not None and (array.dtype != dtype or array.ndim != 1):
        raise UserError(f"{path} is damaged: it holds {array.dtype} of shape {array.shape}; copy it again")
    return array
