# Training. An `auto` follows from the data and the loss; each run's config.yaml shows what it became.
defaults:
  - base
  - _self_
  - data: synthetic
  - model: auto
  - loss: auto
  - head: auto
  - optim: default
  - strategy: auto
  - logger: csv
  - callbacks: default
  - experiment: null

k: 5 # How many labels are shown.
seed: 0
output_dir: auto
device: auto # cpu or cuda
resume: null # auto, or a checkpoint or run folder
init_from: null # A saved model to continue, on data that may have new labels.
add_labels: [] # With init_from: labels to add by their names alone.
retire_labels: [] # With init_from: labels to take out for good.
label_reduction: mean # Over a row's true labels: mean aims at recall@k, sum at precision@k.
rare_label_power: 0.0 # Above 0, rare labels weigh more: PSP@k rises and P@k falls. 1 is inverse propensity.
effort: normal # quick or thorough: how much time the automatic settings may spend.
rerank: auto # A second stage, where held-out rows show that it helps; none or always. It keeps the training rows' features.
rerank_encoder: null # A pretrained sentence encoder, by name or folder, with which it also compares texts and label names.
table_bits: auto # Bits an entry in the saved tables: 32 (float32), 8, or 4 for features with 8 for labels; auto: by their size.

trainer:
  devices: 1 # Per node.
  num_nodes: 1
  timeout_minutes: 30 # How long a rank waits for a silent one.
  threads: auto # Per device.
  precision: 32-true # 64-true, bf16-mixed or 16-mixed
  table_dtype: float32 # bfloat16 halves the memory of label vectors and feature embeddings.
  tf32: true # Whether a GPU may use TF32 for float32 products.
  kernels: auto # torch, numba or triton
  max_epochs: auto # May be a fraction.
  max_steps: null
  check_val_every_n_epoch: auto # May be a fraction.
  accumulate_grad_batches: 1
  gradient_clip_val: null
  log_every_n_steps: 50
  enable_progress_bar: true

checkpoint:
  monitor: auto # Picks the best checkpoint: val/regret where p is known, or else val/r@k.
  patience: 5 # Validations without a new best before stopping; null never stops early.
  every_minutes: 15 # Besides the checkpoint at each validation.
  every_n_steps: null

hydra:
  sweep:
    dir: ${sweep_folder:${output_dir},${now:%Y-%m-%d_%H-%M-%S_%f}}

per_loss: {} # An experiment's settings for single losses; see docs/training.md.
