"""`Predictor`: raw inputs in, named labels out. The library, the `predict` command and the server all use it."""

import logging
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from topk_train.data.memory_inputs import model_inputs
from topk_train.errors import UserError
from topk_train.inference import ranking
from topk_train.inference.cutoffs import other_cutoff_note
from topk_train.inference.encoded_rows import content_of, with_content
from topk_train.inference.index import checked_queries
from topk_train.inference.label_names import LabelLookup
from topk_train.inference.prediction import Prediction
from topk_train.inference.query import LabelIds, LabelList, Query, listed_label_ids
from topk_train.inference.reasons import reasons_for
from topk_train.inference.saved_model import AllowedImports, OwnEncoder, SavedModel, load_model
from topk_train.inference.second_stage import RowRanking
from topk_train.models.reranking.source import RowContent

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

NON_TEXT_INPUT_KINDS = ("sparse", "dense", "image", "columns", "tensor", "history")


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
        device: "torch.device | str" = "cpu",
        *,
        verify: bool = False,
        allow_imports: AllowedImports = (),
        encoder: "OwnEncoder | None" = None,
    ) -> Self:
        """Open a saved model. Code that the folder names is imported only if `allow_imports` allows it.

        Args:
            model_dir: The `model` folder of a training run, or a folder that `save` wrote.
            device: Where exact search runs, and any encoder that needs torch. FAISS always runs on the CPU.
            verify: Also compare the checksums of files over 512 MiB.
            allow_imports: For a model with your own encoder: the packages that it may come from, or True for any.
            encoder: Instead, a module like the one that was trained, or a function that makes one.
        """
        return cls(load_model(model_dir, device, verify=verify, allow_imports=allow_imports, encoder=encoder))

    def save(self, model_dir: Path | str) -> None:
        """Write the folder that `load` and the `serve` command read. Only a saved model is ever replaced."""
        self.model.save(model_dir)

    def with_threshold(self, threshold: float | None) -> Self:
        """A predictor whose model keeps this `threshold` for queries that give none, or keeps none for None."""
        return type(self)(self.model.changed(threshold=self._checked_threshold(threshold)))

    def with_subset(self, name: str, labels: LabelList | None, *, ignore_unknown: bool = False) -> Self:
        """A predictor whose model keeps `labels` under a name, for `only=name`. None removes that subset."""
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UserError(f"a subset's name must be a line of text, got {name!r:.80}")
        subsets = {other: ids for other, ids in self.model.subsets.items() if other != name}
        if labels is None:
            self._subset(name)
            return type(self)(self.model.changed(subsets=subsets))
        ids = listed_label_ids(f"the subset {name}", labels, self.id_of, ignore_unknown)
        if isinstance(ids, list) or len(ids) == 0:
            raise UserError(f"the subset {name} must be one list, with at least one of the model's labels")
        return type(self)(self.model.changed(subsets=subsets | {name: ids}))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)  # The table of names is large, and is quickly built again.

    @property
    def num_labels(self) -> int:
        """How many labels the model knows."""
        return len(self.model.label_counts)

    @property
    def input_kind(self) -> str:
        """What one input is: text, sparse, dense, image, columns (a record), tensor or history (of items)."""
        family = self.model.featurizer.kind.partition("_")[0]
        return family if family in NON_TEXT_INPUT_KINDS else "text"

    def predict(
        self,
        inputs: Any,
        k: int | None = None,
        *,
        exclude: LabelList | None = None,
        only: LabelList | str | None = None,
        ignore_unknown: bool = False,
        probabilities: bool = False,
        threshold: float | None = None,
        variable_size: bool = False,
        exact: bool = False,
        explain: bool = False,
        allow_repeats: bool | None = None,
    ) -> list[Prediction]:
        """The best labels for each row of `inputs`.

        Args:
            inputs: Rows of the kind that the model was trained on: a DataFrame, a Series, a scipy matrix, an array,
                or a list of texts, records, `{feature id: value}` dicts, lists of numbers or images.
            k: The most labels to return for a row. By default, the k that the model was trained for.
            exclude: Labels never to return; the next best take their places. One list for all rows, or one for each.
            only: Rank just these labels, exactly. One list for all rows, one for each, or the name of a subset.
            ignore_unknown: Pass over names in `exclude` and `only` that the model lacks, instead of refusing them.
            probabilities: Also give each label's calibrated probability of being true.
            threshold: Drop labels whose probability is under this. Implies `probabilities`. By default, any
                threshold that the model keeps; 0 drops nothing.
            variable_size: Keep only the labels that lead the (k + 1)-th score by over ½. For models trained with L4.
            exact: Score every label, instead of using the index.
            explain: Also give the `reasons` for each label.
            allow_repeats: For a model of histories, whether a row may get its own items. By default, as in training.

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
            explain=explain,
            allow_repeats=allow_repeats,
        )
        return self.answer(self.encode(inputs), query)

    def encode(self, inputs: Any) -> np.ndarray:
        """The vectors whose inner products with the label vectors are the scores.

        Args:
            inputs: As for `predict`.

        Returns:
            A float32 array of shape (rows, dim). It and any choice of its rows also carry their features and texts,
            for the second stage, the reasons, and the seen items of a history.
        """
        model = self.model
        inputs = model_inputs(model.featurizer, inputs)
        if len(inputs) == 0:
            return np.empty((0, model.row_encoder.dim), np.float32)
        features = model.featurizer.transform(inputs)
        hidden = checked_queries(model.row_encoder.encode(features), model.row_encoder.dim)
        if model.second_stage is None and features.bags is None:
            return hidden
        texts = inputs if self.input_kind == "text" else getattr(inputs, "texts", None)
        return with_content(hidden, RowContent(features.bags, None if texts is None else list(texts)))

    def query(
        self,
        k: int | None = None,
        *,
        exclude: LabelList | None = None,
        only: LabelList | str | None = None,
        ignore_unknown: bool = False,
        probabilities: bool = False,
        threshold: float | None = None,
        variable_size: bool = False,
        exact: bool = False,
        explain: bool = False,
        allow_repeats: bool | None = None,
    ) -> Query:
        """Check the options of `predict` once, for any number of calls to `answer`."""
        model, k = self.model, self.checked_k(k)
        threshold = model.threshold if threshold is None else self._checked_threshold(threshold)
        probabilities = probabilities or threshold is not None
        if probabilities:
            self._check_calibrated()
        if variable_size and (model.loss.get("name") != "l4" or k != model.k):
            raise UserError(
                "variable_size needs a model trained with loss=l4, asked at its training k; this one has "
                f"loss={model.loss.get('name')} and k={model.k}, and was asked for k={k}. Try a threshold instead"
            )
        excluded = None if exclude is None else listed_label_ids("exclude", exclude, self.id_of, ignore_unknown)
        allowed: LabelIds | None = None
        if only is not None:
            allowed = (
                self._subset(only)
                if isinstance(only, str)
                else listed_label_ids("only", only, self.id_of, ignore_unknown)
            )
        if isinstance(allowed, np.ndarray) and isinstance(excluded, np.ndarray):
            allowed, excluded = np.setdiff1d(allowed, excluded, assume_unique=True), None  # Once, for all rows.
        excludes_seen = self._excludes_seen(allow_repeats)
        return Query(k, excluded, allowed, probabilities, threshold, variable_size, exact, explain, excludes_seen)

    def _check_calibrated(self) -> None:
        if not self.model.is_calibrated:
            raise UserError("this model has no probabilities, because it was trained without validation rows")

    def _checked_threshold(self, threshold: float | None) -> float | None:
        if threshold is None:
            return None
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise UserError(f"threshold is a probability, so it must lie between 0 and 1, got {threshold!r}")
        self._check_calibrated()
        return float(threshold)

    def _subset(self, name: str) -> np.ndarray:
        if name not in self.model.subsets:
            known = ", ".join(sorted(self.model.subsets)) or "none"
            raise UserError(
                f"the model has no subset {name!r:.80} (it has {known:.300}); only must be a list of labels, one such "
                "list for each row, or the name of a subset that the command `edit` has stored"
            )
        return self.model.subsets[name]

    def _excludes_seen(self, allow_repeats: bool | None) -> bool:
        featurizer: Any = self.model.featurizer
        if featurizer.kind == "history":
            return not (featurizer.allow_repeats if allow_repeats is None else allow_repeats)
        if allow_repeats is not None:
            raise UserError("allow_repeats is for models that were trained with data=interactions; leave it out")
        return False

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
        answers = ranking.best_labels(self.model, hidden, query)
        reasons: list[Any] = [None] * len(answers)
        if query.explain:
            reasons = reasons_for(self.model, content_of(hidden) or RowContent(), [answer.ids for answer in answers])
        return [
            Prediction(
                self.names_of(answer.ids),
                answer.scores.tolist(),
                None if answer.probabilities is None else answer.probabilities.tolist(),
                answer.blind,
                self.texts_of(answer.ids),
                reasons_of_row,
            )
            for answer, reasons_of_row in zip(answers, reasons, strict=True)
        ]

    def blind_rows(self, hidden: np.ndarray) -> np.ndarray:
        """For each row that `encode` returned, whether it had no word or feature that the model knows."""
        return ranking.blind_rows(self.model, hidden)

    def rerank(self, hidden: np.ndarray, *, exact: bool = False) -> list[RowRanking] | None:
        """The second stage's ranking of each row that `encode` returned, or None if the first stage must answer."""
        return ranking.rerank(self.model, hidden, exact=exact)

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
