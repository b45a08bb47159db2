# metrics.csv in the folder of the run.
_target_: topk_train.training.loggers.csv_loggers
