"""How programs write a list into one cell of text: JSON, Python, NumPy, R, PostgreSQL and tags in brackets."""

import ast
import json
import re
import warnings
from html.entities import html5
from typing import Any

from topk_train.data.reading.cells import is_missing

BITS = {"0": False, "0.": False, "0.0": False, "false": False, "1": True, "1.": True, "1.0": True, "true": True}
_SQUARE_TAG = r"""\[++[^\[\],"']++\]++[\s,;|]*+"""
TAGS = re.compile(rf"(?:<[^<>]+>[\s,;|]*)+|(?:{_SQUARE_TAG}){{2,}}|(?=\[\[){_SQUARE_TAG}|(?:frozen)?set\(\)")
BRACKETED = re.compile(rf"\[[^\[\]]*\]|\([^()]*\)|\{{[^{{}}]*\}}|{TAGS.pattern}")
QUOTED = r"""(?:"[^"]*"|'[^']*')"""
_LITERAL = re.compile(r"""\[\s*((?:["'{\d]|nan\b|None\b).*)?\]|\(\s*["'].*\)|\{\s*["'].*\}""", re.DOTALL)
# Such as array([1, 2], dtype=int32), frozenset({'a'}), and R's c("a", "b") and character(0).
_TYPED_LIST = re.compile(
    r"""(?:array|tensor|list|frozenset)\([\[{](.*)[\]}](?:,\s*\w+=[^,]*)*\)"""
    r"""|c\((["'].*|\d+,.*)\)|(?:character|integer)\(0\)""",
    re.DOTALL,
)
_TYPED_ITEM = re.compile(rf"np\.\w+\(({QUOTED}|[^()]*)\)|np\.(True|False)_")
# A separator in an HTML entity, such as &amp;, or in a remark, as in "Mercury (planet, inner)", separates nothing.
_UNSPLIT = re.compile(r"&(?:#\w+;|(\w+;))|\((?<=\w \()[^()\0]*\)")
_HIDE, _SHOW = str.maketrans(",;", "\1\2"), str.maketrans("\1\2", ",;")


def without_types(cell: str) -> str:
    """The cell as a plain list, if it names the type of the list or of its items.

    >>> without_types("array([np.int64(6), np.int64(22)], dtype=object)"), without_types("&lt;tea&gt;")
    ('[6, 22]', '<tea>')
    """
    if typed := _TYPED_LIST.fullmatch(cell):
        cell = f"[{typed[1] or typed[2] or ''}]"
    if cell.startswith("&lt;") and cell.endswith("&gt;"):  # Stack Exchange's dumps are XML.
        return cell.replace("&lt;", "<").replace("&gt;", ">")
    return _TYPED_ITEM.sub(r"\1\2", cell) if cell.startswith(("[", "(", "{")) else cell


def literal(cell: str) -> Any:
    """The value of a cell such as ["a", "b"] or ('a', 'b'), or else None."""
    if not _LITERAL.fullmatch(cell):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # NumPy leaves out the commas, and Python would then join the strings.
    inner = re.sub(r"""(?<=[^,:\s\[({]['"])\s+(?=['"])""", ",", cell)[1:-1]
    inner = re.sub(rf"({QUOTED})|\bnan\b", lambda found: found[1] or "None", inner) if "nan" in inner else inner
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(f"{{{inner}}}" if re.match(rf"\{{\s*{QUOTED}\s*:", cell) else f"[{inner}]")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def bits_of(cell: Any) -> list[bool] | None:
    """A cell that lists nothing but 0 and 1, in any spelling, as bools."""
    items = re.findall(r"[^\s,;|\[\](){}]+", cell) if isinstance(cell, str) else [] if is_missing(cell) else cell
    bits = [BITS.get(str(item).lower()) for item in items] if isinstance(items, list) else [None]
    return None if None in bits else bits  # type: ignore[return-value]


def masked(text: str) -> str:
    """The text with control characters for the commas and semicolons that separate nothing."""
    if "&" not in text and "(" not in text:
        return text
    return _UNSPLIT.sub(lambda one: one[0] if one[1] and one[1] not in html5 else one[0].translate(_HIDE), text)


def split_cell(cell: str, separator: str) -> list[str]:
    if separator in (",", ";") and (hidden := masked(cell)) != cell:
        return [part.translate(_SHOW) for part in hidden.split(separator)]
    return cell.split(None if separator == " " else separator) if separator else [cell]
