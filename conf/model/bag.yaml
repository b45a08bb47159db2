# The weighted sum of a row's word or feature embeddings.
kind: bag
dim: auto
dropout: auto # Of the sum's entries.
feature_dropout: auto # Of whole features.
rectify: auto # Half of the sum passes a ReLU, so that features interact.
bias: auto # Labels get a bias, and a row with no known feature gets the commonest ones.
