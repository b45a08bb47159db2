# The smoother of Lk and its strength, with the learning rate.
# Add your data to `command`, then: wandb sweep conf/sweeps/smoothing.yaml
name: smoothing
program: topk_train
command: ["${env}", "${interpreter}", -m, "${program}", logger=wandb, logger.log_model=false, "${args_no_hyphens}"]
metric: { name: val/r@k, goal: maximize }
method: bayes
run_cap: 40
early_terminate: { type: hyperband, min_iter: 2, eta: 2 } # Counted in validations.
parameters:
  loss: { values: [lk_smooth, lk_sparse] }
  loss.smoothing: { distribution: log_uniform_values, min: 0.01, max: 3.0 }
  optim.tables.lr: { distribution: log_uniform_values, min: 0.003, max: 0.3 }
