# The paper's loss: consistent for top-k, with a sparse gradient.
_target_: topk_train.losses.Lk
name: lk
k: ${k}
