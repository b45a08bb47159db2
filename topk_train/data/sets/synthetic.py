"""A retrieval set of any size whose true label distribution is known."""

import numpy as np
from scipy import sparse

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.errors import UserError
from topk_train.ragged import Ragged

TOPIC_LABELS = 16
AREA_TOPICS = 32
CODES = 2**14  # Directions are drawn from a codebook, so that no labels × dim array is ever built.
CHUNK_ROWS = 2**16


def draw_labels(p: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Draw one column index for each row of `p`, with the probabilities in that row."""
    cumulative = p.cumsum(axis=1)
    return (cumulative < generator.random((len(p), 1)) * cumulative[:, -1:]).sum(axis=1)


class _Topics:
    """The labels of each topic, how often it is picked, and the directions that make up an input."""

    def __init__(self, num_labels: int, dim: int, concentration: float, skew: float, seed: int) -> None:
        generator = np.random.default_rng([seed, 0])
        self.concentration = concentration
        self.codebook = generator.standard_normal((CODES, dim), np.float32) / np.float32(dim**0.5)
        topics = -(-num_labels // TOPIC_LABELS)
        # Shuffled, so that ids say nothing of topics; -1 fills the last topic.
        self.labels = np.full((topics, TOPIC_LABELS), -1, np.int32)
        self.labels.ravel()[:num_labels] = generator.permutation(num_labels)
        self.label_codes = generator.integers(CODES, size=self.labels.shape, dtype=np.int32)
        area_codes = generator.integers(CODES, size=topics)[np.arange(topics) // AREA_TOPICS]
        self.topic_codes = np.stack([area_codes, generator.integers(CODES, size=topics)], axis=1)
        popularity = generator.permutation(np.arange(1, topics + 1)) ** -float(skew)
        self.popularity = popularity / popularity.sum()

    def draw(self, rows: int, generator: np.random.Generator, keep_p: bool) -> Split:
        inputs, truth = np.empty((rows, self.codebook.shape[1]), np.float32), np.empty((rows, 1), np.int32)
        all_topics, all_p = generator.choice(len(self.labels), rows, p=self.popularity), []
        for start in range(0, rows, CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            topics = all_topics[chunk]
            labels = self.labels[topics]
            p = (generator.standard_gamma(self.concentration, labels.shape, np.float32) + 1e-20) * (labels >= 0)
            p /= p.sum(axis=1, keepdims=True)
            truth[chunk, 0] = labels[np.arange(len(p)), draw_labels(p, generator)]
            codes = np.hstack([self.topic_codes[topics], self.label_codes[topics]])
            mix = Ragged.from_matrix(codes, np.hstack([np.full((len(p), 2), 0.35), p]))
            inputs[chunk] = sparse.csr_array((mix.values, mix.ids, mix.offsets), (len(p), CODES)) @ self.codebook
            if keep_p:
                all_p.append(p)
        known = None
        if keep_p:
            labels = self.labels[all_topics]
            offsets = np.concatenate([[0], (labels >= 0).sum(axis=1).cumsum()])
            known = Ragged(offsets, labels[labels >= 0], np.concatenate(all_p)[labels >= 0])
        return Split(Features(dense=inputs), Ragged.from_matrix(truth), known)


def load_synthetic(
    num_labels: int = 5000,
    train_rows: int = 100_000,
    val_rows: int = 2000,
    test_rows: int = 5000,
    dim: int = 64,
    concentration: float = 0.3,
    skew: float = 0.5,
    *,
    seed: int = 0,
) -> Dataset:
    """Generate dense rows whose true label distribution p is known.

    Labels form topics of 16, and topics form areas. A row picks a topic, and a p over its labels. Its input is the
    sum of the area's and the topic's directions and the p-weighted directions of the labels, so the input determines
    p. Its label is drawn from p.

    Args:
        num_labels: At least 2.
        train_rows: The number of training rows.
        val_rows: The number of validation rows.
        test_rows: The number of test rows.
        dim: The width of an input.
        concentration: p is drawn from Dirichlet(concentration). A smaller value puts p on fewer labels.
        skew: The exponent of the power law by which topics are picked.
        seed: Seeds the topics and the rows.

    Example:
        >>> load_synthetic(num_labels=32, train_rows=100, dim=8).train.features.dense.shape
        (100, 8)
    """
    if min(num_labels - 1, train_rows, val_rows, test_rows, dim) < 1 or concentration <= 0:
        raise UserError("synthetic data needs at least 2 labels, and rows, dim and concentration above 0")
    topics = _Topics(num_labels, dim, concentration, skew, seed)
    train, val, test = (
        topics.draw(rows, np.random.default_rng([seed, part]), keep_p=part > 1)
        for part, rows in enumerate((train_rows, val_rows, test_rows), 1)
    )
    fingerprint = f"synthetic-1 {num_labels} {train_rows} {val_rows} {dim} {concentration} {skew} {seed}"
    return Dataset("dense", train, val, test, num_labels, dim, DenseFeaturizer(dim), fingerprint)
