# Lk smoothed by entropy: consistent, with a dense gradient.
_target_: topk_train.losses.EntropyLk
name: lk_smooth
k: ${k}
smoothing: 1.0
