"""Decides which columns of a table are text, categories and numbers, and converts them."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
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
from topk_train.data.reading.cells import is_missing, to_category, to_number, to_text
from topk_train.data.reading.formats.columns import NO_INPUTS, TEXT_NAMES, ColumnFinder, listed
from topk_train.data.reading.frames import Frame, plain_name, plain_values
from topk_train.data.reading.options import ROLE_OPTIONS, ReadOptions
from topk_train.data.reading.tally import Tally
from topk_train.data.texts import Texts

logger = logging.getLogger(__name__)

WORDS_OF_A_TEXT = 4  # Names of categories are shorter, as "Home & Garden" and "New South Wales" are.
# Such as 1,5 or $1,200 or 15% or 01/02/2024. These are refused with their line, rather than taken for categories.
_OTHER_NUMBER_SPELLING = re.compile(r"[-+−(]?[$€£¥]? ?[-−]?\d[\d.,'’\s]*[%$€£¥]?[-)]?|\d\d?[-/]\d\d?[-/]\d{4}.*")
_CODE = re.compile(r"0\d+")  # A leading zero marks a code, such as a postcode.


class _Profile:
    """What a column holds, gathered from all its cells a batch at a time."""

    def __init__(self, name: str) -> None:
        self.name, self.strings = name, Tally(4096)
        self.filled = self.numbers = 0
        self.is_categorical = self.is_nested = self.has_lists = self.has_codes = self.has_gaps = False

    def observe(self, frame: Frame) -> None:
        values = plain_values(frame.columns[self.name])
        numbers = np.asarray(values if isinstance(values, np.ndarray) else self._sort(values, frame.is_typed), float)
        found = int(np.count_nonzero(~np.isnan(numbers)))
        self.filled, self.numbers = self.filled + found, self.numbers + found
        self.has_gaps |= len(numbers) < len(frame) or not (np.abs(numbers) <= LARGEST_VALUE).all()
        self.is_categorical |= frame.is_categorical(self.name)

    def _sort(self, cells: list[Any], is_typed: bool) -> list[float]:
        """Count the strings among `cells`, and return the numbers."""
        numbers, strings = [], Counter[str]()
        for cell in cells:
            if isinstance(cell, str):
                strings[cell.strip()[:200]] += 1
            elif isinstance(cell, Real | Decimal | np.bool_ | date | timedelta):
                numbers.append(_spelled_number(cell) or 0)
            elif not is_missing(cell):
                self.has_lists |= isinstance(cell, list | tuple | np.ndarray)
                try:
                    strings[to_text(cell).strip()[:200]] += 1
                except ValueError:
                    self.is_nested = True
        del strings[""]
        for cell in () if is_typed else list(strings):
            self.has_codes |= bool(_CODE.fullmatch(cell))
            if (number := _spelled_number(cell)) is not None:
                numbers += [number] * strings.pop(cell)
        self.filled += strings.total()
        self.strings.add(strings)
        return numbers

    def role(self, is_alone: bool) -> str | None:
        """The option that the column belongs in. None if it is empty, or holds nested values."""
        has_text_name, counts = plain_name(self.name) in TEXT_NAMES, self.strings.counts
        if self.is_categorical:
            return "text_columns" if has_text_name else "category_columns"
        if 2 * self.numbers > self.filled and not self.has_codes:
            return "number_columns"  # Its other cells are then mistakes, and get a message.
        if not self.filled or self.is_nested:
            return None
        # Neither long strings, nor phrases that seldom repeat, would do well as categories.
        mean_words = sum(len(split_words(cell)) for cell in counts) / max(1, len(counts))
        is_text = mean_words >= WORDS_OF_A_TEXT or (mean_words > 1.5 and 2 * len(counts) > counts.total())
        return "text_columns" if is_text or is_alone or has_text_name or self.has_lists else "category_columns"


def _spelled_number(cell: Any) -> float | None:
    try:
        return to_number(cell)
    except ValueError:
        return np.inf if not isinstance(cell, str) or _OTHER_NUMBER_SPELLING.fullmatch(cell) else None


def _usual_texts_first(name: str) -> int:
    return TEXT_NAMES.index(plain_name(name)) if plain_name(name) in TEXT_NAMES else len(TEXT_NAMES)


def infer_roles(names: Sequence[str], frames: Iterable[Frame], options: ReadOptions, where: str) -> ReadOptions:
    """`options` with a role for each of the columns `names` that they do not name. The result is logged.

    `frames` are all the training rows, so that their order cannot matter. `where` names the table in messages.
    """
    finder = ColumnFinder(names, where)
    roles = {option: finder.all_stated(options, option) for option in ROLE_OPTIONS}
    taken = {name for stated in roles.values() for name in stated}
    others = [name for name in names if name not in taken]
    profiles: list[_Profile] = []
    if options.other_columns == "ignore" or options.dense_columns:
        candidates = [] if options.text_columns or options.dense_columns else finder.usual(TEXT_NAMES)
        found = {name: "text_columns" for name in candidates if name in others}
    else:
        candidates = sorted((name for name in others if plain_name(name) not in NO_INPUTS), key=_usual_texts_first)
        is_alone = len(candidates) == 1 and not options.input_columns
        profiles = list(map(_Profile, candidates))
        for frame in (frame.with_columns(candidates) for frame in frames):
            for profile in profiles:
                profile.observe(frame)
        found = {profile.name: role for profile in profiles if (role := profile.role(is_alone))}
    for name, role in found.items():
        roles[role].append(name)
    if not any(roles.values()):
        fix = "Name the inputs with text_columns, category_columns or number_columns"
        raise finder.fail("no column holds text, categories or numbers", fix)
    has_gaps = any(profile.has_gaps for profile in profiles if profile.name in found)
    if not options.input_columns and set(found.values()) == {"number_columns"} and not has_gaps:
        roles |= {"number_columns": [], "dense_columns": [name for name in names if name in found]}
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
            raise frame.error(
                int(is_finite.argmin()), name, "the number is missing (NaN), infinite or too large, and no training "
                "row had such a value; fill it in, or train with the columns in number_columns",
            )  # fmt: skip
        matrix[:, place] = numbers
    return matrix


def joined_texts(frame: Frame, names: Sequence[str]) -> list[str]:
    """Each row's cells in these columns, stripped and joined by spaces."""
    columns = list(map(frame.cells, names))
    for place, name in enumerate(names):
        if set(map(type, columns[place])) != {str}:
            columns[place] = frame.convert(name, to_text)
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
