# A linear model on dense features.
kind: mlp
depth: 0
dropout: 0.0
bias: true
