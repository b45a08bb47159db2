"""Decides which columns of a table are text, categories and numbers, and converts them."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from topk_train.data.chunk import RawInputs
from topk_train.data.column_rows import ColumnRows
from topk_train.data.featurizers.words import split_words
from topk_train.data.raw_rows import LARGEST_VALUE
from topk_train.data.reading.cells import MISSING_NUMBERS, is_missing, to_category, to_number, to_text
from topk_train.data.reading.formats.columns import (
    FIRST_LABEL_NAMES,
    ID_NAMES,
    TEXT_NAMES,
    ColumnFinder,
    listed,
    plain_name,
)
from topk_train.data.reading.frames import Frame, plain_values
from topk_train.data.reading.options import ROLE_OPTIONS, ReadOptions
from topk_train.data.texts import Texts
from topk_train.errors import UserError

logger = logging.getLogger(__name__)

WORDS_OF_A_TEXT = 4  # Names of categories are shorter, as "Home & Garden" and "New South Wales" are.
# Such columns hold row numbers, ids or the answers. "Unnamed: 0" is the index of a frame that went through CSV.
_NO_INPUTS = ("", "unnamed:_0", "_index_level_0_", *ID_NAMES, *FIRST_LABEL_NAMES)
# Such as 1,5 or $1,200 or 15% or 01/02/2024. These are refused with their line, rather than taken for categories.
_OTHER_NUMBER_SPELLING = re.compile(r"[-+−(]?[$€£¥]? ?[-−]?\d[\d.,'’\s]*[%$€£¥]?[-)]?|\d\d?[-/]\d\d?[-/]\d{4}.*")
_CODE = re.compile(r"0\d+")  # A leading zero marks a code, such as a postcode.


def _spells_a_number(cell: str) -> bool:
    try:
        to_number(cell)
    except ValueError:
        return _OTHER_NUMBER_SPELLING.fullmatch(cell) is not None
    return True


def _holds_numbers(counts: Counter[str]) -> bool:
    """Whether most cells of a CSV column are numbers. The others are then mistakes, and get a message."""
    filled = {cell: count for cell, count in counts.items() if cell.lower() not in MISSING_NUMBERS}
    numbers = sum(count for cell, count in filled.items() if _spells_a_number(cell))
    return 2 * numbers > sum(filled.values()) and not any(map(_CODE.fullmatch, filled))


def _holds_text(counts: Counter[str]) -> bool:
    """Whether strings are long, or else are phrases that seldom repeat. Neither would do well as categories."""
    mean_words = sum(len(split_words(cell)) for cell in counts) / len(counts)
    seldom_repeat = 2 * len(counts) > counts.total()
    return mean_words >= WORDS_OF_A_TEXT or (mean_words > 1.5 and seldom_repeat)


def _role_of(frame: Frame, name: str, is_alone: bool) -> str | None:
    """The option that a column belongs in, from all its cells. None if it is empty, or holds nested values."""
    if frame.is_categorical(name):
        return "text_columns" if plain_name(name) in TEXT_NAMES else "category_columns"
    values = plain_values(frame.columns[name])
    if isinstance(values, np.ndarray):
        return None if np.isnan(values).all() else "number_columns"
    filled = [value for value in values if not is_missing(value) and not (isinstance(value, str) and not value.strip())]
    if not filled:
        return None
    numbers = sum(isinstance(value, Real | Decimal | np.bool_ | date | timedelta) for value in filled)
    if 2 * numbers > len(filled):
        return "number_columns"
    try:
        counts = Counter(to_text(value).strip() for value in filled)
    except ValueError:
        return None
    if not frame.is_typed and _holds_numbers(counts):
        return "number_columns"
    has_lists = any(isinstance(value, list | tuple | np.ndarray) for value in filled)
    is_text = is_alone or has_lists or plain_name(name) in TEXT_NAMES or _holds_text(counts)
    return "text_columns" if is_text else "category_columns"


def _usual_texts_first(name: str) -> int:
    return TEXT_NAMES.index(plain_name(name)) if plain_name(name) in TEXT_NAMES else len(TEXT_NAMES)


def infer_roles(frame: Frame, options: ReadOptions, where: str, skipped: Collection[str] = ()) -> ReadOptions:
    """`options` with a role for each column of `frame` that they do not name. The result is logged.

    Args:
        frame: All the training rows, so that their order cannot matter.
        options: The roles that the user has stated. With `other_columns="ignore"`, no column is added.
        where: The table's name in messages.
        skipped: Columns that serve another purpose, such as splitting the rows.
    """
    finder = ColumnFinder(list(frame.columns), where)
    roles = {option: finder.all_stated(options, option) for option in ROLE_OPTIONS}
    taken = {*skipped, *(name for names in roles.values() for name in names)}
    others = [name for name in frame.columns if name not in taken]
    if options.other_columns == "ignore" or options.dense_columns:
        candidates = [] if options.text_columns or options.dense_columns else finder.usual(TEXT_NAMES)
        found = {name: "text_columns" for name in candidates if name in others}
    else:
        candidates = sorted((name for name in others if plain_name(name) not in _NO_INPUTS), key=_usual_texts_first)
        is_alone = len(candidates) == 1 and not options.input_columns
        found = {name: role for name in candidates if (role := _role_of(frame, name, is_alone))}
    for name, role in found.items():
        roles[role].append(name)
    if not any(roles.values()):
        raise finder.fail(
            "no column holds text, categories or numbers",
            "Name the inputs with text_columns, category_columns or number_columns",
        )

    if not options.input_columns and set(found.values()) == {"number_columns"}:
        in_order = [name for name in frame.columns if name in found]
        if all((np.abs(_numbers(frame, name)) <= LARGEST_VALUE).all() for name in in_order):
            roles |= {"number_columns": [], "dense_columns": in_order}
    chosen = "; ".join(f"{option}={listed(names)}" for option, names in roles.items() if names)
    unused = [name for name in others if name not in found]
    logger.info("%s: %s%s", where, chosen, f"; not used: {listed(unused)}" if unused else "")
    settled: dict[str, Any] = {option: names or None for option, names in roles.items()}
    return replace(options, **settled, other_columns="ignore")


def _numbers(frame: Frame, name: str) -> np.ndarray:
    values = plain_values(frame.columns[name])
    return np.asarray(values if isinstance(values, np.ndarray) else frame.convert(name, to_number), np.float64)


def _dense_matrix(frame: Frame, names: Sequence[str]) -> np.ndarray:
    matrix = np.empty((len(frame), len(names)), np.float32)
    for place, name in enumerate(names):
        numbers = _numbers(frame, name)
        if not (is_finite := np.abs(numbers) <= LARGEST_VALUE).all():
            raise UserError(
                f"{frame.locate(int(is_finite.argmin()))}, {name!r}: the number is missing (NaN), infinite or too "
                "large, and no training row had such a value; fill it in, or train with the columns in number_columns"
            )
        matrix[:, place] = numbers
    return matrix


def joined_texts(frame: Frame, names: Sequence[str]) -> list[str]:
    """Each row's cells in these columns, stripped and joined by spaces."""
    columns = [frame.convert(name, to_text) for name in names]
    if len(columns) == 1:
        return list(map(str.strip, columns[0]))
    return [" ".join(filter(None, map(str.strip, cells))) for cells in zip(*columns, strict=True)]


def read_columns(frame: Frame, options: ReadOptions, where: str) -> RawInputs:
    """The columns that `options` names, as a dense matrix, as texts, or else as `ColumnRows`."""
    finder = ColumnFinder(list(frame.columns), where)
    text_names, category_names, number_names, dense_names = (finder.all_stated(options, key) for key in ROLE_OPTIONS)
    if dense_names:
        return _dense_matrix(frame, dense_names)
    if not (category_names or number_names):
        return joined_texts(frame, text_names)
    categories = np.empty((len(frame), len(category_names)), object)
    for place, name in enumerate(category_names):
        categories[:, place] = frame.convert(name, to_category)
    numbers = np.empty((len(frame), len(number_names)))
    for place, name in enumerate(number_names):
        numbers[:, place] = _numbers(frame, name)
    texts = Texts.of(joined_texts(frame, text_names)) if text_names else None
    return ColumnRows(texts, options.category_columns or [], categories, options.number_columns or [], numbers)
