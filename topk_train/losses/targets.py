"""Checks a caller's targets and converts each accepted form to `Targets`."""

import torch
from torch import Tensor

from topk_train.errors import UserError
from topk_train.losses.surrogate import Targets


def _first_row(is_bad: Tensor) -> int:
    return int(is_bad.any(dim=1).nonzero()[0])


def _from_ids(ids: Tensor, num_labels: int, ignore_index: int) -> Targets:
    """Convert label ids of shape (rows, most labels), padded with `ignore_index`."""
    is_label = ids != ignore_index
    if (is_outside := is_label & ((ids < 0) | (ids >= num_labels))).any():
        raise UserError(
            f"target must hold ids in [0, {num_labels - 1}] or ignore_index={ignore_index}; "
            f"row {_first_row(is_outside)} holds {int(ids[is_outside][0])}"
        )
    ids = ids.where(is_label, -1)
    if ids.shape[1] > 1:
        ordered = ids.sort(dim=1).values
        if (is_repeat := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
            raise UserError(
                f"row {_first_row(is_repeat)} of target repeats a label: pad with ignore_index={ignore_index}, "
                "and give a multi-hot target as bool or float"
            )
    return Targets(ids, is_label.double())


def _from_weights(weights: Tensor) -> Targets:
    """Convert a bool mask or float weights of shape (rows, labels)."""
    if weights.requires_grad:
        raise UserError("a soft target gets no gradient here; pass target.detach()")
    if (is_bad := ~(weights.isfinite() & (weights >= 0))).any():
        raise UserError(f"a soft target must be finite and not negative; row {_first_row(is_bad)} is not")
    width = max(1, int((weights > 0).sum(dim=1).max())) if len(weights) else 1
    weights, ids = (weights.float() if weights.dtype == torch.bool else weights).topk(width, dim=1)
    return Targets(ids.where(weights > 0, -1), weights.double())


def to_truth(target: Tensor, batch: torch.Size, num_labels: int, ignore_index: int, average: bool) -> Targets:
    """Convert a caller's `target` to `Targets`, with the batch axes flattened.

    Args:
        target: One id a row, several ids a row, a bool mask over the labels, or float weights over them.
        batch: The shape of the scores without their last axis.
        num_labels: The length of that last axis.
        ignore_index: The id that stands for no label.
        average: Whether a row's labels share a weight of 1. Float weights are always used as they are.
    """
    rows = batch.numel()
    if target.is_floating_point() or target.dtype == torch.bool:
        if target.shape != (*batch, num_labels):
            raise UserError(
                f"a {target.dtype} target gives a weight to every label, so it needs shape {(*batch, num_labels)}; "
                f"got {tuple(target.shape)}. Label ids must have an integer type"
            )
        truth = _from_weights(target.reshape(rows, num_labels))
    elif target.shape == batch:
        truth = _from_ids(target.reshape(rows, 1).long(), num_labels, ignore_index)
    elif target.shape[:-1] == batch and target.ndim and target.shape[-1]:
        truth = _from_ids(target.reshape(rows, target.shape[-1]).long(), num_labels, ignore_index)
    else:
        raise UserError(
            f"target must have shape {tuple(batch)}, or one more axis for several labels; got {tuple(target.shape)}"
        )
    return averaged(truth) if average and not target.is_floating_point() else truth


def averaged(truth: Targets) -> Targets:
    """Divide each row's weights by its number of true labels."""
    return Targets(truth.ids, truth.weights / (truth.ids >= 0).sum(dim=1, keepdim=True).clamp(min=1))
