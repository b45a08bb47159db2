"""Inner products of rows with label vectors: all pairs, or chosen ones."""

import torch
from torch import Tensor

from topk_train.kernels import runtime

LEAST_PRODUCT = 2**20  # Fewer multiplications than this are not worth a call of the compiled kernel.
LEAST_LABELS = 64  # The compiled kernel works on up to this many labels at once, and needs as many.


def inner_products(hidden: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Compute hidden · weightᵀ without autograd, into the contiguous `out` if it is given.

    torch's matrix library, MKL, leaves more than half of an AMD processor's speed unused, so float32 has a kernel.

    >>> inner_products(torch.ones(1, 2), torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    tensor([[3., 7.]])
    """
    out = hidden.new_empty(len(hidden), len(weight)) if out is None else out
    is_large = len(weight) >= LEAST_LABELS and len(hidden) * weight.numel() >= LEAST_PRODUCT
    if not (is_large and hidden.dtype == torch.float32 and runtime.is_compiled(hidden)):
        return torch.mm(hidden, weight.T, out=out)
    panels = hidden.new_empty(torch.get_num_threads(), weight.shape[1] * LEAST_LABELS)
    runtime.run("cpu_matmul", "multiply", hidden.contiguous(), weight.contiguous(), out, panels)
    return out


def chosen_products(hidden: Tensor, weight: Tensor, ids: Tensor, first: int) -> Tensor:
    """Compute hidden[r] · weight[ids[r, j] - first] by the compiled kernel. An id outside `weight` gets 0."""
    out = hidden.new_empty(ids.shape)
    runtime.run("cpu_matmul", "multiply_chosen", hidden, weight.contiguous(), ids.contiguous(), first, out)
    return out
