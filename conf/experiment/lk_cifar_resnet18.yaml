# @package _global_
# The long recipe, for a GPU: ResNet-18 from scratch, with the settings usual for cross-entropy. Not tuned.
defaults:
  - override /data: cifar100
  - override /model: resnet18
  - override /loss: lk
  - override /head: dense

data:
  batch_size: 128
head:
  init: random
  init_norm: 0.5
optim:
  schedule: cosine
  warmup: 0.025
  tables: { name: adam, lr: 0.001 }
  dense: { name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 0.0005 }
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 5
checkpoint:
  patience: null # Most of the gain comes as the rate falls.
