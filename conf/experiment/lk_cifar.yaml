# @package _global_
# Plain Lk on CIFAR-100, from scratch, in minutes on a CPU. Baseline: loss=cross_entropy.
defaults:
  - override /data: cifar100
  - override /model: small_cnn
  - override /loss: lk
  - override /head: dense

data:
  batch_size: 128
head:
  init: random
  init_norm: 0.1
optim:
  warmup: 0.05
  tables: { name: adam, lr: 0.003 }
  dense: { name: muon, lr: 0.06, vector_lr: 0.01, momentum: 0.85, weight_decay: 0.03 }
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 2

per_loss:
  cross_entropy:
    model: { scale: 1.0 }
