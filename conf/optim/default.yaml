schedule: linear # Or cosine, which also falls to 0, or constant.
warmup: auto # The share of steps over which the rates rise.
tables: # Label vectors and feature embeddings; only touched rows are updated.
  name: auto # adagrad, with one accumulator a row; or sgd, or adam.
  lr: auto
  feature_lr_ratio: auto # The feature embeddings' rate, relative to lr.
  damping: auto # Adagrad treats each row as if it had been pulled by this many examples already.
  weight_decay: 0.0
dense: # The encoder's other parameters.
  name: auto # adamw, sgd or muon.
  lr: auto
  weight_decay: 0.0
  momentum: 0.9
  vector_lr: 0.01 # For muon: the rate of biases and gains.
