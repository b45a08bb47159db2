"""Turns cells into label names. How they are spelled is decided from all the cells of a column."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from topk_train.data.chunk import LabelRows
from topk_train.data.reading.cells import is_missing
from topk_train.data.reading.formats.written_lists import (
    BITS,
    BRACKETED,
    QUOTED,
    TAGS,
    bits_of,
    literal,
    masked,
    split_cell,
    without_types,
)
from topk_train.data.reading.frames import Frame, plain_name
from topk_train.data.reading.options import Request
from topk_train.data.reading.tally import Tally
from topk_train.data.rows import keep_entries, offsets_of
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

SEPARATORS = "|;,\n"  # The likeliest first: a comma is often part of a name, and a bar hardly ever.
KEY_NAMES = ("uri", "label", "uid", "name", "id", "tag", "category", "class")  # What names a label in a record.
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|([^,]+))""")
_QUOTED_ITEMS = re.compile(rf"{QUOTED}(?:,\s*{QUOTED})*")
_SPACELESS = re.compile(r"(?:[\d.]++|\w++:\S++|#\w\S*+|\s)*+")  # No number, URI or hashtag holds a space.
_ONE_WORD = re.compile(r".[^\W\d][\w/(-]*.")  # such as [Bug] or set()
_HALF_OPEN_RANGE = re.compile(r"\[[-+.\deinf]+, ?[-+.\deinf]+\)|\([-+.\deinf]+, ?[-+.\deinf]+\]")
_MARKS = BITS | dict.fromkeys(("", "no", "n", "f"), False) | dict.fromkeys(("yes", "y", "t", "x"), True)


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
        self._shows_lists = self.holds_several  # Without any such sign, the brackets of [Bug] are part of its name.
        self._ranges = 0  # Among cells such as [0, 10), the cell [10, 20] is a range too.
        self._examples: dict[str, tuple[str, str]] = {}  # a cell that holds each separator, and where it is
        self._widths: dict[int, str] | None = {}  # where each length of vector is; None once a cell is no vector
        self._pairs: set[tuple[bool, bool]] = set()

    def _plain(self, cell: Any) -> Any:
        """A cell of text without the space around it, and with any list that it holds in plain brackets."""
        if not isinstance(cell, str) or (cell := cell.strip())[-1:] not in ")]};'\"" or self.separator == "none":
            return cell
        return f"[{cell}]" if self.holds_several and _QUOTED_ITEMS.fullmatch(cell) else without_types(cell)

    def observe(self, frame: Frame, column: str) -> None:
        if self._widths is None and "list" in str(getattr(frame.columns[column], "type", "")):
            return  # Lists leave nothing more to decide.
        cells = list(map(self._plain, frame.cells(column)))
        for row, cell in enumerate(cells):
            if self._widths is None or (bits := bits_of(cell)) is None:
                self._widths = None
                break
            if len(bits) == 2:
                self._pairs.add((bits[0], bits[1]))
            if bits and len(bits) not in self._widths:
                self._widths[len(bits)] = frame.locate(row)
        strings = Counter(cell for cell in cells if isinstance(cell, str))
        del strings[""]
        self._filled += strings.total()
        for cell in [cell for cell in strings if cell[-1] in ")]}>"]:
            if literal(cell) is not None:
                self._bracketed += strings.pop(cell)
                self._shows_lists = True
            elif BRACKETED.fullmatch(cell):
                self._bracketed += strings[cell]
                self._shows_lists |= not _ONE_WORD.fullmatch(cell)
            elif _HALF_OPEN_RANGE.fullmatch(cell):
                self._ranges += strings[cell]
        self._strings.add(strings)
        joined = masked("\0".join(strings))
        for separator in (one for one in SEPARATORS + " " if one in joined and one not in self._examples):
            holders = {cell for cell in strings if separator in masked(cell)}
            row = next(row for row, cell in enumerate(cells) if isinstance(cell, str) and cell in holders)
            self._examples[separator] = cells[row], frame.locate(row)

    def settle(self) -> None:
        """Decide how the cells are spelled. What the training files showed holds for cells of the same kind."""
        options, self.is_settled = self.request.options, True
        earlier, widths = options.earlier("label_cells", {}), self._widths or {0: ""}
        if not self.separator and (10 * self._ranges > self._filled or earlier.get("separator") == "none"):
            self.separator = "none"
            self.request.note(label_cells={"separator": "none", "brackets": False, "width": 0})
        if self.separator == "none":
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
        self.has_brackets = 2 * self._bracketed > self._filled and (self._shows_lists or earlier.get("brackets", False))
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
        are_spaceless = any(cells) and all(map(_SPACELESS.fullmatch, cells))
        if may_split and are_spaceless and " " in self._examples and set(present) <= {"\n"}:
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
            rows = [set(map(str.strip, split_cell(cell, separator))) for cell in cells]
            cells_with = Counter(chain.from_iterable(rows))
            sizes[separator] = len(cells_with)
            if any(len(row) > 1 and all(cells_with[part] > 1 for part in row) for row in rows):
                confirmed.append(separator)
        best, *rivals = confirmed or present
        if rival := next((rival for rival in rivals if sizes[rival] < sizes[best]), None):
            raise UserError(f"{self.path}: {self.column!r} can be split in two ways; choose one:" + "".join(
                f"\n  label_separator={option_for(one)} reads {self._examples[one][1]} as "
                f"{split_cell(self._unwrapped(self._examples[one][0]), one)!r:.100}" for one in (best, rival)
            ))  # fmt: skip
        if best == "," and not self.has_brackets and self._look_like_names(cells):
            cell, where = self._examples[best]
            logger.warning("%s: %r is split at commas; if it is one name, set label_separator=none", where, cell[:80])
        logger.info("%s: splitting %r at %r (label_separator=none keeps cells whole)", self.path, self.column, best)
        return best

    def _look_like_names(self, cells: list[str]) -> bool:
        """Whether a few cells recur whose parts never stand alone or change places, as with "Paris, Texas"."""
        if self._strings.counts.total() < 5 * len(cells):
            return False
        rows = [[part.strip() for part in split_cell(cell, ",")] for cell in cells]
        alone, firsts = ({row[0] for row in rows if (len(row) == 1) == is_alone} for is_alone in (True, False))
        return alone.isdisjoint(firsts) and (alone | firsts).isdisjoint(part for row in rows for part in row[1:])

    def settle_separator(self, cells: Sequence[object]) -> None:
        """`observe` and `settle`, for a column that is held in memory."""
        self.observe(Frame({self.column: list(cells)}, len(cells)), self.column)
        self.settle()

    def _unwrapped(self, cell: str) -> str:
        """What stands between a list's brackets."""
        if not (self.has_brackets and BRACKETED.fullmatch(cell)):
            return cell
        return "" if TAGS.fullmatch(cell) else cell[1:-1]

    @staticmethod
    def are_clean_lists(cells: Sequence[Any]) -> bool:
        """Whether `names` would return every cell as it is, which is the usual case in JSON and Parquet."""
        if set(map(type, cells)) != {list} or set(map(type, chain.from_iterable(cells))) != {str}:
            return False
        return all(name and clean_name(name) == name for name in set(chain.from_iterable(cells)))

    def _items(self, cell: str) -> Any:
        if self.separator == "none":
            return [cell]
        if cell[:1] not in "[({<sf":
            return split_cell(cell, self.separator)
        if (value := literal(cell)) is not None:
            return value
        if cell[:1] == "[" and re.search(r"\s\.\.\.\s", cell):
            raise ValueError(f"the list {cell!r:.60} was shortened when it was written; save it with tolist()")
        if self.has_brackets and TAGS.fullmatch(cell):
            return re.findall(r"<([^<>]+)>" if cell[0] == "<" else r"\[([^\[\]]+)\]", cell)
        inner = self._unwrapped(cell)
        if inner != cell and '"' in inner:  # PostgreSQL quotes only the items that need it.
            return ["".join(item) for item in _ITEM.findall(inner)]
        return split_cell(inner, self.separator)

    def names(self, cell: object) -> list[str]:
        items: Any = self._items(self._plain(cell)) if isinstance(cell, str) else cell
        if isinstance(items, dict) and all(mark in (0, 1, None) for mark in items.values()) and "id" not in items:
            items = [name for name, mark in items.items() if mark]
        return [name for name in map(name_of, items if isinstance(items, list) else [items]) if name]

    def rows(self, frame: Frame, column: str) -> LabelRows:
        cells = frame.cells(column)
        if self.width:
            return marked_rows(np.array([bits_of(self._plain(cell)) or [False] * self.width for cell in cells]))
        if set(map(type, cells)) == {str} and self.separator not in ("", "none"):
            joined = "\0".join(["", *cells])
            if not (any(mark in joined for mark in (*"[({<", "&lt;", "\0'", '\0"')) or masked(joined) != joined):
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
    """A cell in a column of 0 and 1, or of no and yes. An empty one is 0."""
    spelled = "" if is_missing(cell) else str(cell).strip().lower()
    if (mark := _MARKS.get(spelled.rstrip("0") if "." in spelled else spelled)) is None:
        raise ValueError(f"expected 0 or 1, but got {cell!r:.40}; mend it, or take the column out of label_columns")
    return mark
