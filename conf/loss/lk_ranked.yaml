# Lk for top-1 and top-k at once, so that the order within the top k counts.
_target_: topk_train.losses.ranked_lk
name: lk_ranked
k: ${k}
top1_weight: 0.5
rank_weights: null # Or one weight for each of top-1 … top-k.
