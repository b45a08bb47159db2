"""The files that come beside a set's rows: label names and texts, label matrices, and pairs to filter out."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from topk_train.data.chunk import LabelRows, SparseRows, no_labels
from topk_train.data.reading.formats import arrays, json_records, sparse_lines, table
from topk_train.data.reading.formats.columns import TEXT_NAMES
from topk_train.data.reading.formats.detect import TABLES, binary_format, json_format
from topk_train.data.reading.formats.label_cells import KEY_NAMES, LabelCells, clean_name, marked_rows
from topk_train.data.reading.formats.table_cells import split_line
from topk_train.data.reading.frames import Frame, plain_name
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Source, expand_paths, open_source
from topk_train.data.rows import join_rows, keep_entries
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

_TITLE = re.compile(r"(pref_?)?(label|name)(_[a-z]{2,3}(_[a-z]+)?)?")  # such as label_en
_NUMBER_AND_NAME = re.compile(r"\s*(\d{1,18})(?:([,;:=])| ) *([^\d\s].*)", re.ASCII)
# How PECOS and the Extreme Classification Repository name a file of inputs, and the file of its labels.
_COMPANIONS = (
    (r"^(.*)_X_Xf\.", r"\1_X_Y."),
    (r"^X(t?(?:\.\w+?)?)\.(?:.*\.)?(?:npz|npy|txt)$", r"Y\1.npz"),
    (r"^X((?:_\w+)?)\.npy$", r"Y\1.npy"),
    (r"^X((?:_\w+)?)\.npy$", r"y\1.npy"),
    (r"^(?:dense_)?(.*)_feat\.np[yz]$", r"\1_label.npz"),
)


@dataclass(frozen=True)
class LabelList:
    """A file of label texts. Without `names`, text i belongs to label number i."""

    texts: list[str]
    names: list[str] | None = None
    names_are_numbered: bool = False  # whether label number i means `names[i]`
    ids: list[str] | None = None  # what rows may call each label instead


def _one_file(path: str | Path) -> Path:
    paths = expand_paths(path)
    if len(paths) > 1:
        raise UserError(f"{path} matches {len(paths)} files; name one")
    return paths[0]


def _id_and_name(pairs: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Pairs as records. Where only the second of each is a number, it is the id, as in {"tea": 0}, or else a count."""
    firsts, seconds = ([pair[side].strip() for pair in pairs] for side in (0, 1))
    if all(map(str.isdecimal, seconds)) and not all(map(str.isdecimal, firsts)):
        firsts, seconds = (seconds if set(seconds) == set(map(str, range(len(pairs)))) else firsts), firsts
    return [{"uri": first, "name": second} for first, second in zip(firsts, seconds, strict=True)]


def _records(source: Source) -> list[dict[str, Any]] | None:
    """The records of a table, or None for plain lines."""
    name, options = binary_format(source) or json_format(source), ReadOptions()
    if name in ("json", "jsonl"):
        records = [record for _, record, _ in json_records.records(source, name == "json")]
        if len(records) == 1 and isinstance(names := records[0].get("names"), list):  # Hugging Face's ClassLabel
            return [{"name": name} for name in names]
        pairs = records[0].get("id2label", records[0].get("input", records[0])) if len(records) == 1 else None
        is_mapping = isinstance(pairs, dict) and pairs.keys().isdisjoint(KEY_NAMES + TEXT_NAMES)
        return _id_and_name([(key, str(value)) for key, value in pairs.items()]) if is_mapping else records  # type: ignore[union-attr]
    header = [] if name else table.find_layout(source, Request(options, False)).names
    is_usual = [plain_name(column) in KEY_NAMES + TEXT_NAMES for column in header]
    if name in TABLES or (any(is_usual) and source.extension in (".csv", ".tsv")) or sum(is_usual) == len(header) > 1:
        request = Request(ReadOptions(text_columns=[*KEY_NAMES, *TEXT_NAMES]), need_labels=True)
        return list(chain.from_iterable(map(Frame.to_records, TABLES[name or "csv"](source, request).frames())))
    return None


