# python -m topk_train edit model_dir=RUN/model subset=NAME subset_file=FILE
defaults: [base, _self_]

model_dir: null # The `model` folder of a run.
output_dir: null # Where to write the changed model; null: in its place.

subset: null # A name under which to keep some labels, for only=NAME. A subset of that name is replaced.
subset_labels: null # A label or a [list,of,labels].
subset_file: null # A file with one label a line.
encoding: null # Of that file.
ignore_unknown: false # Pass over listed labels that the model lacks, instead of refusing them.
remove_subset: null
threshold: null # The model drops labels under this probability from now on; 0 removes its threshold.

device: cpu
verify: true # Compare every checksum first, since the changed model gets new ones.
allow_imports: [] # As for predict.
encoder: null
