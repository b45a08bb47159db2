# Every rank holds the encoder, and a share of the label vectors with their optimiser state.
name: sharded
