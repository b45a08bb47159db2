# python -m topk_train evaluate model_dir=RUN/model input=FILE
defaults: [base, model_input, _self_]

ks: [1, 3, 5, 10] # Cut-offs to report besides k.
exact: true # false: rank through the index, as predict and serve do.
propensity_a: 0.55
propensity_b: 1.5
filter_file: null # Lines of `row label`, both numbers from 0: pairs to take out of the rankings.
per_label_file: null # Write each label's results to this .csv, .tsv or .parquet file.
precision: null # Find the lowest threshold at which the top k labels reach this precision, such as 0.6.
keep_threshold: false # Store that threshold in the model; without a precision, the one with the best F1.
curve_file: null # Write precision against recall to this .svg drawing, or to a .csv, .tsv or .parquet table.
only: null # Rank and count just the labels of this subset.
allow_repeats: null # For a model of interactions: whether a row may get its own items; null: as in training.
labels_file: null # The rows' labels, where the input holds none (npz, npy, plain text).
label_names: null # A file with the name of label 0, 1, …; null: as in training.
