# WordNet as plain words, for experiments that measure a loss alone.
defaults:
  - wordnet
  - _self_

word_pieces: false
fold_marks: false
mend_typos: false
start_weight: 0
