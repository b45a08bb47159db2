"""Turns cells into label names. How they are spelled is decided from all the cells of a column."""

import ast
import json
import logging
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from html.entities import html5
from itertools import chain
from typing import Any

import numpy as np

from topk_train.data.chunk import LabelRows
from topk_train.data.reading.cells import is_missing
from topk_train.data.reading.frames import Frame, plain_name
from topk_train.data.reading.options import Request
from topk_train.data.reading.tally import Tally
from topk_train.data.rows import keep_entries, offsets_of
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

SEPARATORS = "|;,\n"  # The likeliest first: a comma is often part of a name, and a bar hardly ever.
KEY_NAMES = ("uri", "label", "uid", "name", "id", "tag", "category", "class")  # What names a label in a record.
_ENTITY = re.compile(r"&(?:#\w+;|(\w+;))")
_LITERAL = re.compile(r"""\[\s*(["'{\d].*)?\]|c?\(\s*["'].*\)|\{\s*["'].*\}""", re.DOTALL)
_BRACKETED = re.compile(r"\[[^\[\]]*\]|c?\([^()]*\)|\{[^{}]*\}|set\(\)|(?:<[^<>]+>[\s,;|]*)+")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|([^,]+))""")
_NUMBERS = re.compile(r"[\d.\s]*")
_BITS = {"0": False, "0.": False, "0.0": False, "false": False, "1": True, "1.": True, "1.0": True, "true": True}


def clean_name(name: str) -> str:
    """Without the space around it, and with accents composed, so that a label matches however it was typed."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name.encode(errors="replace").decode()).strip().strip("\ufeff\u200b")
    name = name.strip()
    return name[1:-1] if name[:1] == "<" and re.fullmatch(r"<\w+:[^<>\s]+>", name) else name  # <URI> is URI.


def name_of(value: Any) -> str:
    """The label that one value stands for, or "" if it is missing."""
    if isinstance(value, str):
        return clean_name(value)
    if is_missing(value):
        return ""
    if isinstance(value, int | float | Decimal):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).lower()
    if isinstance(value, dict):
        named = {plain_name(str(key)): item for key, item in value.items() if item is not None}
        if keys := [key for key in KEY_NAMES if key in named] or (list(named) if len(named) == 1 else []):
            return name_of(named[keys[0]])
    raise ValueError(f"a label must be a string, a number, or an object with a uri, label, name or id: {value!r:.60}")


def _literal(cell: str) -> Any:
    """The value of a cell such as ["a", "b"] or ('a', 'b'), which is how pandas and R write lists; or else None."""
    if not _LITERAL.fullmatch(cell):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy leaves out the commas, and Python would then join the strings.
            inner = re.sub(r"""(?<=[^,:\s\[({]['"])\s+(?=['"])""", ",", cell.removeprefix("c"))[1:-1]
            return ast.literal_eval(f"{{{inner}}}" if re.match(r"""\{\s*['"][^'"]*['"]\s*:""", cell) else f"[{inner}]")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _bits(cell: Any) -> list[bool] | None:
    """A cell that lists nothing but 0 and 1, in any spelling, as bools."""
    items = re.findall(r"[^\s,;|\[\](){}]+", cell) if isinstance(cell, str) else [] if is_missing(cell) else cell
    bits = [_BITS.get(str(item).lower()) for item in items] if isinstance(items, list) else [None]
    return None if None in bits else bits  # type: ignore[return-value]


def _masked(text: str) -> str:
    """The text with NUL for the semicolon of each HTML entity, such as &amp;, which separates nothing."""
    return _ENTITY.sub(lambda found: found[0] if found[1] and found[1] not in html5 else found[0][:-1] + "\0", text)


def _parts(cell: str, separator: str) -> list[str]:
    if separator == ";" and "&" in cell:
        return [part.replace("\0", ";") for part in _masked(cell).split(";")]
    return cell.split(None if separator == " " else separator) if separator else [cell]


