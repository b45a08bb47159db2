# bag for text and sparse features, mlp or linear for dense ones, small_cnn for images.
kind: auto
dim: auto
dropout: auto
feature_dropout: auto
bias: auto
