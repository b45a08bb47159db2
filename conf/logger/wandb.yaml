# A Weights & Biases run, as well as metrics.csv; see docs/training.md.
_target_: topk_train.training.wandb_logger.wandb_loggers
project: null # $WANDB_PROJECT, or else topk_train.
entity: null
name: null
group: null
tags: null
mode: auto # Online if that works, or else offline. Or online, offline, disabled.
log_model: true # Upload the saved model as an artifact.
finish_minutes: 30 # The longest wait for uploads at the end.
