"""The vectors of labels that have a text and no training row."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from topk_train.data.features import Features
from topk_train.models.encoders.bag import BagEncoder
from topk_train.models.inputs import to_inputs

LABELS_PER_PASS = 4096


@torch.no_grad()
def renew_unseen_labels(weight: Tensor, labels: range, *, encoder: BagEncoder, label_features: Features) -> None:
    """Turn each such label, in place, towards its text as the trained encoder reads it. Its length and bias stay.

    The label started along its text, but training has since moved the vectors of the text's words, and no row has
    pulled the label after them.

    Args:
        weight: The vectors of `labels`, shape (labels, dim).
        labels: The ids that `weight` holds.
        encoder: A bag with a bias, so that the last column of `weight` is each label's share of the training rows.
        label_features: The texts of all labels.
    """
    was_training = encoder.training
    encoder.eval()
    unseen = np.flatnonzero((weight[:, -1] == 0).cpu().numpy())
    for start in range(0, len(unseen), LABELS_PER_PASS):
        places = unseen[start : start + LABELS_PER_PASS]
        texts = to_inputs(label_features.take(labels.start + places), encoder.features.weight.device)
        directions, old = normalize(encoder(texts)[:, :-2]).to(weight), weight[places, :-2]
        has_words = directions.any(dim=1, keepdim=True)
        weight[places, :-2] = torch.where(has_words, directions * old.norm(dim=1, keepdim=True), old)
    encoder.train(was_training)