class LabelCells:
    """Reads one column of labels. Give every cell to `observe`, then call `settle`, and then `rows`."""

    def __init__(self, column: str, path: object, request: Request) -> None:
        self.column, self.path, self.request = column, path, request
        name = plain_name(column)
        self.holds_several = (name.endswith("s") and not name.endswith(("ss", "us"))) or name == "target_ind"
        self.separator = request.options.label_separator or ""
        self.is_settled = False
        self.has_brackets = False  # whether cells are lists with no quotes, such as [tea, hot] and <tea><hot>
        self.width = 0  # If cells are vectors of 0 and 1, their length. The labels are then the places of the ones.
        self._strings = Tally(50_000)  # the cells that may need splitting
        self._filled = self._bracketed = 0
        self._examples: dict[str, tuple[str, str]] = {}  # a cell that holds each separator, and where it is
        self._widths: dict[int, str] | None = {}  # where each length of vector is; None once a cell is no vector
        self._pairs: set[tuple[bool, bool]] = set()

    def observe(self, frame: Frame, column: str) -> None:
        if self._widths is None and "list" in str(getattr(frame.columns[column], "type", "")):
            return  # Lists leave nothing more to decide.
        cells = frame.cells(column)
        for row, cell in enumerate(cells):
            if self._widths is None or (bits := _bits(cell)) is None:
                self._widths = None
                break
            if len(bits) == 2:
                self._pairs.add((bits[0], bits[1]))
            if bits and len(bits) not in self._widths:
                self._widths[len(bits)] = frame.locate(row)
        strings = Counter(cell.strip() for cell in cells if isinstance(cell, str))
        del strings[""]
        self._filled += strings.total()
        for cell in [cell for cell in strings if cell[-1] in ")]}>"]:
            if _literal(cell) is not None:
                self._bracketed += strings.pop(cell)
            elif _BRACKETED.fullmatch(cell):
                self._bracketed += strings[cell]
        self._strings.add(strings)
        joined = _masked("\0".join(strings))
        for separator in (one for one in SEPARATORS + " " if one in joined and one not in self._examples):
            row = next(row for row, cell in enumerate(cells) if isinstance(cell, str) and cell.strip() in strings
                       and separator in _masked(cell.strip()))  # fmt: skip
            self._examples[separator] = cells[row], frame.locate(row)

    def settle(self) -> None:
        """Decide how the cells are spelled. What the training files showed holds for cells of the same kind."""
        options, self.is_settled = self.request.options, True
        earlier, widths = options.earlier("label_cells", {}), self._widths or {0: ""}
        if options.label_separator == "none":
            return
        # A longer vector would repeat a label, but [0, 1] in every row may as well name the labels 0 and 1.
        pairs_are_marks = earlier["width"] == 2 if earlier else len(self._pairs) > 1
        if len(widths) == 1 and max(widths) > (1 if pairs_are_marks else 2):
            self.width = max(widths)
            logger.info("%s: each cell of %r marks %d labels by position", self.path, self.column, self.width)
        if self.width and earlier.get("width"):
            widths = {earlier["width"]: "the training files"} | widths
        if len(widths) > 1 and max(widths) > 2:
            raise UserError(
                f"{[*widths.values()][1]}: {self.column!r} holds lists of 0 and 1, of {min(widths)} to {max(widths)} "
                "entries; give each row one entry for every label, or list its labels"
            )
        self.has_brackets = 2 * self._bracketed > self._filled
        if not (self.separator or self.width):
            applies = earlier.get("separator") is not None and earlier["brackets"] == self.has_brackets
            self.separator = earlier["separator"] if applies else self._find_separator()
        is_open = not self.separator and self._examples.keys() <= {" "}  # A later file may be the first to show one.
        separator = None if is_open else self.separator
        self.request.note(label_cells={"separator": separator, "brackets": self.has_brackets, "width": self.width})

    def _find_separator(self) -> str:
        """The likeliest separator among those whose parts also occur elsewhere. One with fewer labels is a rival."""
        cells = [self._unwrapped(cell) for cell in self._strings.counts]
        present = [separator for separator in SEPARATORS if separator in self._examples]
        may_split = self.holds_several or self.has_brackets
        are_numbers = any(cells) and all(map(_NUMBERS.fullmatch, cells))
        if may_split and are_numbers and " " in self._examples and set(present) <= {"\n"}:
            return " "
        if not (present and may_split):
            if may_split and 2 * sum(" " in cell for cell in cells) > len(cells):
                present.append(" ")
            if present and self.request.is_first("separator"):
                logger.warning(
                    "%s: each cell of %r is one label, though some hold %r; to split them, set label_separator=%s",
                    self.path, self.column, present[0], option_for(present[0]),
                )  # fmt: skip
            return ""
        sizes, confirmed = {}, []
        for separator in present if len(present) > 1 else ():
            rows = [set(map(str.strip, _parts(cell, separator))) for cell in cells]
            cells_with = Counter(chain.from_iterable(rows))
            sizes[separator] = len(cells_with)
            if any(len(row) > 1 and all(cells_with[part] > 1 for part in row) for row in rows):
                confirmed.append(separator)
        best, *rivals = confirmed or present
        if rival := next((rival for rival in rivals if sizes[rival] < sizes[best]), None):
            raise UserError(f"{self.path}: {self.column!r} can be split in two ways; choose one:" + "".join(
                f"\n  label_separator={option_for(one)} reads {self._examples[one][1]} as "
                f"{_parts(self._unwrapped(self._examples[one][0].strip()), one)!r:.100}" for one in (best, rival)
            ))  # fmt: skip
        logger.info("%s: splitting %r at %r (label_separator=none keeps cells whole)", self.path, self.column, best)
        return best

    def settle_separator(self, cells: Sequence[object]) -> None:
        """`observe` and `settle`, for a column that is held in memory."""
        self.observe(Frame({self.column: list(cells)}, len(cells)), self.column)
        self.settle()

    def _unwrapped(self, cell: str) -> str:
        """What stands between a list's brackets."""
        if not (self.has_brackets and _BRACKETED.fullmatch(cell)):
            return cell
        return "" if cell[0] in "<s" else cell.removeprefix("c")[1:-1]

    @staticmethod
    def are_clean_lists(cells: Sequence[Any]) -> bool:
        """Whether `names` would return every cell as it is, which is the usual case in JSON and Parquet."""
        if set(map(type, cells)) != {list} or set(map(type, chain.from_iterable(cells))) != {str}:
            return False
        return all(name and clean_name(name) == name for name in set(chain.from_iterable(cells)))

    def _items(self, cell: str) -> Any:
        if self.separator == "none":
            return [cell]
        if cell[:1] not in "[({<cs":
            return _parts(cell, self.separator)
        if (value := _literal(cell)) is not None:
            return value
        if cell[:1] == "[" and re.search(r"\s\.\.\.\s", cell):
            raise ValueError(f"the list {cell!r:.60} was shortened when it was written; save it with tolist()")
        if cell[:1] == "<" and self.has_brackets and _BRACKETED.fullmatch(cell):
            return re.findall(r"<([^<>]+)>", cell)
        inner = self._unwrapped(cell)
        if inner != cell and '"' in inner:  # PostgreSQL quotes only the items that need it.
            return ["".join(item) for item in _ITEM.findall(inner)]
        return _parts(inner, self.separator)

    def names(self, cell: object) -> list[str]:
        items: Any = self._items(cell.strip()) if isinstance(cell, str) else cell
        if isinstance(items, dict) and all(mark in (0, 1, None) for mark in items.values()) and "id" not in items:
            items = [name for name, mark in items.items() if mark]
        return [name for name in map(name_of, items if isinstance(items, list) else [items]) if name]

    def rows(self, frame: Frame, column: str) -> LabelRows:
        cells = frame.cells(column)
        if self.width:
            return marked_rows(np.array([_bits(cell) or [False] * self.width for cell in cells]))
        if set(map(type, cells)) == {str} and self.separator not in ("", "none"):
            joined = "".join(cells)
            if not (any(mark in joined for mark in "[({<") or _masked(joined) != joined):
                return cleaned_rows([cell.split(None if self.separator == " " else self.separator) for cell in cells])
        return LabelRows.of(cells if self.are_clean_lists(cells) else frame.convert(column, self.names))


