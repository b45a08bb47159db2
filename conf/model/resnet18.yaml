# ResNet-18 from scratch, as it is usually adapted to 32-pixel images.
defaults:
  - torchvision
  - _self_

name: resnet18
small_stem: true
