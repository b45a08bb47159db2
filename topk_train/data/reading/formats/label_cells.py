"""Turns a cell, or a JSON value, into label names."""

import ast
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain
from typing import Any

from topk_train.data.reading.formats.columns import plain_name
from topk_train.data.reading.options import Request

logger = logging.getLogger(__name__)

SEPARATORS = "|;,\n"  # In order of preference: a comma is often part of a name.
_WRITTEN_LIST = re.compile(r"""\[\s*(["'\d].*)?\]""", re.DOTALL)


def clean_name(name: str) -> str:
    """Without the space around it, and with accents composed, so that a label matches however it was typed."""
    if name.isascii():
        return name.strip()
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip().strip("\ufeff\u200b")


def _name(value: object) -> str:
    if isinstance(value, str):
        return clean_name(value)
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | Decimal):
        return str(value)
    raise ValueError(f"a label must be a string or a number, but got {value!r:.60}")


def _written_list(cell: str) -> list[Any] | None:
    """The list in a cell such as ["a", "b"] or ['a', 'b'], which is how pandas writes a column of lists."""
    if not _WRITTEN_LIST.fullmatch(cell):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy leaves out the commas, and Python would then join the strings.
            parsed = ast.literal_eval(re.sub(r"""(?<=[^,\s\[]['"])\s+(?=['"])""", ",", cell))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return parsed if isinstance(parsed, list) else None


class LabelCells:
    def __init__(self, column: str, path: object, request: Request) -> None:
        self.column, self.path, self.request = column, path, request
        name = plain_name(column)
        self.holds_several = (name.endswith("s") and not name.endswith(("ss", "us"))) or name == "target_ind"

    def settle_separator(self, cells: Sequence[object]) -> None:
        """With no stated separator, a column with a plural name is split at the first of SEPARATORS that it holds."""
        if self.request.options.label_separator is not None:
            return
        written = "".join(cell for cell in cells if isinstance(cell, str) and _written_list(cell.strip()) is None)
        separator = next((separator for separator in SEPARATORS if separator in written), None)
        if separator and self.holds_several:
            self.request.options = replace(self.request.options, label_separator=separator)
            logger.info(
                "%s: splitting %r into labels at %r (label_separator=none keeps cells whole)",
                self.path, self.column, separator,
            )  # fmt: skip
        elif separator and self.request.is_first("separator"):
            logger.warning(
                "%s: each cell of %r is one label, though some hold %r; to split them, set label_separator=%r",
                self.path, self.column, separator, separator,
            )  # fmt: skip

    @staticmethod
    def are_clean_lists(cells: Sequence[Any]) -> bool:
        """Whether `names` would return every cell as it is, which is the usual case in JSON and Parquet."""
        if set(map(type, cells)) != {list}:
            return False
        names = list(chain.from_iterable(cells))
        if set(map(type, names)) != {str}:
            return False
        return all(names) and all(map(str.isascii, names)) and list(map(str.strip, names)) == names

    def names(self, cell: object) -> list[str]:
        items: Any = cell
        if isinstance(cell, str):
            separator = self.request.options.label_separator
            items = [cell] if separator == "none" else _written_list(cell.strip())
            if items is None:
                items = [cell] if separator is None else cell.split(separator)
        elif not isinstance(cell, list):
            items = [cell]
        return [name for name in map(_name, items) if name]
