# Shared by every command: Hydra writes no files, keeps the working folder and leaves logging alone.
defaults:
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
    name: topk_train
  help:
    template: |
      usage: python -m topk_train [train|prepare|evaluate|predict|edit|serve|compare|paper] [key=value ...]

      == Groups (choose with group=name) ==

      $APP_CONFIG_GROUPS
      == Options of this command (set with key=value) ==

      $CONFIG
