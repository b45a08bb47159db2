# WordNet 3.0 as large-label retrieval: a synset's lemmas and gloss are the text, and other synsets are its labels.
_target_: topk_train.data.sets.wordnet.load_wordnet
batch_size: auto

task: related  # related: 113,595 labels; hypernym: 20,472
root: null  # a WordNet folder; null: the system's, or else a download
use_label_texts: false  # for task=hypernym only

val_fraction: 0.05
val_max_rows: 2000
split_seed: 0

word_pairs: false
min_count: 1
max_features: 1000000

cache: true
