# Retrieval with a known p, of any size; see docs/data.md.
_target_: topk_train.data.sets.synthetic.load_synthetic
batch_size: auto
num_labels: 5000
train_rows: 100000
val_rows: 2000
test_rows: 5000
dim: 64
concentration: 0.3 # Of p within a topic of 16 labels; higher is flatter.
skew: 0.5 # The exponent of the topics' power law.
