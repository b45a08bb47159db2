# Shared by predict and evaluate.
model_dir: null # The `model` folder of a run.
input: null # A path, a glob, a list of them, a folder of documents, or - for standard input.
output: null # null: standard output
overwrite: false # Also replace an output file that topk_train did not write.
k: null # null: the k that the model was trained for
device: auto # cpu, cuda, cuda:1, …
verify: false # Also compare the checksums of files over 512 MiB.
allow_imports: [] # For a model with your own encoder: the packages that it may be imported from, or true for any.
encoder: null # Instead, a function of no arguments that makes that encoder, as my_package.make_encoder.

# Reading; see docs/data.md. null: as in training, or else from the content.
format: auto
encoding: null
delimiter: null
quoting: auto
column_names: null
text_columns: null
id_column: null
label_column: null
label_columns: null
label_separator: null
label_prefix: null
index_base: null
