# python -m topk_train predict model_dir=RUN/model input=FILE
defaults: [base, model_input, _self_]

output_format: auto # jsonl, csv, tsv or parquet; auto: as the output's name says, or else jsonl
exact: false # Score every label, instead of using the index.
probabilities: false # Also give each label's calibrated probability of being true.
threshold: null # Drop labels whose probability is under this.
variable_size: false # Answer with up to k labels by L4's link. For models trained with L4.

# Each is a label or a [list,of,labels]; or a file with one label a line.
exclude_labels: null
exclude_file: null
only_labels: null
only_file: null
ignore_unknown: false # Pass over listed labels that the model lacks, instead of refusing them.
