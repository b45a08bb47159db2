# Every loss at every k. Recall rises with k, so compare runs of equal k only.
# Add your data to `command`, then: wandb sweep conf/sweeps/loss_k.yaml
name: loss_k
program: topk_train
command: ["${env}", "${interpreter}", -m, "${program}", logger=wandb, logger.log_model=false, "${args_no_hyphens}"]
metric: { name: val/r@k, goal: maximize }
method: grid
parameters:
  loss: { values: [lk, lk_smooth, lk_sparse, lk_ranked, l2, l3, l4, cross_entropy, bce] }
  k: { values: [1, 3, 5, 10] }
