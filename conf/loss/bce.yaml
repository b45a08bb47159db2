# The one-against-all logistic baseline.
_target_: topk_train.losses.BinaryCrossEntropy
name: bce
