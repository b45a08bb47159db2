# The one-against-all logistic baseline.
_target_: topk_train.losses.BinaryCrossEntropy
name: bce
offset: auto # Added to every score; auto is the log-odds of an average label.
