"""Theorem 4.1's surrogate as a torch loss."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from topk_train.errors import UserError
from topk_train.theory.matrix import MatrixSurrogate

REDUCTIONS = ("mean", "sum", "none")


class MatrixLoss(nn.Module):
    """The consistent polyhedral surrogate of a loss matrix of shape (reports, labels). See `MatrixSurrogate`.

    The model gives one score per label, not per report. Turn scores into reports with `link`, never with argmax.

    >>> loss = MatrixLoss([[0, 1], [1, 0], [0.25, 0.25]])
    >>> scores = torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    >>> loss(scores, torch.tensor([0, 1])), loss.link(scores)
    (tensor(0.1250), tensor([0, 2]))
    """

    def __init__(self, loss_matrix: ArrayLike | Tensor, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in REDUCTIONS:
            raise UserError(f"reduction must be one of {', '.join(REDUCTIONS)}, got {reduction!r}")
        self.reduction = reduction
        self.surrogate = MatrixSurrogate(_to_numpy(loss_matrix) if isinstance(loss_matrix, Tensor) else loss_matrix)
        # These are not buffers, as they follow the scores' device and `model.half()` must not round them.
        self._copies: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    def _vertices_and_risks(self, like: Tensor) -> tuple[Tensor, Tensor]:
        key = (like.device, like.dtype)
        if key not in self._copies:
            with torch.inference_mode(False):  # A validation pass may come before the first training step.
                self._copies[key] = (like.new_tensor(self.surrogate.vertices), like.new_tensor(self.surrogate.risks))
        return self._copies[key]

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        """The loss of `scores` (..., labels) for the label ids `target` (...)."""
        num_labels = self.surrogate.loss_matrix.shape[1]
        if scores.shape != (*target.shape, num_labels):
            raise UserError(f"scores must have shape {(*target.shape, num_labels)}, got {tuple(scores.shape)}")
        if target.is_floating_point() or ((target < 0) | (target >= num_labels)).any():
            raise UserError(f"target must hold integer label ids from 0 to {num_labels - 1}")
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        margins = scores - scores.gather(-1, target.long()[..., None])
        vertices, risks = self._vertices_and_risks(scores)
        with torch.no_grad(), torch.autocast(scores.device.type, enabled=False):
            best = (margins @ vertices.T + risks).argmax(dim=-1)
        # With the vertex held constant, autograd gives the subgradient vertex − e_y.
        losses = (vertices[best] * margins).sum(dim=-1) + risks[best]
        return losses if self.reduction == "none" else losses.mean() if self.reduction == "mean" else losses.sum()

    def link(self, scores: Tensor) -> Tensor:
        """The row of the matrix that `scores` stand for, shape (...). Computed on the CPU in float64."""
        return torch.as_tensor(self.surrogate.link(_to_numpy(scores)), device=scores.device)


def _to_numpy(tensor: Tensor) -> ArrayLike:
    return tensor.detach().cpu().double().numpy()
