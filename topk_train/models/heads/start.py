"""Initialises the label vectors from the training data, so that training starts near a centroid classifier."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from topk_train.data.dataset import Dataset
from topk_train.data.features import Features
from topk_train.kernels.precision import compute_dtype, float_blocks
from topk_train.kernels.rows import RowGradient, descend
from topk_train.models.encoder import Encoder
from topk_train.models.inputs import to_inputs

# A label's sum of embeddings is divided by its length plus that of this many rows. So a label with few rows, which is
# less likely, starts shorter.
PRIOR_ROWS = 2.0
# This is the relative length of a label without rows or text. At 0, all such labels would tie and get a gradient.
UNSEEN_NORM = 0.1


def _encode(encoder: Encoder, features: Features, rows: range, like: Tensor) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield batches of row indices with their embeddings, on the device and in the compute dtype of `like`."""
    # Encoders with parameters of their own may be deep, so they get small batches.
    batch_size = 256 if sum(item.numel() for item in encoder.parameters() if item.requires_grad) > 2**21 else 4096
    for start in range(rows.start, rows.stop, batch_size):
        batch = np.arange(start, min(start + batch_size, rows.stop))
        hidden = encoder(to_inputs(features.take(batch), like.device)).to(compute_dtype(like))
        if encoder.marks_blind_rows:
            hidden[:, -1] = 0  # A blind row or text says nothing about a label's direction.
        yield batch, hidden


def _add_rows(weight: Tensor, labels: range, encoder: Encoder, dataset: Dataset) -> float:
    """Add each training row's embedding, split equally, to its labels' vectors. Return the mean embedding length."""
    total_length = 0.0
    for rows, hidden in _encode(encoder, dataset.train.features, range(len(dataset.train)), weight):
        truth = dataset.train.labels.take(rows)
        is_in_shard = (truth.ids >= labels.start) & (truth.ids < labels.stop)
        sources = np.repeat(np.arange(len(rows)), truth.lengths)[is_in_shard]
        pairs = ((truth.ids[is_in_shard] - labels.start).astype(np.int64), sources, 1 / truth.lengths[sources])
        ids, example_rows, shares = (torch.from_numpy(part).to(weight.device) for part in pairs)
        sums = RowGradient(ids, example_rows, shares.to(hidden.dtype), hidden)
        descend(weight, None, sums, rate=-1.0, decay=0.0, seed=int(rows[0]) % 2**31)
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
    """Point each label's vector, in place, along the mean embedding of its rows and the embedding of its own text.

    A label with neither rows nor text keeps a short random vector.

    Args:
        weight: Random vectors of about the length `norm`, shape (len(labels), dim).
        labels: The label ids that `weight` holds.
        encoder: Embeds the rows and the label texts.
        dataset: Supplies the training rows and any label texts.
        norm: The length of a vector that has many rows or a text.
        use_rows: Whether to use the training rows.
        text_weight: The weight of a label's text, relative to that of its rows.
    """
    was_training = encoder.training
    encoder.eval()
    has_rows = torch.from_numpy(dataset.label_counts[labels.start : labels.stop] > 0).to(weight.device) & use_rows
    for part, block in float_blocks(weight):
        weight[part] = block.mul_(torch.where(has_rows[part], 0.0, UNSEEN_NORM)[:, None])
    if use_rows:
        mean_length = _add_rows(weight, labels, encoder, dataset)
        for part, block in float_blocks(weight):
            scales = norm / (block.norm(dim=1) + PRIOR_ROWS * mean_length + 1e-12)
            weight[part] = block.mul_(torch.where(has_rows[part], scales, 1.0)[:, None])
    if dataset.label_features is not None and text_weight > 0:
        for rows, hidden in _encode(encoder, dataset.label_features, labels, weight):
            part = slice(int(rows[0]) - labels.start, int(rows[-1]) + 1 - labels.start)
            mixed = normalize(hidden).mul_(text_weight * norm).addcmul_(weight[part], has_rows[part, None])
            lengths = mixed.norm(dim=1, keepdim=True)
            weight[part] = mixed.mul_(norm / lengths.clamp(min=1e-12)).addcmul_(weight[part], lengths == 0)
    encoder.train(was_training)
