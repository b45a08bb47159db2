# Takes the options of training, so that one line both prepares a job and runs it.
defaults:
  - config
  - _self_
