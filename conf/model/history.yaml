# For data=interactions: a bag of the history's items, whose embeddings share in their label vectors.
kind: history
dim: auto
dropout: auto
label_share: 4.0 # An item's embedding is its own vector plus so many times its label vector.
