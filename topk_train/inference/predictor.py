"""`Predictor`: raw inputs in, named labels out. The library, the `predict` command and the server all use it."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from topk_train.data.memory_inputs import model_inputs
from topk_train.errors import UserError
from topk_train.inference.calibration import Calibration
from topk_train.inference.cutoffs import other_cutoff_note
from topk_train.inference.encoded_rows import content_of, with_content
from topk_train.inference.index import checked_queries
from topk_train.inference.label_names import LabelLookup
from topk_train.inference.query import LabelList, Query, listed_label_ids
from topk_train.inference.saved_model import AllowedImports, OwnEncoder, SavedModel, load_model
from topk_train.inference.second_stage import RowRanking
from topk_train.models.inputs import to_inputs
from topk_train.models.reranking.source import RowContent

log = logging.getLogger(__name__)

ROWS_PER_PASS = 256
L4_LINK_MARGIN = 0.5
NON_TEXT_INPUT_KINDS = ("sparse", "dense", "image", "columns", "tensor")


@dataclass(frozen=True, slots=True)
class Prediction:
    """The answer for one row.

    Attributes:
        labels: The labels' names, best first.
        scores: Their scores, which are comparable within one row only.
        probabilities: For each label, the calibrated probability that it is a true one; None unless asked for.
        blind: Whether the row had no word or feature that the model knows. The labels are then the commonest ones,
            and their scores and probabilities are their shares of the training rows. Only a bag with a bias says so.
        names: Each label's text, where the model has label texts; "" for a label that has none.
        reasons: For each label, why it was suggested; None unless asked for. See `Predictor.predict`.
    """

    labels: list[str]
    scores: list[float]
    probabilities: list[float] | None = None
    blind: bool = False
    names: list[str] | None = None
    reasons: list[dict[str, Any]] | None = None

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as JSON values."""
        fields: dict[str, Any] = {"labels": self.labels, "scores": self.scores}
        optional = {"probabilities": self.probabilities, "names": self.names, "reasons": self.reasons}
        fields |= {name: values for name, values in optional.items() if values is not None}
        return fields | {"blind": True} if self.blind else fields


