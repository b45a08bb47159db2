# python -m topk_train predict model_dir=RUN/model input=FILE
defaults: [base, model_input, _self_]

output_format: auto # jsonl, csv, tsv or parquet; auto: as the output's name says, or else jsonl
exact: false # Score every label, instead of using the index.
probabilities: false # Also give each label's calibrated probability of being true.
threshold: null # Drop labels whose probability is under this; null: the one that the model keeps, if any.
explain: false # Also give the reasons for each label.
allow_repeats: null # For a model of interactions: whether a row may get its own items; null: as in training.
variable_size: false # Answer with up to k labels by L4's link. For models trained with L4.

only: null # Rank just the labels of this subset, which the command `edit` has stored.
# Each is a label or a [list,of,labels]; or a file with one label a line.
exclude_labels: null
exclude_file: null
only_labels: null
only_file: null
ignore_unknown: false # Pass over listed labels that the model lacks, instead of refusing them.
