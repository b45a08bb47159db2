"""Featurises one row."""

from typing import Any

from topk_train.data.featurizers.base import Featurizer
from topk_train.errors import UserError
from topk_train.models.inputs import Inputs, to_inputs


def single_row_inputs(featurizer: Featurizer, raw: Any) -> Inputs | None:
    """The encoder's inputs for one row, or None if the row is refused or has no known feature."""
    try:
        features = featurizer.transform([raw])
    except UserError:
        return None
    return to_inputs(features) if features.bags is not None and len(features.bags.ids) else None
