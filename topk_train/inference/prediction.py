"""`Prediction`, the answer for one row."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Prediction:
    """The answer for one row.

    Attributes:
        labels: The labels as the training data spelled them, best first.
        scores: Their scores, which are comparable within one row only.
        probabilities: For each label, the calibrated probability that it is a true one; None unless asked for.
        blind: Whether the row had no word or feature that the model knows. The labels are then the commonest ones,
            and their scores and probabilities are their shares of the training rows. Only a bag with a bias says so.
        names: Each label's text, or "" for a label without one; None if the model has no label texts.
        reasons: None unless asked for. For each label, a dict with `words`: the parts of the input that add most to a
            bag's score, each with its `word` and `weight`. A second stage adds `name_match`, with the `name` and the
            `share` of it that stands in the text, and `similar_rows`: training rows that have the label, each with its
            `id` and `similarity`.
    """

    labels: list[str]
    scores: list[float]
    probabilities: list[float] | None = None
    blind: bool = False
    names: list[str] | None = None
    reasons: list[dict[str, Any]] | None = None

    def to_json(self) -> dict[str, Any]:
        """The fields that are set, as JSON values."""
        fields = ("labels", "names", "scores", "probabilities", "reasons")
        lists = {name: values for name in fields if (values := getattr(self, name)) is not None}
        return lists | {"blind": True} if self.blind else lists

    def reasons_as_text(self) -> list[str] | None:
        """Each label's reasons as a line of JSON, for a table's cell."""
        return None if self.reasons is None else [json.dumps(reason, ensure_ascii=False) for reason in self.reasons]
