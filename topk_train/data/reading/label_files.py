"""The files that come beside a set's rows: label names and texts, label matrices, and pairs to filter out."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from topk_train.data.chunk import LabelRows, SparseRows
from topk_train.data.reading.formats import arrays, json_records, parquet, sparse_lines, table
from topk_train.data.reading.formats.columns import TEXT_NAMES, plain_name
from topk_train.data.reading.formats.detect import binary_format, json_format
from topk_train.data.reading.formats.label_cells import LabelCells, clean_name
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Source, expand_paths, open_source
from topk_train.data.rows import join_rows, keep_entries, offsets_of
from topk_train.errors import UserError
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

_NAME_COLUMNS = ("label", "uid", "name", "id", "tag", "category", "class")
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


def _one_file(path: str | Path) -> Path:
    paths = expand_paths(path)
    if len(paths) > 1:
        raise UserError(f"{path} matches {len(paths)} files; name one")
    return paths[0]


def _records(source: Source) -> list[Mapping[str, Any]] | None:
    """The records of a JSON, Parquet, CSV or TSV file, or None for plain lines."""
    if binary_format(source) == "parquet":
        with parquet.open_parquet(source) as file:
            return [record for _, record in chain.from_iterable(parquet.batches(file))]
    if name := json_format(source):
        return [record for _, record, _ in json_records.records(source, name == "json")]
    if source.extension in (".csv", ".tsv"):
        layout = table.find_layout(source, Request(ReadOptions(), need_labels=False))
        if not set(map(plain_name, layout.names)).isdisjoint(_NAME_COLUMNS + TEXT_NAMES):
            return [record for _, record, _ in table.records(source, layout)]
    return None


def _from_records(records: list[Mapping[str, Any]], source: Source) -> LabelList:
    keys = {plain_name(key): key for record in records[:1000] for key in record}
    name_column = next((keys[name] for name in _NAME_COLUMNS if name in keys), None)
    text_columns = [keys[name] for name in ("name", *TEXT_NAMES) if name in keys and keys[name] != name_column]
    if name_column is None and not text_columns:
        raise source.error(None, f"expected the columns label and text, but found {', '.join(keys.values()):.200}")
    texts = [" ".join(str(record[key]).strip() for key in text_columns if record.get(key)) for record in records]
    if name_column is None:
        return LabelList(texts)
    names = [clean_name(str(record.get(name_column, ""))) for record in records]
    return LabelList(texts, names, plain_name(name_column) == "uid" or not all(map(str.isdecimal, names)))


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


def read_label_names(path: str | Path, encoding: str | None = None) -> list[str]:
    """The names of label 0, 1, …: one a line, or the `label`, `uid` or `name` of each record."""
    with open_source(_one_file(path), encoding) as source:
        if (records := _records(source)) is not None:
            listed = _from_records(records, source)
            names = listed.names or listed.texts
        else:
            names = _plain_lines(source)
            if all(line.startswith(f"{number}\t") for number, line in enumerate(names)):
                names = [line.partition("\t")[2] for line in names]
    if not names:
        raise source.error(None, "the file names no labels; write one name a line")
    return made_distinct(list(map(clean_name, names)), path)


def read_label_texts(path: str | Path, encoding: str | None = None) -> LabelList:
    """One text a line, in the labels' order; or name<tab>text; or records with a name and a text."""
    with open_source(_one_file(path), encoding) as source:
        if (records := _records(source)) is not None:
            return _from_records(records, source)
        lines = _plain_lines(source)
    if not lines:
        raise source.error(None, "the file holds no label texts; write one a line")
    if not all("\t" in line for line in lines if line.strip()):
        return LabelList(list(map(str.strip, lines)))
    return _from_records(
        [dict(zip(("label", "text"), line.split("\t", 1), strict=True)) for line in lines if line.strip()], source
    )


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
        ids = np.nonzero(array)[1].astype(np.int32)
        return LabelRows(Ragged(offsets_of(np.count_nonzero(array, axis=1)), ids), declared=array.shape[1])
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
        lines = [line for _, line in source.lines()]
        cells.settle_separator(lines)
        try:
            return LabelRows.of(list(map(cells.names, lines)))
        except ValueError as error:
            raise source.error(None, str(error)) from None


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
