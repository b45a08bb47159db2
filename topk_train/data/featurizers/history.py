"""A user's history of items as a bag, in which recent items weigh most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.memory_labels import label_name
from topk_train.data.rows import keep_entries, merge_repeats, row_of_each
from topk_train.data.texts import Texts
from topk_train.errors import RowError, UserError
from topk_train.ragged import Ragged

HISTORY_KEY = "history"


@dataclass(frozen=True, eq=False)
class HistoryFeaturizer(Featurizer):
    """Turns lists of item ids, oldest first, into bags. An item's feature id is its label id.

    An item weighs (1 + age)^-recency, where its age counts the items after it, and each row has length 1. A bag lists
    every known item of its history, if only with the weight 0, so it also says which items the user has seen.

    Attributes:
        items: Each item's id in the log.
        is_trained: Whether each item is in a training row. The others weigh 0, since nothing was learnt of them.
        recency: How fast the weights fall. With 0, order does not count.
        max_history: Items of this age or older weigh 0.
        allow_repeats: Whether an answer may hold items of the row's own history, unless a query says otherwise.
        log_columns: The names of the training log's columns, under "user", "item" and "time".

    Example:
        >>> featurizer = HistoryFeaturizer(["ink", "pen", "tea"], np.ones(3, bool), recency=1.0, max_history=2)
        >>> bags = featurizer.transform([["tea", "ink", "pen"]]).bags
        >>> bags.ids.tolist(), bags.values.round(2)
        ([0, 1, 2], array([0.45, 0.89, 0.  ], dtype=float32))
    """

    kind: ClassVar[str] = "history"

    items: Sequence[str]
    is_trained: np.ndarray
    recency: float
    max_history: int
    allow_repeats: bool = False
    log_columns: dict[str, str] = field(default_factory=dict)

    @property
    def num_features(self) -> int:
        """How many items there are."""
        return len(self.items)

    @cached_property
    def _id_of_item(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.items)}

    def weigh(self, histories: Ragged) -> Ragged:
        """The bags of histories of item numbers, oldest first. An unknown item is -1, and still ages the others."""
        ages = histories.offsets[1:].repeat(histories.lengths) - 1 - np.arange(len(histories.ids))
        weights = (1.0 + ages) ** -self.recency * (ages < self.max_history) * self.is_trained[histories.ids]
        weighted = Ragged(histories.offsets, histories.ids, weights.astype(np.float32))
        bags = merge_repeats(keep_entries(weighted, histories.ids >= 0))
        assert bags.values is not None
        row_of, values = row_of_each(bags), bags.values.astype(np.float64)
        lengths = np.sqrt(np.bincount(row_of, values * values))
        return Ragged(bags.offsets, bags.ids, (values / np.where(lengths > 0, lengths, 1)[row_of]).astype(np.float32))

    def _item_numbers(self, history: Any) -> list[int]:
        if isinstance(history, Mapping):
            history = history.get(HISTORY_KEY, history)
        if not (isinstance(history, list | tuple) or (isinstance(history, np.ndarray) and history.ndim == 1)):
            raise UserError(f"a history is a list of item ids, oldest first, as in ['i1', 'i2']; got {history!r:.60}")
        try:
            return [self._id_of_item.get(label_name(item), -1) for item in history]
        except UserError:
            raise UserError(f"an item id must be a string or a whole number; got the history {history!r:.60}") from None

    def transform(self, inputs: Any) -> Features:
        histories = []
        for row, history in enumerate(inputs):
            try:
                histories.append(self._item_numbers(history))
            except UserError as error:
                raise RowError(row, str(error)) from None
        return Features(self.weigh(Ragged.from_lists(histories)))

    def save(self, folder: Path) -> dict[str, Any]:
        items = Texts.of(self.items)
        for name, array in {"offsets": items.offsets, "text": items.data, "is_trained": self.is_trained}.items():
            np.save(folder / f"item_{name}.npy", array)
        return {name: getattr(self, name) for name in ("recency", "max_history", "allow_repeats", "log_columns")}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        offsets, text, is_trained = (
            load_array(folder / f"item_{name}.npy") for name in ("offsets", "text", "is_trained")
        )
        return cls(Texts(offsets, text), is_trained, **options)


FEATURIZER = HistoryFeaturizer
