"""Metrics of top-k predictions. They are kept as sums, which add up across batches and ranks, until the end."""

from topk_train.metrics.hits import drop_pairs, find_hits
from topk_train.metrics.per_label import LabelMetrics
from topk_train.metrics.ranking import RankingMetrics, propensity_weights

__all__ = ["LabelMetrics", "RankingMetrics", "drop_pairs", "find_hits", "propensity_weights"]
