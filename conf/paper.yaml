# python -m topk_train paper: redraws the paper's pictures and runs two studies on known p. See docs/research/paper.md.
defaults:
  - base
  - _self_

output_dir: outputs/paper
seed: 0 # A part with several seeds uses seed, seed + 1, …
parts: [table1, figure1, figure2, weak_spot, sample_size]

protocol: # The paper's training protocol, which figure2 and weak_spot follow.
  train_rows: 10000
  test_rows: 1000
  epochs: 200
  batch_size: 250 # The paper does not give it.
  learning_rate: 0.01

figure1:
  alphas: [0.125, 0.25, 0.5, 1, 2, 4, 8]
  draws: 200000 # For each alpha. The paper draws 1000.

figure2:
  alphas: [0.25, 1, 4, 16, 64, 256, 1024, 4096]
  losses: [l2, l3, l4, lk, lk_smooth, cross_entropy]
  seeds: 10

weak_spot: # Changes one thing at a time where Lk loses in Figure 2.
  alpha: 1
  losses: [lk, l4, cross_entropy]
  seeds: 5
  learning_rates: [0.001, 0.1, 1]
  score_scales: [0.1, 10]
  hidden_units: 32

sample_size: # Top-k regret against training rows, and against surrogate regret.
  alphas: [1, 64]
  losses: [l2, l3, l4, lk, lk_smooth, lk_sparse, lk_ranked, cross_entropy, bce]
  seeds: 5
  train_rows: [250, 1000, 4000, 16000, 64000]
  held_out_rows: 2000 # For validation, and as many again for the test.
  steps: 1000
  batch_size: 250
  learning_rates: [0.003, 0.03, 0.3]
  hidden_units: 32
