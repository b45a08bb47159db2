# Your own files. docs/data.md describes the formats and every option.
_target_: topk_train.data.files.load_files
batch_size: auto

# Each is a path, a glob, a list, or a folder of documents.
train: null
val: null  # null: rows are set aside from train
test: null
# For inputs that hold no labels (npz, npy, plain text): the files of their labels.
train_labels: null
val_labels: null
test_labels: null
label_names: null  # a file with the name of label 0, 1, …, or with id<tab>name
label_texts: null  # a file with a text for each label

# Reading. null: found from the content, or by the usual names.
format: auto  # csv, tsv, jsonl, json, parquet, xlsx, arff, folder, fasttext, xmc, libsvm, pecos, npz, npy, text
encoding: null
delimiter: null
quoting: auto  # csv: a cell may stand in quotes; none: a quote is text like any other
column_names: null  # for a table with no header, such as labels,text
text_columns: null
category_columns: null  # each value is a feature
number_columns: null  # of any scale; values may be missing
dense_columns: null  # numbers that form one dense vector, with no other input
other_columns: auto  # infer: use them all, each by its values; ignore; auto: infer if there is no text
label_column: null
label_columns: null  # instead, a column of 0 and 1 for each label
id_column: null
label_separator: null  # none keeps a cell whole
label_prefix: null  # null: __label__
index_base: null  # the first feature id; null: 0
check_labels: true  # false: labels that look misread get a warning, and are not refused

# Validation.
val_fraction: 0.05
val_max_rows: 2000
val_file_max_rows: null  # caps the rows taken from a val file
split_seed: 0
group_column: null  # rows that share its value stay on one side
time_column: null  # the latest rows validate

# Features of text.
word_pairs: false
min_count: 1
max_features: 1000000
word_pieces: auto  # character n-grams; auto: when many words are rare
fold_marks: auto  # café is cafe; auto: true
mend_typos: auto  # an unknown word is read as a known one that is one edit away; auto: true
start_weight: auto  # how many more times a text's first word counts; auto: 3
# Sparse features.
idf: auto  # auto: when the values are counts
normalize: true
renumber_ids: auto  # only ids in use get a feature; auto: when most are not in use, as with hashed ids

cache: true