def _pairs_in_lines(lines: list[str]) -> list[list[str]] | None:
    """The two parts of each line, if all are id<tab>name, or a number of their own and a name, under any header."""
    if lines and all("\t" in line for line in lines):
        pairs = [line.split("\t") for line in lines]
        has_header = len(pairs) > 2 and [pair[0].isdecimal() for pair in pairs] == [False] + [True] * (len(pairs) - 1)
        return pairs[has_header:]
    found = list(map(_NUMBER_AND_NAME.fullmatch, lines))
    has_header = len(lines) > 2 and not found[0] and bool(found[1] and found[1][2] and found[1][2] in lines[0])
    pairs = [[one[1], split_line(one[3], "\t")[0]] for one in found[has_header:] if one]
    if not (1 < len(dict(pairs)) == len({name for _, name in pairs}) == len(lines) - has_header):
        return None
    # "1 star" and "2 stars" are names, so after a mere space the numbers must count the lines from 0.
    is_marked = all(one and one[2] for one in found[has_header:])
    return pairs if is_marked or [int(number) for number, _ in pairs] == list(range(len(pairs))) else None


def _pairs_in_records(records: list[dict[str, Any]]) -> list[list[str]] | None:
    """The cells of a table of two columns whose first holds ids, although it is not called id or uri."""
    pairs = [list(map(str, record.values())) for record in records]
    keys = list(map(plain_name, dict.fromkeys(chain.from_iterable(records))))
    if len(keys) != 2 or set(map(len, pairs)) != {2} or keys[0] in TEXT_NAMES:
        return None
    is_numbered = keys[0] not in ("id", "uid") and all(first.isdecimal() for first, _ in pairs)
    return pairs if is_numbered or set(keys).isdisjoint(KEY_NAMES) else None


def _from_records(records: list[dict[str, Any]], source: Source) -> tuple[LabelList, list[str] | None]:
    """The list, and if its names are ids with a title beside them, the titles."""
    keys = {plain_name(key): key for key in dict.fromkeys(chain.from_iterable(records))}
    name_key = next((name for name in KEY_NAMES if name in keys), None)
    titles = [key for key in keys if _TITLE.fullmatch(key) and key != name_key]
    text_keys = titles + [name for name in TEXT_NAMES if name in keys]
    if name_key is None and not text_keys:
        raise source.error(None, f"expected the columns label and text, but found {', '.join(keys.values()):.200}")

    def column(key: str) -> list[str]:
        return ["" if (cell := record.get(keys[key])) is None else clean_name(str(cell)) for record in records]

    texts = [" ".join(filter(None, cells)) for cells in zip([""] * len(records), *map(column, text_keys), strict=True)]
    if name_key is None:
        return LabelList(texts), None
    names, ids = column(name_key), column("id") if "id" in keys and name_key in ("label", "name") else None
    listed = LabelList(texts, names, name_key == "uid" or not all(map(str.isdecimal, names)), ids)
    return listed, column(titles[0]) if titles and name_key in ("uri", "id") else None


def _plain_lines(source: Source) -> list[str]:
    lines = [line for _, line in source.lines()]
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def made_distinct(names: list[str], path: object) -> list[str]:
    """Published lists repeat some titles, and two labels must never share a name."""
    if len(set(names)) == len(names) and all(names):
        return names
    seen, distinct = {""}, []
    for number, name in enumerate(names):
        while name in seen:
            name = f"{name} #{number}".strip()
        seen.add(name)
        distinct.append(name)
    changed = [new for old, new in zip(names, distinct, strict=True) if old != new]
    logger.warning("%s: %d names are empty or repeated and get their number, as in %r", path, len(changed), changed[0])
    return distinct


def names_by_id(ids: list[str] | None, names: list[str]) -> dict[str, str]:
    """The name of each id, unless the ids only count the names from 0."""
    return {} if ids in (None, list(map(str, range(len(names))))) else dict(zip(ids or (), names, strict=True))


def read_vocabulary(path: str | Path, encoding: str | None = None) -> tuple[list[str], dict[str, str]]:
    """The names of label 0, 1, …, and of each id if the file has ids: from lines, id<tab>name, or records."""
    with open_source(_one_file(path), encoding) as source:
        if (records := _records(source)) is None:
            names, ids = _plain_lines(source), None
        pairs = _pairs_in_lines([*filter(str.strip, names)]) if records is None else _pairs_in_records(records)
        records = _id_and_name(pairs) if pairs else records
        if records is not None:
            listed, titles = _from_records(records, source)
            names, ids = (titles, listed.names) if titles else (listed.names or listed.texts, listed.ids)
    if not names:
        raise source.error(None, "the file names no labels; write one name a line")
    names = made_distinct(list(map(clean_name, names)), path)
    return names, names_by_id(ids, names)


