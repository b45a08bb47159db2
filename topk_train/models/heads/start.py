"""The label vectors that training starts from."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from topk_train.data.dataset import Dataset
from topk_train.data.features import Features
from topk_train.kernels.rows import RowGradient, descend
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import to_inputs

DOUBT = 2.0  # In rows: a label that few rows speak for starts shorter, as it is less likely.
UNSEEN_NORM = 0.1  # Relative to the others. Not 0: equal scores would all join the support.


def _encode(encoder: Encoder, features: Features, rows: range, like: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
    # Encoders with parameters of their own may be deep, so they get small batches.
    step = 256 if sum(item.numel() for item in encoder.parameters() if item.requires_grad) > 2**21 else 4096
    for start in range(rows.start, rows.stop, step):
        batch = np.arange(start, min(start + step, rows.stop))
        yield batch, encoder(to_inputs(features.take(batch), like.device)).to(like.dtype)


def _add_rows(weight: Tensor, labels: range, encoder: Encoder, dataset: Dataset) -> float:
    """Share out each row's embedding among its labels. Returns the embeddings' mean length."""
    total_length = 0.0
    for rows, hidden in _encode(encoder, dataset.train.features, range(len(dataset.train)), weight):
        truth = dataset.train.labels.take(rows)
        is_ours = (truth.ids >= labels.start) & (truth.ids < labels.stop)
        sources = np.repeat(np.arange(len(rows)), truth.lengths)[is_ours]
        pairs = ((truth.ids[is_ours] - labels.start).astype(np.int64), sources, 1 / truth.lengths[sources])
        ids, places, shares = (torch.from_numpy(part).to(weight.device) for part in pairs)
        descend(weight, None, RowGradient(ids, places, shares.to(weight.dtype), hidden), rate=-1.0, decay=0.0)
        total_length += float(hidden.norm(dim=1).sum())
    return total_length / len(dataset.train)


@torch.no_grad()
def start_from_data(
    weight: Tensor,
    labels: range,
    encoder: Encoder,
    dataset: Dataset,
    *,
    norm: float,
    use_rows: bool,
    text_weight: float,
) -> None:
    """Point each vector of `labels` along its rows' mean embedding plus `text_weight` times that of its own text.

    `weight` arrives random, with about that `norm`; a label with neither rows nor text keeps a short random vector.
    """
    was_training = encoder.training
    encoder.eval()
    is_known = torch.from_numpy(dataset.label_counts[labels.start : labels.stop] > 0).to(weight.device) & use_rows
    weight.mul_(torch.where(is_known, 0.0, UNSEEN_NORM)[:, None])
    if use_rows:
        length = _add_rows(weight, labels, encoder, dataset)
        weight.mul_(torch.where(is_known, norm / (weight.norm(dim=1) + DOUBT * length + 1e-12), 1.0)[:, None])
    if dataset.label_features is not None and text_weight > 0:
        for rows, hidden in _encode(encoder, dataset.label_features, labels, weight):
            ours = slice(int(rows[0]) - labels.start, int(rows[-1]) + 1 - labels.start)
            mixed = weight[ours] * is_known[ours, None] + text_weight * norm * normalize(hidden)
            weight[ours] = torch.where(mixed.any(dim=1, keepdim=True), norm * normalize(mixed), weight[ours])
    encoder.train(was_training)
