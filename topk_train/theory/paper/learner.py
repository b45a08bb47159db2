"""Trains many tiny models as one array: a model for each learning rate and data set, with Adam."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from topk_train.errors import DivergenceError
from topk_train.theory.paper.gradients import score_gradient
from topk_train.theory.paper.samples import Samples
from topk_train.theory.paper.settings import NUM_LABELS, K

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # torch.optim.Adam's defaults.


def to_one_hot(labels: np.ndarray) -> np.ndarray:
    """From (sets, rows) to (labels, 1, sets, rows), the layout of a learner's scores."""
    return (labels == np.arange(NUM_LABELS, dtype=labels.dtype)[:, None, None, None]).astype(np.float32)


def shuffled_batches(data: Samples, batch_size: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Features and one-hot labels, epoch after epoch without end. An epoch's last batch may be short."""
    rng, labels = np.random.default_rng(seed), data.labels.astype(np.int8)
    while True:
        order = rng.permutation(labels.shape[1])
        features, shuffled = data.features.take(order, axis=-1), labels.take(order, axis=-1)
        for start in range(0, len(order), batch_size):
            rows = slice(start, start + batch_size)
            yield features[..., rows], to_one_hot(shuffled[:, rows])


def _initial_layers(widths: Sequence[int], seed: int) -> list[np.ndarray]:
    """Each layer's weight, then its bias, drawn as torch.nn.Linear draws them."""
    rng = np.random.default_rng(seed)
    return [
        rng.uniform(-1, 1, size=(outputs, columns)) / np.sqrt(inputs)
        for inputs, outputs in pairwise(widths)
        for columns in (inputs, 1)
    ]


class Learner:
    """Linear models, or with `hidden_units` one-hidden-layer ReLU networks. `seeds` has an entry per data set.

    The loss is `loss_scale` times the surrogate of `score_scale` times the model's output.
    """

    def __init__(
        self,
        loss: str,
        learning_rates: Sequence[float],
        seeds: Sequence[int],
        hidden_units: int = 0,
        score_scale: float = 1.0,
        loss_scale: float = 1.0,
    ) -> None:
        self.loss, self.score_scale, self.loss_scale = loss, score_scale, loss_scale
        self.rates = np.array(learning_rates, dtype=np.float32)[:, None, None, None]
        widths = [NUM_LABELS, hidden_units, NUM_LABELS] if hidden_units else [NUM_LABELS, NUM_LABELS]
        by_layer = zip(*(_initial_layers(widths, seed) for seed in seeds), strict=True)
        # Each has shape (rates, sets, outputs, inputs).
        self.parameters = [np.array([layer] * len(learning_rates), dtype=np.float32) for layer in by_layer]
        self._moments = [np.zeros((2, *parameter.shape), dtype=np.float32) for parameter in self.parameters]
        self._steps = 0

    def _forward(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last layer's input, and the scores as (labels, rates, sets, rows)."""
        *first_layer, weight, bias = self.parameters
        hidden = features
        if first_layer:
            hidden = first_layer[0] @ features
            hidden += first_layer[1]
            np.maximum(hidden, 0, out=hidden)
        scores = (weight * self.score_scale) @ hidden
        scores += bias * self.score_scale
        return hidden, np.ascontiguousarray(scores.transpose(2, 0, 1, 3))

    def scores(self, data: Samples) -> np.ndarray:
        """Return every model's scores on its data set, shape (rates, sets, rows, labels)."""
        scores = np.moveaxis(self._forward(data.features)[1], 0, -1)
        if not np.isfinite(scores).all():
            raise DivergenceError(f"training with {self.loss} diverged; lower the learning rate or the score scale")
        return scores

    def gradients(self, features: np.ndarray, one_hot: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each row's gradient in its scores, and the gradient of the mean loss in each parameter."""
        hidden, scores = self._forward(features)
        by_score = score_gradient(self.loss, scores, one_hot, K).transpose(1, 2, 0, 3)
        ones = np.ones((features.shape[-1], 1), dtype=np.float32)
        sums = [by_score @ hidden.mT, by_score @ ones]
        if len(self.parameters) > 2:
            by_hidden = self.parameters[2].mT @ by_score
            by_hidden *= hidden > 0
            sums = [by_hidden @ features.mT, by_hidden @ ones, *sums]
        return by_score, [total * (self.loss_scale * self.score_scale / len(ones)) for total in sums]

    def step(self, features: np.ndarray, one_hot: np.ndarray, rate_factor: float = 1.0) -> None:
        """Take one Adam step on a batch, with the learning rates times `rate_factor`."""
        self._steps += 1
        rates = self.rates * (rate_factor / (1 - BETA1**self._steps))
        _, gradients = self.gradients(features, one_hot)
        for parameter, gradient, (mean, square) in zip(self.parameters, gradients, self._moments, strict=True):
            mean += (1 - BETA1) * (gradient - mean)
            square += (1 - BETA2) * (gradient * gradient - square)
            parameter -= rates * mean / (np.sqrt(square / (1 - BETA2**self._steps)) + EPSILON)
