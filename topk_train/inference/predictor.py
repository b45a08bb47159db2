"""Raw inputs in, named labels out: the one path behind the library, `predict` and the server."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from topk_train.errors import UserError
from topk_train.inference.index import checked_queries
from topk_train.inference.saved_model import SavedModel, load_model
from topk_train.inference.single_row import single_row_inputs
from topk_train.models.inputs import to_inputs

log = logging.getLogger(__name__)

ROWS_PER_PASS = 256
L4_LINK_MARGIN = 0.5
LOSSES_FOR_EVERY_K = ("cross_entropy", "bce")


@dataclass(frozen=True, slots=True)
class Prediction:
    labels: list[str]  # best first
    scores: list[float]  # comparable within one row only
    probabilities: list[float] | None = None  # that each label is a true one

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"labels": self.labels, "scores": self.scores}
        return fields if self.probabilities is None else {**fields, "probabilities": self.probabilities}


@dataclass(frozen=True, slots=True, eq=False)
class Query:
    """The options of `Predictor.predict`, checked, with names turned into ids. `Predictor.query` makes one."""

    k: int
    excluded: np.ndarray | None
    allowed: np.ndarray | None
    probabilities: bool
    threshold: float | None
    variable_size: bool
    exact: bool


class Predictor:
    """A saved model, ready to answer."""

    def __init__(self, model: SavedModel) -> None:
        self.model = model
        self._noted_other_k = model.loss.get("name") in LOSSES_FOR_EVERY_K

    @classmethod
    def load(cls, model_dir: Path | str, device: torch.device | str = "cpu", *, verify: bool = False) -> Self:
        """The encoder and exact search run on `device`, and FAISS on the CPU. `verify` checksums even huge files."""
        return cls(load_model(model_dir, device, verify=verify))

    def save(self, model_dir: Path | str) -> None:
        """Write the folder that `load` and the `serve` command read. Only a saved model is ever replaced."""
        self.model.save(model_dir)

    @property
    def num_labels(self) -> int:
        return len(self.model.label_counts)

    @property
    def input_kind(self) -> str:
        """What one input is: text, sparse, dense or image."""
        family = self.model.featurizer.kind.partition("_")[0]
        return family if family in ("sparse", "dense", "image") else "text"

    def predict(
        self,
        inputs: Any,
        k: int | None = None,
        *,
        exclude: Iterable[str] | None = None,
        only: Iterable[str] | None = None,
        ignore_unknown: bool = False,
        probabilities: bool = False,
        threshold: float | None = None,
        variable_size: bool = False,
        exact: bool = False,
    ) -> list[Prediction]:
        """The best labels for each of `inputs`, in order.

        Args:
            inputs: A list with one raw input per row: a text, `{feature id: value}`, a list of numbers or an image,
                as in training. Dense rows may also be one 2-D array.
            k: The most labels to return for a row. By default, the k that the model was trained for.
            exclude: Labels never to return. The next best take their places.
            only: Rank just these labels, exactly.
            ignore_unknown: Pass over names in `exclude` and `only` that the model lacks, instead of refusing them.
            probabilities: Also give each label's calibrated probability of being true.
            threshold: Drop labels whose probability is under this. Implies `probabilities`.
            variable_size: Keep only the labels that lead the (k + 1)-th score by over ½. For models trained with L4.
            exact: Score every label, instead of using the index.
        """
        query = self.query(
            k,
            exclude=exclude,
            only=only,
            ignore_unknown=ignore_unknown,
            probabilities=probabilities,
            threshold=threshold,
            variable_size=variable_size,
            exact=exact,
        )
        return self.answer(self.encode(inputs), query)

    def encode(self, inputs: Any) -> np.ndarray:
        """The (rows, dim) vectors whose inner products with the label vectors are the scores."""
        if isinstance(inputs, (str, bytes, dict)) or not hasattr(inputs, "__len__"):
            raise UserError(f"inputs must be a list with one input per row, got {type(inputs).__name__}; try [input]")
        model = self.model
        is_lone_row = type(inputs) is list and len(inputs) == 1 and model.device.type == "cpu"
        if is_lone_row and (tensors := single_row_inputs(model.featurizer, inputs[0])):
            return checked_queries(model.encoder(tensors).numpy(force=True), model.encoder.dim)
        hidden = np.empty((len(inputs), model.encoder.dim), np.float32)
        if len(inputs) == 0:
            return hidden
        features = model.featurizer.transform(inputs)
        with torch.inference_mode():
            for start in range(0, len(hidden), ROWS_PER_PASS):
                stop = min(start + ROWS_PER_PASS, len(hidden))
                part = features if stop - start == len(hidden) else features.take(np.arange(start, stop))
                hidden[start:stop] = model.encoder(to_inputs(part, model.device)).float().cpu().numpy()
        return checked_queries(hidden, model.encoder.dim)

    def query(
        self,
        k: int | None = None,
        *,
        exclude: Iterable[str] | None = None,
        only: Iterable[str] | None = None,
        ignore_unknown: bool = False,
        probabilities: bool = False,
        threshold: float | None = None,
        variable_size: bool = False,
        exact: bool = False,
    ) -> Query:
        """Check the options of `predict` once, for any number of calls to `answer`."""
        model, k = self.model, self.checked_k(k)
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise UserError(f"threshold is a probability, so it must lie between 0 and 1, got {threshold!r}")
        probabilities = probabilities or threshold is not None
        if probabilities and (model.calibration is None or model.calibration.rows == 0):
            raise UserError("this model has no probabilities, because it was trained without validation rows")
        if variable_size and (model.loss.get("name") != "l4" or k != model.k):
            raise UserError(
                "variable_size needs a model trained with loss=l4, asked at its training k; this one has "
                f"loss={model.loss.get('name')} and k={model.k}, and was asked for k={k}. Try a threshold instead"
            )
        excluded = None if exclude is None else self._known_ids("exclude", exclude, ignore_unknown)
        allowed = None if only is None else self._known_ids("only", only, ignore_unknown)
        if allowed is not None and excluded is not None:
            allowed, excluded = np.setdiff1d(allowed, excluded, assume_unique=True), None
        return Query(k, excluded, allowed, probabilities, threshold, variable_size, exact)

    def checked_k(self, k: int | None) -> int:
        """`k`, or the training k for None. Logs a note the first time that they differ."""
        trained_k = self.model.k
        if k is None:
            return trained_k
        if isinstance(k, bool) or not isinstance(k, (int, Integral)) or k < 1:
            raise UserError(f"k must be a whole number, 1 or more, got {k!r}")
        if k != trained_k and not self._noted_other_k:
            self._noted_other_k = True
            log.info(
                "Note: the loss aimed at the best %d labels as a set. A top %d works, but is not what it promises; "
                "for that, train with k=%d, or with loss=lk_ranked for several cut-offs.",
                *(trained_k, k, k),
            )
        return int(k)

    def answer(self, hidden: np.ndarray, query: Query) -> list[Prediction]:
        """Predictions for rows that `encode` has returned."""
        index, calibration, k = self.model.index, self.model.calibration, query.k
        # Probabilities and L4's link compare a score with the best over all labels, whatever the query leaves out.
        depth = max(calibration.depth if calibration and query.probabilities else 0, query.variable_size * (k + 1))
        wanted = 1 if query.allowed is not None else k if query.excluded is None else k + len(query.excluded)
        needs_search = depth > 0 or query.allowed is None

        predictions = []
        for start in range(0, len(hidden), ROWS_PER_PASS):
            rows = hidden[start : start + ROWS_PER_PASS]
            if needs_search:
                top_scores, top_ids = index.search_checked(rows, wanted, at_least=depth, exact=query.exact)
            for row in range(len(rows)):
                if query.allowed is not None:
                    scores, ids = index.rank(rows[row], query.allowed, k)
                elif query.excluded is not None:
                    kept = np.flatnonzero(~np.isin(top_ids[row], query.excluded))[:k]
                    scores, ids = top_scores[row, kept], top_ids[row, kept]
                else:
                    scores, ids = top_scores[row, :k], top_ids[row, :k]
                if depth or query.probabilities:
                    predictions.append(self._confident(scores, ids, top_scores[row], query))
                else:
                    predictions.append(Prediction(self.names_of(ids), scores.tolist()))
        return predictions

    def _confident(self, scores: np.ndarray, ids: np.ndarray, top_scores: np.ndarray, query: Query) -> Prediction:
        kept = np.ones(len(ids), bool)
        if query.variable_size:
            kept &= scores > top_scores[min(query.k, len(top_scores) - 1)] + L4_LINK_MARGIN
        chances = None
        if query.probabilities and self.model.calibration is not None:
            chances = self.model.calibration.probabilities(scores, top_scores)
            kept &= chances >= (query.threshold or 0)
        return Prediction(
            self.names_of(ids[kept]), scores[kept].tolist(), None if chances is None else chances[kept].tolist()
        )

    def names_of(self, ids: np.ndarray) -> list[str]:
        names = self.model.label_names
        return list(map(str if names is None else names.__getitem__, ids.tolist()))

    def id_of(self, name: str) -> int | None:
        """The label's row in the model's table, or None if the model lacks it."""
        if self.model.label_names is not None:
            return self._ids_by_name.get(name)
        is_number = name.isascii() and name.isdigit() and len(name) < 19 and str(int(name)) == name
        return int(name) if is_number and int(name) < self.num_labels else None

    @cached_property
    def _ids_by_name(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.model.label_names or ())}

    def _known_ids(self, option: str, names: Iterable[str], ignore_unknown: bool) -> np.ndarray:
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise UserError(f"{option} must be a list of labels, got {names!r:.80}")
        ids = []
        for name in names:
            if (label := self.id_of(str(name))) is not None:
                ids.append(label)
            elif not ignore_unknown:
                raise UserError(f"{option}: the model has no label {name!r:.80}; mend the name, or set ignore_unknown")
        return np.unique(np.array(ids, np.int64))
