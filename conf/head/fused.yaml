# Exact, and streams the labels in tiles: no batch × labels tensor.
defaults:
  - dense
  - _self_

name: fused
