# @package _global_
# Does consistency show? Every p here lies outside the regions where L2, L3 and L4 are consistent.
# Compare: python -m topk_train experiment=lk_dirichlet loss=l4
defaults:
  - override /data: dirichlet
  - override /model: mlp
  - override /loss: lk

k: 3
data:
  setting: symmetric
  alpha: 6.0
  outside: [l2, l3, l4]
  train_rows: 200000
  val_rows: 10000
  test_rows: 20000
  batch_size: 1024
model:
  width: 64
trainer:
  max_epochs: 6
