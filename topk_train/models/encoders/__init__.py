"""One encoder per module; see `topk_train.models.encoder`."""
