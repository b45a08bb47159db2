# An earlier top-k hinge, which is not consistent for every distribution.
_target_: topk_train.losses.L2
name: l2
k: ${k}