def read_label_names(path: str | Path, encoding: str | None = None) -> list[str]:
    """The names of label 0, 1, …."""
    return read_vocabulary(path, encoding)[0]


def read_label_texts(path: str | Path, encoding: str | None = None) -> LabelList:
    """One text a line, in the labels' order; or name<tab>text; or records with a name and a text."""
    with open_source(_one_file(path), encoding) as source:
        if (records := _records(source)) is not None:
            return _from_records(records, source)[0]
        lines = _plain_lines(source)
    if not lines:
        raise source.error(None, "the file holds no label texts; write one a line")
    if not all("\t" in line for line in lines if line.strip()):
        return LabelList(list(map(str.strip, lines)))
    pairs = [dict(zip(("label", "text"), line.split("\t", 1), strict=True)) for line in lines if line.strip()]
    return _from_records(pairs, source)[0]


def find_companion(path: Path) -> Path | None:
    """The file of labels that goes with a file of inputs, by the usual names."""
    candidates = (re.sub(pattern, name, path.name) for pattern, name in _COMPANIONS if re.match(pattern, path.name))
    return next((path.with_name(name) for name in candidates if path.with_name(name).is_file()), None)


def _from_matrix(matrix: SparseRows) -> LabelRows:
    assert matrix.rows.values is not None
    relevant = keep_entries(matrix.rows, matrix.rows.values > 0)
    return LabelRows(Ragged(relevant.offsets, relevant.ids), declared=matrix.width)


def _from_array(array: np.ndarray, source: Source, cells: LabelCells) -> LabelRows:
    if array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all():
        return marked_rows(array)
    is_whole = array.dtype.kind in "biuU" or (array.dtype.kind == "f" and np.array_equal(array, np.floor(array)))
    if array.shape[1:] not in ((), (1,)) or array.ndim == 0 or not is_whole:
        expected = "one whole number or string per row, or a matrix of 0 and 1 with one column per label"
        raise source.error(None, f"expected {expected}, but it holds {array.dtype} of shape {array.shape}")
    return LabelRows.of([cells.names([value]) for value in array.ravel().tolist()])


def read_row_labels(path: str | Path, request: Request) -> LabelRows:
    """Each row's labels, from a sparse matrix (npz or text), an npy array, or lines of names."""
    with open_source(_one_file(path), request.options.encoding) as source:
        cells, binary = LabelCells("labels", source.path, request), binary_format(source)
        if binary == "npz":
            return _from_matrix(arrays.load_sparse_matrix(source))
        if binary == "npy":
            return _from_array(arrays.load_dense_array(source), source, cells)
        head = source.first_lines
        if head and sparse_lines.HEADER.fullmatch(head[0]) and any(":" in line for line in head):
            parts: list[Any] = [chunk.inputs for chunk in sparse_lines.read_xmc(source, Request(ReadOptions(), False))]
            return _from_matrix(SparseRows(join_rows([part.rows for part in parts]), 0, parts[0].width))
        for frame in _line_frames(source):
            cells.observe(frame, "labels")
        cells.settle()
        return LabelRows.join([no_labels(0), *(cells.rows(frame, "labels") for frame in _line_frames(source))])


def _line_frames(source: Source) -> Iterator[Frame]:
    for first, data in source.blocks():
        lines = source.split_block(first, data)
        yield Frame({"labels": lines}, len(lines), lambda row, first=first: f"{source.path}, line {first + row}")  # type: ignore[misc]


def _pairs(source: Source) -> Iterator[tuple[int, int]]:
    for number, line in source.lines():
        if pair := re.fullmatch(r"\s*(\d{1,18})[\s,]+(\d{1,18})\s*", line, re.ASCII):
            yield int(pair[1]), int(pair[2])
        elif line.strip():
            raise source.error(number, f"expected a row number and a label number, as in `0 17`, but got {line!r:.40}")


def read_filter_pairs(path: str | Path, label_names: Sequence[str] | None = None) -> dict[int, list[str]]:
    """The labels to take out of each row's ranking, from lines of `row label`, both counted from 0.

    A label is given as its number in a string, or as its entry in `label_names`.
    """
    filtered = defaultdict(list)
    with open_source(_one_file(path)) as source:
        for row, label in _pairs(source):
            if label_names is not None and label >= len(label_names):
                raise source.error(None, f"row {row} names label {label}, but there are {len(label_names):,} labels")
            filtered[row].append(str(label) if label_names is None else label_names[label])
    return dict(filtered)
