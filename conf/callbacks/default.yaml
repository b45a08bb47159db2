ranking:
  _target_: topk_train.training.callbacks.ranking.RankingCallback
  ks: [1, 3, 5, 10] # The run's own k is always added.
  propensity_a: 0.55
  propensity_b: 1.5
regret: # Acts on data with a known p.
  _target_: topk_train.training.callbacks.regret.RegretCallback
retrieval: # The index that is saved with the model.
  _target_: topk_train.training.callbacks.retrieval.RetrievalCallback
  kind: auto # exact or ivfpq
  recall_target: 0.99
  rows: 2000 # Rows on which it is measured.
  every_validation: false
