"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is made nearly orthogonal."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Trades exactness for a steep rise of the small singular values.
NEWTON_SCHULZ_STEPS = 4
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-8


def orthogonalized(matrix: Tensor) -> Tensor:
    """`matrix` with the same singular vectors, and its singular values moved near 1, all but the tiny ones."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Weights of two or more axes get Muon and the weight decay; biases and norms' gains get Adam at `vector_lr`.

    `torch.optim.Muon` refuses convolutions, and works in bfloat16, which is slow on most CPUs.
    A schedule that changes `lr` changes both rates in proportion.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, vector_lr: float, momentum: float = 0.85, weight_decay: float = 0.0
    ) -> None:
        if not (lr > 0 and vector_lr >= 0 and 0 <= momentum < 1):
            raise ValueError(
                f"Muon needs lr > 0, vector_lr ≥ 0 and 0 ≤ momentum < 1; got {lr}, {vector_lr}, {momentum}"
            )
        defaults = {"lr": lr, "vector_ratio": vector_lr / lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    (self._step_matrix if weight.ndim > 1 else self._step_vector)(weight, weight.grad, group)
        return loss

    def _step_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["mean"] = torch.zeros_like(weight)
        state["mean"].lerp_(gradient, 1 - group["momentum"])
        with torch.autocast(weight.device.type, enabled=False):
            update = orthogonalized(gradient.lerp(state["mean"], group["momentum"]).flatten(1))
        # A tall matrix's orthogonal update has short rows; this gives every shape rows of about unit length.
        gain = max(1.0, update.shape[0] / update.shape[1]) ** 0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * gain)

    def _step_vector(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        first, second = ADAM_BETAS
        step = float(state["step"].add_(1))
        mean = state["mean"].lerp_(gradient, 1 - first) / (1 - first**step)
        square = state["square"].lerp_(gradient.square(), 1 - second) / (1 - second**step)
        weight.addcdiv_(mean, square.sqrt() + ADAM_EPSILON, value=-group["lr"] * group["vector_ratio"])
