# The learning rates, and the starting scale of the scores, which matters since Lk's margin is fixed.
# Add your data to `command`, then: wandb sweep conf/sweeps/learning_rate.yaml
name: learning_rate
program: topk_train
command: ["${env}", "${interpreter}", -m, "${program}", logger=wandb, logger.log_model=false, "${args_no_hyphens}"]
metric: { name: val/r@k, goal: maximize }
method: bayes
run_cap: 40
early_terminate: { type: hyperband, min_iter: 2, eta: 2 } # Counted in validations.
parameters:
  optim.tables.lr: { distribution: log_uniform_values, min: 0.003, max: 0.3 }
  optim.dense.lr: { distribution: log_uniform_values, min: 0.0001, max: 0.01 }
  head.init_norm: { distribution: log_uniform_values, min: 0.1, max: 3.0 }
