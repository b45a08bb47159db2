# @package _global_
# From a WordNet gloss to its hypernym, among 20,472: frozen MiniLM vectors, a bag of words, and label texts.
# Needs the hf extra. Only the first run embeds the texts.
defaults:
  - override /data: wordnet_plain
  - override /model: hf_frozen
  - override /loss: lk
  - override /head: fused

rerank: none # The experiment measures the loss alone.
data:
  task: hypernym
  use_label_texts: true
  batch_size: 256
model:
  name: sentence-transformers/all-MiniLM-L6-v2
head:
  init: mean
  init_norm: 1.0
  label_text_weight: 0.4
optim:
  tables: { lr: 0.003 }
  dense: { lr: 0.0001 }
trainer:
  max_epochs: 2
