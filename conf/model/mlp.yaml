# A small network on dense features.
kind: mlp
depth: 2
width: 128
dropout: 0.0
bias: true
