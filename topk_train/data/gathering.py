"""Collects a stream of chunks into one, and takes rows out of it. Rows from files may be more than fit in memory."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from topk_train.data.chunk import Chunk, LabelRows, SparseRows
from topk_train.data.column_rows import ColumnRows, describe_columns
from topk_train.data.featurizers.tensor import TensorFeaturizer
from topk_train.data.mapped import in_memory
from topk_train.data.row_ids import RowIds
from topk_train.data.spool import RowSpool, Spool, is_on_disk, row_blocks, spooled
from topk_train.data.tensor_rows import TensorRows
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged

_IDS_PER_PASS = 1 << 16


def describe(inputs: Any) -> str:
    """The kind of these inputs, as a phrase. Inputs can be joined if their phrases are equal."""
    if isinstance(inputs, np.ndarray):
        return f"dense rows of {inputs.shape[1]} numbers"
    if isinstance(inputs, ColumnRows):
        return describe_columns(inputs.texts is not None, inputs.category_names, inputs.number_names)
    if isinstance(inputs, TensorRows):
        return TensorFeaturizer.for_rows(inputs).description
    if hasattr(inputs, "columns"):
        return "columns with no text among them"
    return "sparse features" if isinstance(inputs, SparseRows) else "text"


@dataclass(frozen=True)
class _CodedCells:
    """Stands in for an array of strings that is too large for memory. Each cell is a place in `values`."""

    codes: np.ndarray
    values: np.ndarray

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.values[in_memory(self.codes[index])]


class _ColumnSpool:
    def __init__(self, may_spill: bool) -> None:
        self._texts, self._codes, self._numbers = RowSpool(may_spill), Spool(may_spill), Spool(may_spill)
        self._places: dict[str, int] = defaultdict(count().__next__)

    def append(self, rows: ColumnRows) -> None:
        if not self._codes.rows:
            self._first = rows
        if rows.texts is not None:
            self._texts.append(rows.texts)
        cells = rows.categories[:, [rows.category_names.index(name) for name in self._first.category_names]]
        codes = np.fromiter(map(self._places.__getitem__, cells.ravel().tolist()), np.int32, cells.size)
        self._codes.append(codes.reshape(cells.shape))
        self._numbers.append(rows.numbers[:, [rows.number_names.index(name) for name in self._first.number_names]])

    def finish(self) -> ColumnRows:
        cells: Any = _CodedCells(self._codes.finish(), np.array(list(self._places), object))
        return replace(
            self._first,
            texts=None if self._first.texts is None else self._texts.finish(),
            categories=cells if is_on_disk(cells.codes) else cells[:],
            numbers=self._numbers.finish(),
        )


class _SparseSpool:
    def __init__(self, may_spill: bool) -> None:
        self._rows, self._width = RowSpool(may_spill), 1

    def append(self, part: SparseRows) -> None:
        rows = replace(part.rows, ids=part.rows.ids - part.index_base) if part.index_base else part.rows
        self._rows.append(rows)
        self._width = max(self._width, part.width, int(rows.ids.max(initial=0)) + 1)

    def finish(self) -> SparseRows:
        return SparseRows(self._rows.finish(), 0, self._width)


class _OtherSpool(list[Any]):
    def finish(self) -> Any:
        return self[0] if len(self) == 1 else type(self[0]).join(self)


def _spool_for(inputs: Any, may_spill: bool) -> Any:
    kinds = {np.ndarray: Spool, Texts: RowSpool, SparseRows: _SparseSpool, ColumnRows: _ColumnSpool}
    return next((spool(may_spill) for kind, spool in kinds.items() if isinstance(inputs, kind)), _OtherSpool())


class _LabelSpool:
    """Labels stay numbers until a chunk names its own. From then on all are places in one list of names."""

    def __init__(self, may_spill: bool) -> None:
        self._rows, self._declared = RowSpool(may_spill), 0
        self._places: dict[str, int] = defaultdict(count().__next__)

    def append(self, labels: LabelRows) -> None:
        self._declared = max(self._declared, labels.declared)
        if labels.names is not None and len(labels.rows.ids) and not self._places and len(self._rows):
            numbered, self._rows = self._rows.finish(), RowSpool(self._rows.may_spill)
            for block in row_blocks(numbered):
                self._append_named(LabelRows(block))
        if self._places or labels.names is not None:
            self._append_named(labels)
        else:
            self._rows.append(Ragged(labels.rows.offsets, labels.rows.ids.astype(np.int32, copy=False)))

    def _append_named(self, labels: LabelRows) -> None:
        names, places = labels.distinct()
        ids = np.fromiter(map(self._places.__getitem__, names), np.int32, len(names))
        self._rows.append(Ragged(labels.rows.offsets, ids[places]))

    def finish(self) -> LabelRows:
        return LabelRows(self._rows.finish(), list(self._places) or None, self._declared)


def _append_ids(spool: RowSpool, ids: list[Any] | None, start: int, stop: int) -> None:
    """Store the ids of the rows from `start` up to `stop`. Nothing is stored until some row has one."""
    if len(spool) or any(each is not None for each in ids or ()):
        while len(spool) < (missing_until := start if ids else stop):
            spool.append(RowIds.of([None] * min(_IDS_PER_PASS, missing_until - len(spool))))
        spool.append(RowIds.of(ids or ()))


def gather(chunks: Iterable[tuple[Path | str, Chunk]], like: Chunk | None = None) -> Chunk:
    """All the rows as one compact chunk. Their inputs must be of one kind, and of `like`'s.

    Rows that come from a `Path` move to the disk once they are many, and are then memory-mapped.
    """
    inputs, rows, expected = None, 0, like and describe(like.inputs)
    with tqdm(desc="Reading", unit=" rows", unit_scale=True, delay=3, leave=False, disable=None) as progress:
        for path, chunk in chunks:
            part = Texts.of(chunk.inputs) if isinstance(chunk.inputs, list) else chunk.inputs
            if inputs is None:
                may_spill, expected = isinstance(path, Path), expected or describe(part)
                inputs, labels = _spool_for(part, may_spill), _LabelSpool(may_spill)
                ids, keys = RowSpool(may_spill), RowSpool(may_spill)
            if describe(part) != expected:
                earlier = "the files before it" if isinstance(path, Path) else "the training rows"
                raise UserError(f"{path} holds {describe(part)}, but {earlier} hold {expected}")
            inputs.append(part)
            labels.append(chunk.labels)
            _append_ids(ids, chunk.ids, rows, rows + len(chunk))
            if chunk.keys:
                keys.append(RowIds.of(chunk.keys))
            rows += len(chunk)
            progress.update(len(chunk))
    if inputs is None:
        raise UserError("there are no rows; at least one is needed")
    return Chunk(inputs.finish(), labels.finish(), *(spool.finish() if len(spool) else None for spool in (ids, keys)))


def _selected(rows: Any, keep: np.ndarray) -> Any:
    """Those of any kind of rows where `keep` is true."""
    if rows is None:
        return None
    if isinstance(rows, TensorRows):
        return rows.select(keep)
    if isinstance(rows, SparseRows | LabelRows):
        return replace(rows, rows=_selected(rows.rows, keep))
    if isinstance(rows, _CodedCells):
        return replace(rows, codes=_selected(rows.codes, keep))
    if isinstance(rows, ColumnRows):
        parts = {name: _selected(getattr(rows, name), keep) for name in ("texts", "categories", "numbers")}
        return replace(rows, **parts)
    if isinstance(rows, list):
        return [rows[place] for place in np.flatnonzero(keep).tolist()]

    def kept_parts() -> Iterable[Any]:
        start = 0
        for block in row_blocks(rows):
            own = keep[start : (start := start + len(block))]
            if isinstance(block, np.ndarray):
                yield block[own]
            else:
                yield block.take(np.flatnonzero(own)) if isinstance(block, Ragged) else block.select(own)

    return spooled(kept_parts(), is_on_disk(rows))


def select(rows: Chunk, keep: np.ndarray) -> Chunk:
    """The rows where the boolean `keep` is true. Rows without ids get their places in `rows` as their ids."""
    if keep.all():
        return rows
    ids = _selected(rows.ids, keep)
    if ids is None:
        starts = range(0, len(keep), _IDS_PER_PASS)
        places = (start + np.flatnonzero(keep[start : start + _IDS_PER_PASS]) for start in starts)
        ids = spooled(places, is_on_disk(rows.labels.rows))
    return Chunk(_selected(rows.inputs, keep), _selected(rows.labels, keep), ids)
