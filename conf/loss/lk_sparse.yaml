# Lk smoothed by a quadratic: consistent, and still sparse.
_target_: topk_train.losses.QuadraticLk
name: lk_sparse
k: ${k}
smoothing: 1.0
