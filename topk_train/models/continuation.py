"""Continues a trained encoder on data that may have more features."""

import torch

from topk_train.models.encoder import Encoder, build_encoder

NEW_ROW_NORM = 0.5


@torch.no_grad()
def continued_encoder(trained: Encoder, num_features: int = 0) -> Encoder:
    """A trainable copy of `trained`; a table of features gets random rows for those that are new."""
    spec = trained.spec()
    if "num_features" in spec:
        spec["num_features"] = max(spec["num_features"], num_features)
    encoder, old = build_encoder(spec), trained.state_dict()
    for name, tensor in encoder.state_dict().items():
        if tensor.shape != old[name].shape:
            tensor[len(old[name]) :].normal_(std=NEW_ROW_NORM / tensor.shape[1] ** 0.5)
            tensor = tensor[: len(old[name])]
        tensor.copy_(old[name])
    return encoder