def cleaned_rows(rows: Sequence[Sequence[str]]) -> LabelRows:
    """Lists of names as they are written. Each distinct name is cleaned once, and empty ones are dropped."""
    labels = LabelRows.of(rows)
    distinct = LabelRows.of([["", *map(clean_name, labels.names or ())]])
    ids = distinct.rows.ids[1:][labels.rows.ids] - 1
    return LabelRows(keep_entries(Ragged(labels.rows.offsets, ids), ids >= 0), (distinct.names or [])[1:])


def option_for(separator: str) -> str:
    """How to write a separator as the value of `label_separator`."""
    return {" ": "space", "\t": "tab", "\n": "newline"}.get(separator, repr(separator))


def marked_rows(marks: np.ndarray, names: Sequence[str] | None = None) -> LabelRows:
    """The labels in a matrix with a row for each example, and a column for each label that is true where it applies."""
    rows = Ragged(offsets_of(np.count_nonzero(marks, axis=1)), np.nonzero(marks)[1].astype(np.int32))
    return LabelRows(rows, names, marks.shape[1] if names is None else 0)


def to_mark(cell: Any) -> bool:
    """A cell in a column of 0 and 1. An empty one is 0."""
    if (mark := _BITS.get("0" if is_missing(cell) else str(cell).strip().lower() or "0")) is None:
        raise ValueError(f"expected 0 or 1, but got {cell!r:.40}; mend it, or take the column out of label_columns")
    return mark
