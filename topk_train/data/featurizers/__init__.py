"""One featuriser per module; see `topk_train.data.featurizers.base`."""
