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
word_pieces: auto  # character n-grams; auto: when many words are rare
fold_marks: auto  # café is cafe; auto: true
mend_typos: auto  # an unknown word is read as a known one that is one edit away; auto: true
start_weight: auto  # how many more times a text's first word counts; auto: 3

cache: true
