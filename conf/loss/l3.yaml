# An earlier top-k hinge, which is not consistent for every distribution.
_target_: topk_train.losses.L3
name: l3
k: ${k}
