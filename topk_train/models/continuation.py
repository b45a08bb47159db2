"""Continues a trained encoder on data that may have more features."""

import copy
from typing import Any

import torch

from topk_train.errors import UserError
from topk_train.models.encoder import Encoder, build_encoder

NEW_ROW_NORM = 0.5


@torch.no_grad()
def continued_encoder(trained: Encoder, num_features: int = 0, **changes: Any) -> Encoder:
    """Return a trainable copy of `trained`.

    Args:
        trained: The encoder of a saved model.
        num_features: The feature count of the new data. A table of features gets random rows for the new ones.
        changes: New values for options that no weight depends on, such as `dropout`.
    """
    spec = trained.spec() | changes
    if trained.kind == "external":
        if num_features > spec["num_features"]:
            raise UserError(
                f"init_from: the data has {num_features:,} features, and your own encoder cannot grow past its "
                f"{spec['num_features']:,}; for text, set data.max_features={spec['num_features']}"
            )
        return copy.deepcopy(trained).train()
    if "num_features" in spec:
        spec["num_features"] = max(spec["num_features"], num_features)
    encoder, old = build_encoder(spec), trained.state_dict()
    for name, tensor in encoder.state_dict().items():
        if tensor.shape != old[name].shape:
            tensor[len(old[name]) :].normal_(std=NEW_ROW_NORM / tensor.shape[1] ** 0.5)
            tensor = tensor[: len(old[name])]
        tensor.copy_(old[name])
    return encoder