class Predictor:
    """A trained model that answers with its best labels.

    Threads may share one. A pickle or a deep copy holds the whole model, and does not need its folder.

    Args:
        model: The model in memory. To open a folder, use `Predictor.load`.

    Example:
        >>> predictor = Predictor.load("RUN/model")  # doctest: +SKIP
        >>> predictor.predict(["How long should green tea steep?"], k=2)[0].labels  # doctest: +SKIP
        ['tea', 'timing']
    """

    def __init__(self, model: SavedModel) -> None:
        self.model = model
        self._labels = LabelLookup(model.label_names, self.num_labels)
        self._has_noted_other_k = False

    @classmethod
    def load(
        cls,
        model_dir: Path | str,
        device: torch.device | str = "cpu",
        *,
        verify: bool = False,
        allow_imports: AllowedImports = (),
        encoder: OwnEncoder | None = None,
    ) -> Self:
        """Open a saved model. Code that the folder names is imported only if `allow_imports` allows it.

        Args:
            model_dir: The `model` folder of a training run, or a folder that `save` wrote.
            device: Where the encoder and exact search run. FAISS always runs on the CPU.
            verify: Also compare the checksums of files over 512 MiB.
            allow_imports: For a model with your own encoder: the packages that it may come from, or True for any.
            encoder: Instead, a module like the one that was trained, or a function that makes one.
        """
        return cls(load_model(model_dir, device, verify=verify, allow_imports=allow_imports, encoder=encoder))

    def save(self, model_dir: Path | str) -> None:
        """Write the folder that `load` and the `serve` command read. Only a saved model is ever replaced."""
        self.model.save(model_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # The table of names is large, and is quickly built again.

    @property
    def num_labels(self) -> int:
        """How many labels the model knows."""
        return len(self.model.label_counts)

    @property
    def input_kind(self) -> str:
        """What one input is: text, sparse, dense, image, columns (a record) or tensor."""
        family = self.model.featurizer.kind.partition("_")[0]
        return family if family in NON_TEXT_INPUT_KINDS else "text"

    def predict(
        self,
        inputs: Any,
        k: int | None = None,
        *,
        exclude: LabelList | None = None,
        only: LabelList | None = None,
        ignore_unknown: bool = False,
        probabilities: bool = False,
        threshold: float | None = None,
        variable_size: bool = False,
        exact: bool = False,
    ) -> list[Prediction]:
        """The best labels for each row of `inputs`.

        Args:
            inputs: Rows of the kind that the model was trained on: a DataFrame, a Series, a scipy matrix, an array,
                or a list of texts, records, `{feature id: value}` dicts, lists of numbers or images.
            k: The most labels to return for a row. By default, the k that the model was trained for.
            exclude: Labels never to return; the next best take their places. One list for all rows, or one for each.
            only: Rank just these labels, exactly. One list for all rows, or one for each.
            ignore_unknown: Pass over names in `exclude` and `only` that the model lacks, instead of refusing them.
            probabilities: Also give each label's calibrated probability of being true.
            threshold: Drop labels whose probability is under this. Implies `probabilities`.
            variable_size: Keep only the labels that lead the (k + 1)-th score by over ½. For models trained with L4.
            exact: Score every label, instead of using the index.

        Returns:
            One `Prediction` for each row, in order.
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
        """The vectors whose inner products with the label vectors are the scores.

        Args:
            inputs: As for `predict`.

        Returns:
            A float32 array of shape (rows, dim). For a model with a second stage, it and any choice of its rows also
            carry what that stage reads.
        """
        model = self.model
        inputs = model_inputs(model.featurizer, inputs)
        hidden = np.empty((len(inputs), model.encoder.dim), np.float32)
        if len(inputs) == 0:
            return hidden
        features = model.featurizer.transform(inputs)
        with torch.inference_mode():
            for start in range(0, len(hidden), ROWS_PER_PASS):
                stop = min(start + ROWS_PER_PASS, len(hidden))
                part = features if stop - start == len(hidden) else features.take(np.arange(start, stop))
                hidden[start:stop] = model.encoder(to_inputs(part, model.device)).float().cpu().numpy()
        hidden = checked_queries(hidden, model.encoder.dim)
        if model.second_stage is None:
            return hidden
        texts = inputs if self.input_kind == "text" else getattr(inputs, "texts", None)
        return with_content(hidden, RowContent(features.bags, None if texts is None else list(texts)))

    def query(
        self,
        k: int | None = None,
        *,
        exclude: LabelList | None = None,
        only: LabelList | None = None,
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
        if probabilities and not model.is_calibrated:
            raise UserError("this model has no probabilities, because it was trained without validation rows")
        if variable_size and (model.loss.get("name") != "l4" or k != model.k):
            raise UserError(
                "variable_size needs a model trained with loss=l4, asked at its training k; this one has "
                f"loss={model.loss.get('name')} and k={model.k}, and was asked for k={k}. Try a threshold instead"
            )
        excluded = None if exclude is None else listed_label_ids("exclude", exclude, self.id_of, ignore_unknown)
        allowed = None if only is None else listed_label_ids("only", only, self.id_of, ignore_unknown)
        if isinstance(allowed, np.ndarray) and isinstance(excluded, np.ndarray):
            allowed, excluded = np.setdiff1d(allowed, excluded, assume_unique=True), None  # Once, for all rows.
        return Query(k, excluded, allowed, probabilities, threshold, variable_size, exact)

    def checked_k(self, k: int | None) -> int:
        """`k`, or the training k for None. Logs a note, once, if the loss did not aim at that cut-off."""
        model = self.model
        if k is None:
            return model.k
        if isinstance(k, bool) or not isinstance(k, (int, Integral)) or k < 1:
            raise UserError(f"k must be a whole number, 1 or more, got {k!r}")
        may_need_note = k != model.k and k < self.num_labels and not self._has_noted_other_k
        if may_need_note and (note := other_cutoff_note(model.loss, model.k, k)):
            self._has_noted_other_k = True
            log.info("%s", note)
        return int(k)

    def answer(self, hidden: np.ndarray, query: Query) -> list[Prediction]:
        """One prediction for each row.

        Args:
            hidden: What `encode` returned, shape (rows, dim). A plain array of vectors is answered by the first stage.
            query: What `query` returned. If it holds a list of labels for each row, they belong to these rows.
        """
        query.check_rows(len(hidden))
        # L4's link is about the scores that L4 was trained on, which are the first stage's.
        if not query.variable_size and (rankings := self.rerank(hidden, exact=query.exact)) is not None:
            return [self._reranked_prediction(ranking, query, row) for row, ranking in enumerate(rankings)]
        hidden, index, calibration = np.asarray(hidden), self.model.index, self.model.calibration
        # Probabilities and L4's link compare a score with the best over all labels, whatever the query leaves out.
        reference_depth = calibration.depth if calibration and query.probabilities else 0
        if query.variable_size:
            reference_depth = max(reference_depth, query.k + 1)

        is_blind = self.blind_rows(hidden) & self.model.encoder.marks_blind_rows
        predictions: list[Any] = [None] * len(hidden)
        for width, rows in _search_passes(query, len(hidden)):
            if query.allowed is None or reference_depth:
                queries = hidden if len(rows) == len(hidden) else hidden[rows]
                top_scores, top_ids = index.search_checked(queries, width, at_least=reference_depth, exact=query.exact)
            for place, row in enumerate(rows):
                excluded, allowed = query.excluded_in(row), query.allowed_in(row)
                if allowed is not None:
                    candidates = allowed if excluded is None else np.setdiff1d(allowed, excluded, assume_unique=True)
                    scores, ids = index.rank(hidden[row], candidates, query.k)
                elif excluded is not None:
                    kept = np.flatnonzero(~np.isin(top_ids[place], excluded))[: query.k]
                    scores, ids = top_scores[place, kept], top_ids[place, kept]
                else:
                    scores, ids = top_scores[place, : query.k], top_ids[place, : query.k]
                if is_blind[row]:
                    predictions[row] = self._blind_prediction(scores, ids, query)
                elif reference_depth:
                    predictions[row] = self._confident_prediction(scores, ids, top_scores[place], query, calibration)
                else:
                    predictions[row] = self._prediction(ids, scores)
        return predictions

    def blind_rows(self, hidden: np.ndarray) -> np.ndarray:
        """For each row that `encode` returned, whether it had no word or feature that the model knows."""
        return hidden[:, -1] != 0 if self.model.encoder.marks_blind_rows else np.count_nonzero(hidden, axis=1) == 0

    def _blind_prediction(self, shares: np.ndarray, ids: np.ndarray, query: Query) -> Prediction:
        """With no evidence, a label's probability is its share of the training rows, which is its score."""
        kept = shares >= (query.threshold or 0)
        prediction = replace(self._prediction(ids[kept], shares[kept]), blind=True)
        return replace(prediction, probabilities=shares[kept].tolist()) if query.probabilities else prediction

    def rerank(self, hidden: np.ndarray, *, exact: bool = False) -> list[RowRanking] | None:
        """The second stage's ranking of each row that `encode` returned, or None if the first stage must answer."""
        model, content = self.model, content_of(hidden)
        if model.second_stage is None or content is None:
            return None
        return model.second_stage.rank(model.index, model.label_counts, np.asarray(hidden), content, exact=exact)

    def _reranked_prediction(self, ranking: RowRanking, query: Query, row: int) -> Prediction:
        assert self.model.second_stage is not None
        scores, ids = ranking.best(query.k, query.excluded_in(row), query.allowed_in(row))
        if ranking.is_blind and self.model.encoder.marks_blind_rows:
            return self._blind_prediction(scores, ids, query)
        calibration = self.model.calibration if ranking.is_blind else self.model.second_stage.calibration
        return self._confident_prediction(scores, ids, ranking.scores, query, calibration)

    def _confident_prediction(
        self, scores: np.ndarray, ids: np.ndarray, top_scores: np.ndarray, query: Query, calibration: Calibration | None
    ) -> Prediction:
        """A row's prediction with its probabilities, less the labels that fail the threshold or L4's link."""
        kept = np.ones(len(ids), bool)
        if query.variable_size:
            kept &= scores > top_scores[min(query.k, len(top_scores) - 1)] + L4_LINK_MARGIN
        if not query.probabilities or calibration is None:
            return self._prediction(ids[kept], scores[kept])
        probabilities = calibration.probabilities(scores, top_scores)
        kept &= probabilities >= (query.threshold or 0)
        return self._prediction(ids[kept], scores[kept], probabilities[kept].tolist())

    def _prediction(self, ids: np.ndarray, scores: np.ndarray, probabilities: list[float] | None = None) -> Prediction:
        return Prediction(self.names_of(ids), scores.tolist(), probabilities, names=self.texts_of(ids))

    def texts_of(self, ids: np.ndarray) -> list[str] | None:
        """The texts of the labels in these rows of the model's table, or None if the model has no label texts."""
        texts = self.model.label_texts
        return None if texts is None else [texts[label] for label in ids.tolist()]

    def names_of(self, ids: np.ndarray) -> list[str]:
        """The names of the labels in these rows of the model's table."""
        names = self.model.label_names
        return list(map(str if names is None else names.__getitem__, ids.tolist()))

    def id_of(self, name: str) -> int | None:
        """The label's row in the model's table, or None. Surrounding space and Unicode composition do not count."""
        return self._labels.id_of(name)


def _search_passes(query: Query, num_rows: int) -> list[tuple[int, list[int]]]:
    """Groups of rows to search together, each with the number of labels to find.

    The index works harder for a wider search. Rows are therefore grouped by their own width, so that an answer never
    depends on what other rows exclude.
    """
    if num_rows == 1 and query.excluded is None and query.allowed is None:
        return [(query.k, [0])]  # The usual request to a server, whose latency counts.
    rows_by_width = defaultdict(list)
    for row in range(num_rows):
        excluded = query.excluded_in(row)
        width = query.k if excluded is None else query.k + len(excluded)
        rows_by_width[width if query.allowed is None else 1].append(row)  # Allowed labels are scored with no search.
    return [
        (width, rows[start : start + ROWS_PER_PASS])
        for width, rows in rows_by_width.items()
        for start in range(0, len(rows), ROWS_PER_PASS)
    ]
