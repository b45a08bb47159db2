"""Converts one cell of a table. A `ValueError` gives the cause; the caller adds the row and the column."""

import math
import re
import sys
import unicodedata
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

# How R, SQL, spreadsheets and pandas write a missing number. In a category column these are ordinary values.
MISSING_NUMBERS = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "?"})
TRUTH_VALUES = {"false": 0.0, "true": 1.0}
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def is_missing(value: Any) -> bool:
    """Whether `value` is None, NaN, NaT or pandas' NA."""
    if isinstance(value, date | float | Decimal | np.generic):
        return bool(value != value)
    return value is None or type(value).__name__ == "NAType"


def to_text(value: Any) -> str:
    """A cell as text. A missing value is empty, and a list of strings is joined by spaces."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, list | tuple | np.ndarray) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    if isinstance(value, list | tuple | np.ndarray | dict | bytes):
        raise ValueError(f"expected text, as in the rows before, but got {value!r:.60}")
    return str(value)


def to_category(value: Any) -> str:
    """A cell as the name of a category, which is the same whether it came from a frame, JSON or CSV.

    >>> to_category(3), to_category("3.0"), to_category(True), to_category("TRUE"), to_category(None)
    ('3', '3', 'true', 'true', '')
    """
    if isinstance(value, list | tuple | set | np.ndarray | dict | bytes):
        raise ValueError(f"expected one category, but got {value!r:.60}; a column of lists can go in text_columns")
    name = to_text(value).strip()
    if not name.isascii():
        name = unicodedata.normalize("NFC", name.encode(errors="replace").decode())
    elif name.lower() in TRUTH_VALUES:
        name = name.lower()
    elif _WHOLE_FLOAT.fullmatch(name):  # pandas turns whole numbers into floats when one of them is missing.
        name = name.removesuffix(".0")
    return sys.intern(name)  # The rows of one category then share one string.


def seconds_since_1970(day: date) -> float:
    """A date or time as a number. One with no time zone counts as UTC."""
    moment = day if isinstance(day, datetime) else datetime(day.year, day.month, day.day)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        cell = cell.strip()
    if cell.lower() in MISSING_NUMBERS:
        return math.nan
    if cell.lower() in TRUTH_VALUES:
        return TRUTH_VALUES[cell.lower()]
    if _ISO_DATE.match(cell):
        return seconds_since_1970(datetime.fromisoformat(cell.replace("/", "-")))
    return float(cell.replace("\N{MINUS SIGN}", "-"))


def to_number(value: Any) -> float:
    """A cell as a number, or NaN if it is missing. Dates and durations count in seconds.

    >>> to_number("2.5"), to_number("N/A"), to_number(True), to_number("1970-01-02")
    (2.5, nan, 1.0, 86400.0)
    """
    try:
        if isinstance(value, str):
            return _parse_number(value)
        if is_missing(value):
            return math.nan
        if isinstance(value, date):
            return seconds_since_1970(value)
        if isinstance(value, timedelta):
            return value.total_seconds()
        if isinstance(value, Real | Decimal | np.bool_):
            return float(value)
    except (ValueError, OverflowError, TypeError):
        pass
    raise ValueError(
        f"{value!r:.40} is not a number; write it as 1234.5 (a date as 2024-02-01), leave the cell empty, or "
        "train with the column in category_columns"
    )
