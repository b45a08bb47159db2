# @package _global_
# A linear probe on CIFAR-100. The ImageNet features are cached, so later runs take seconds: good for comparing losses.
# Needs the hf extra. With noisy labels: data.label_noise=0.4.
defaults:
  - override /data: cifar100
  - override /model: torchvision_frozen
  - override /loss: lk
  - override /head: dense

data:
  batch_size: 256
model:
  name: resnet18
  pretrained: timm/resnet18.a1_in1k
  resize: 64
head:
  init: random
  init_norm: 0.1
optim:
  tables: { name: adagrad, lr: 0.3 }
trainer:
  max_epochs: 5
  check_val_every_n_epoch: 5

per_loss:
  cross_entropy:
    optim: { tables: { lr: 1.5 } }
