"""`TopKClassifier`, a scikit-learn classifier that trains with `fit` and answers through a `Predictor`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from topk_train.data.assembly import ModelStart
from topk_train.data.dataset import Dataset
from topk_train.data.in_memory import Labels, from_arrays, known_labels
from topk_train.errors import UserError
from topk_train.estimator import small_data
from topk_train.estimator.targets import TargetFormat, read_targets, stack_indicator_rows
from topk_train.inference.predictor import Prediction, Predictor
from topk_train.training.config import DataConfig, TrainConfig
from topk_train.training.continuation import data_start, model_start

OPTION_PREFIX = "options__"
LIKELY = 0.5  # Naming just the labels that are likelier than not makes the fewest wrong decisions.
MAX_DECISION_SCORES = 2**28  # 1 GiB of float32.


class TopKClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that is trained to have the true labels among its best k, for up to millions of labels.

    It writes no file unless `options` sets `output_dir`, and leaves the process's seeds, threads, logging and signal
    handlers as they were.

    Args:
        k: How many labels are shown. With k labels or fewer in all, it is lowered to one less than their number.
        seed: Seeds the first weights and the order of the rows.
        label_texts: A description of each label, as a dict or Series from label to text, or in the order of a 0/1
            matrix's columns. A label with a text needs no row.
        options: Any other config keys, such as `{"model.dim": 256, "loss": "lk"}`. To search over one, name it as
            `options__model.dim` in a parameter grid.
        encoder: Your own `nn.Module`, in place of the built-in models. A copy of it is trained.

    Attributes:
        classes_: The labels in your own values: sorted, or in the order of a 0/1 matrix's columns.
        k_: The k that was trained for, which `predict_topk` and `score` use.
        metrics_: The run's figures on its validation rows, keyed as in `metrics.json`.
        history_: The loss curve and the validations.
        config_: The settings, with the value of every `auto`.
        predictor_: The trained model.
        n_features_in_: The number of columns of `X`, if it had columns.
        feature_names_in_: Their names, if `X` was a DataFrame with string names.

    Example:
        >>> texts, labels = ["green tea", "black ink", "oak desk"] * 8, ["drink", "pen", "wood"] * 8
        >>> model = TopKClassifier(k=2, options={"model.dim": 16}).fit(texts, labels)
        >>> model.predict(["a cup of tea"]).tolist()
        ['drink']
        >>> len(model.predict_topk(["a cup of tea"])[0].labels), model.score(texts, labels)
        (2, 1.0)
    """

    predictor_: Predictor
    _targets: TargetFormat

    def __init__(
        self,
        k: int = 5,
        seed: int = 0,
        label_texts: Any = None,
        options: Mapping[str, Any] | None = None,
        encoder: nn.Module | None = None,
    ) -> None:
        self.k = k
        self.seed = seed
        self.label_texts = label_texts
        self.options = options
        self.encoder = encoder

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `options__model.dim` or `options__model__dim` sets one key, and keeps the other options."""
        super().set_params(**{name: value for name, value in params.items() if not name.startswith(OPTION_PREFIX)})
        for name, value in params.items():
            if name.startswith(OPTION_PREFIX):
                key = name.removeprefix(OPTION_PREFIX).replace("__", ".")
                self.options = {**(self.options or {}), key: value}  # A new dict, since the old one is the caller's.
        return self

    def fit(self, X: Any, y: Any, *, validation: tuple[Any, Any] | None = None) -> Self:
        """Train a new model.

        Args:
            X: Texts, a 2-D array, a scipy matrix, or a DataFrame that may mix text, category and number columns.
            y: A label for each row, a list of labels for each row, or a 0/1 matrix (array, scipy or DataFrame).
            validation: `(X, y)` of the rows that choose the best weights and calibrate the probabilities. By
                default, 5% of the rows and at most 2,000 are set aside.
        """
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)  # A fit that fails must not leave the last model beside the new data's columns.
        return self._train(X, y, validation)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, validation: tuple[Any, Any] | None = None) -> Self:
        """Update the model with more rows, as `init_from` does; or train the first one, as `fit` does.

        The rows may have new labels and new words. `label_texts` may name new labels that have no row, and the option
        `retire_labels` takes labels out. A call that fails leaves the model as it was, and so is any copy of it.

        Args:
            X: As in `fit`, with the columns that it had.
            y: As in `fit`.
            classes: Labels to know from now on, even without a row. It is never needed: `classes_` grows by itself.
            validation: As in `fit`. Rows that any call has trained on are left out.
        """
        return self._train(X, y, validation, classes)

    def _train(self, X: Any, y: Any, validation: Any, classes: Any = None) -> Self:
        """Train a new model, or go on from the fitted one if there is one."""
        from topk_train.training.fit import fit  # Lightning is slow to load, and predicting does not need it.

        config, start = self._config(), self.predictor_.model if self.__sklearn_is_fitted__() else None
        X, y = self._checked_inputs(X, reset=start is None), stack_indicator_rows(y)
        labels = read_targets(y)
        declared = {} if classes is None or labels.form == "matrix" else read_targets(list(classes)).classes
        if labels.form == "matrix" and isinstance(validation, tuple | list) and len(validation) == 2:
            validation = validation[0], stack_indicator_rows(validation[1])
        known = data_start(config, self.encoder) if start is None else model_start(start, config)
        dataset = self._dataset(X, y, labels, validation, config, known, declared)
        # The data's options have done their work, and `fit` refuses settings that would have no effect.
        for_training = config.model_copy(update={"data": DataConfig.from_tree({"batch_size": config.data.batch_size})})
        trained = fit(small_data.adapted_config(for_training, dataset), dataset, encoder=self.encoder, start=start)

        predictor = trained.predictor
        earlier = declared if start is None else self._targets.values | declared
        self._targets = TargetFormat(y, labels, predictor.names_of(np.arange(predictor.num_labels)), earlier)
        self._most_labels_per_row = config.k
        self.classes_, self.k_ = self._targets.classes, trained.config.k
        self.metrics_, self.history_ = trained.metrics, trained.history
        self.config_ = trained.config.with_options({f"data.{key}": value for key, value in config.data.options.items()})
        self.predictor_ = predictor
        return self

    def predict(self, X: Any) -> Any:
        """Each row's labels, in the form and the types that `y` had in `fit`.

        With one label a row, that is the best label. With lists or a 0/1 matrix, a row gets its best label, and those
        others among its best k whose calibrated probability is at least ½. For another rule, use `predict_topk`.
        """
        hidden, targets = self._encode(X), self._targets
        is_single = targets.form == "single"
        query = self.predictor_.query(exclude=targets.other_names or None, probabilities=not is_single)
        predictions = self.predictor_.answer(hidden, replace(query, k=1 if is_single else self._most_labels_per_row))
        return targets.like_y(list(map(_likely_labels, predictions)), X.index if hasattr(X, "iloc") else None)

    def predict_topk(self, X: Any, k: int | None = None, **options: Any) -> list[Prediction]:
        """Each row's best k labels with their scores, as `Predictor.predict` gives them. The labels are strings.

        Args:
            X: As in `fit`. A DataFrame's columns are found by name.
            k: By default, `k_`.
            **options: Those of `Predictor.predict`, such as `exclude`, `only`, `probabilities` and `threshold`.
        """
        check_is_fitted(self)
        inputs = X if hasattr(X, "columns") else self._checked_inputs(X, reset=False)
        return self.predictor_.predict(inputs, k, **options)

    def decision_function(self, X: Any) -> np.ndarray:
        """Every class's score. Scores are comparable within one row only.

        Returns:
            float32 of shape (rows, classes), in the order of `classes_`. For two classes and one label a row, it is
            the second's lead over the first, of shape (rows,), as scikit-learn expects.

        Raises:
            UserError: For more than 2²⁸ scores, which take 1 GiB.
        """
        hidden, names = self._encode(X), self._targets.names
        if len(hidden) * len(names) > MAX_DECISION_SCORES:
            raise UserError(
                f"{len(hidden):,} rows × {len(names):,} classes would take {len(hidden) * len(names) / 2**28:.1f} GiB; "
                f"pass at most {MAX_DECISION_SCORES // len(names):,} rows at a time, or use predict_topk or score"
            )
        ids = np.array([-1 if (label := self.predictor_.id_of(name)) is None else label for name in names])
        if rankings := self.predictor_.rerank(hidden):
            scores = np.stack([ranking.all_scores()[ids] for ranking in rankings])
        else:
            # Row by row, since a product of matrices rounds a row differently by its place among the others.
            vectors, scores = self.predictor_.model.index.vectors[ids], np.empty((len(hidden), len(ids)), np.float32)
            for row, query in enumerate(np.asarray(hidden)):
                scores[row] = vectors @ query
        scores[:, ids < 0] = -np.inf  # A matrix keeps the column of a retired label.
        return scores[:, 1] - scores[:, 0] if len(names) == 2 and self._targets.form == "single" else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Recall at `k_`: the mean, over the rows, of the share of a row's true labels that are among its best k.

        With one label a row, this is top-k accuracy. A label that the model lacks is a miss, and a row with no label
        counts as 0, as in `metrics_`.

        Args:
            X: As in `fit`.
            y: The true labels, in any form that `fit` takes.
            sample_weight: The weight of each row, shape (rows,).
        """
        hidden, true_names = self._encode(X), self._targets.true_names(y)
        if not 0 < len(hidden) == len(true_names):
            raise UserError(f"X has {len(hidden):,} rows and y has {len(true_names):,}; they must match, and not be 0")
        weights = np.ones(len(hidden)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        if weights.shape != (len(hidden),) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
            raise UserError(f"sample_weight must be {len(hidden):,} finite numbers, none negative and not all 0")
        predictions = self.predictor_.answer(hidden, self.predictor_.query())
        recalls = [
            len(set(names).intersection(prediction.labels)) / max(1, len(names))
            for names, prediction in zip(true_names, predictions, strict=True)
        ]
        return float(np.average(recalls, weights=weights))

    def save(self, folder: Path | str) -> None:
        """Write the folder that `Predictor.load` and the `serve` command read. Only a saved model is ever replaced."""
        check_is_fitted(self)
        self.predictor_.save(folder)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "predictor_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # The input tags describe 2-D arrays. Strings and missing values are taken only as texts or in a DataFrame.
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags

    def _config(self) -> TrainConfig:
        config = TrainConfig.from_options(self.options)
        for name in ("k", "seed"):
            if name in (self.options or {}):
                raise UserError(f"{name} is a parameter of its own; pass TopKClassifier({name}=…), and not an option")
        return config.with_options({"k": self.k, "seed": self.seed})

    def _dataset(
        self,
        X: Any,
        y: Any,
        labels: Labels,
        validation: Any,
        config: TrainConfig,
        start: ModelStart | None,
        declared: Iterable[str],
    ) -> Dataset:
        """The rows, split and featurised. A rare class is not left without a training row."""
        options, texts = config.data.options, self.label_texts
        if undeclared := set(declared).difference(labels.classes, start.label_names if start else ()):
            # A label with a text needs no row, and its name can be its text.
            given = known_labels(labels, texts).texts or {name: "" for name in labels.classes}
            texts = dict.fromkeys(sorted(undeclared), "") | given
        make_dataset: Callable[..., Dataset] = partial(from_arrays, label_texts=texts, start=start, **options)
        dataset = make_dataset(X, y, validation=validation)
        is_split_at_random = validation is None and not (options.get("group_column") or options.get("time_column"))
        if is_split_at_random and small_data.has_rare_labels_to_rescue(dataset, len(start.label_names) if start else 0):
            held_out = small_data.spare_rows(labels.rows.rows, len(dataset.val), options.get("split_seed", 0))
            return small_data.split_again(X, y, held_out, make_dataset)
        return dataset

    def _checked_inputs(self, X: Any, *, reset: bool) -> Any:
        """Apply scikit-learn's checks to a numeric matrix, and note or compare the columns of any table.

        Texts and records have no columns in scikit-learn's sense, so they are left to the featuriser's own checks.
        """
        if sparse.issparse(X) or _is_numeric_matrix(X):
            return validate_data(self, X, reset=reset, accept_sparse="csr")
        has_rows_of_numbers = isinstance(X, list | tuple) and len(X) > 0 and isinstance(X[0], list | tuple | np.ndarray)
        if reset or has_rows_of_numbers or len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _encode(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.predictor_.encode(self._checked_inputs(X, reset=False))


def _is_numeric_matrix(X: Any) -> bool:
    """Whether `X` is an array that is meant as rows of numbers, well formed or not."""
    if not isinstance(X, np.ndarray) or X.ndim > 2:
        return False
    if X.dtype == object:
        return X.ndim == 2 and not any(isinstance(cell, str) for cell in X.flat)
    return X.dtype.kind in "biufc"


def _likely_labels(prediction: Prediction) -> list[str]:
    """The best label, and the others that are likelier than not. Probabilities never rise down a ranking."""
    num_likely = sum(probability >= LIKELY for probability in prediction.probabilities or ())
    return prediction.labels[: max(1, num_likely)]
