# @package _global_
# From a WordNet gloss to the synsets that it points to: 113,595 labels, on the exact fused head.
# 20,472 labels: data.task=hypernym. Several times faster: head=shortlist.
defaults:
  - override /data: wordnet_plain
  - override /model: bag
  - override /loss: lk
  - override /head: fused

rerank: none # The experiment measures the loss alone.
model:
  dim: 384
  bias: false
trainer:
  max_epochs: 4
  check_val_every_n_epoch: 2
