"""`TopKClassifier`: training and prediction behind scikit-learn's interface."""

from topk_train.estimator.classifier import TopKClassifier

__all__ = ["TopKClassifier"]
