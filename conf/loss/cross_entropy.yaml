# The softmax baseline.
_target_: topk_train.losses.CrossEntropy
name: cross_entropy
