# Tunes several losses alike on validation rows, then tests each with several seeds. See docs/research/which-loss.md.
# Every option of training applies too. Losses are tuned and judged by checkpoint.monitor.
defaults:
  - config
  - _self_

losses: [lk, lk_ranked, cross_entropy]
baseline: auto # Differences are taken from this loss: cross_entropy if it is compared, or else the first.
trials: 8 # Tuning runs for each loss; 1 keeps its defaults.
seeds: 3 # Runs of each loss's best setting, from `seed` up.

# One step along an axis multiplies its keys by `factor`. A key that you set yourself is held; null drops an axis.
search:
  rate: { keys: [optim.tables.lr, optim.dense.lr], factor: 2.5 }
  scale: { keys: [head.init_norm], factor: 3.0 }
  smoothing: { keys: [loss.smoothing], factor: 3.0 }

loss: # An option that you set here goes to the losses that have it.
  smoothing: auto
  top1_weight: auto
  rank_weights: auto
