# An earlier top-k hinge, which is not consistent for every distribution.
_target_: topk_train.losses.L4
name: l4
k: ${k}
