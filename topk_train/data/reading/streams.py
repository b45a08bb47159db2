"""Streams the rows of users' files, in any format, as chunks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.reading.formats import arrays, json_records, lines, parquet, sparse_lines, table
from topk_train.data.reading.formats.detect import detect_format
from topk_train.data.reading.label_files import find_companion, read_filter_pairs, read_label_names, read_row_labels
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Paths, Source, expand_paths, open_source
from topk_train.errors import UserError
from topk_train.ragged import Ragged

__all__ = ["Chunk", "ReadOptions", "numbered_names", "read_chunks", "read_filter_pairs"]

logger = logging.getLogger(__name__)

READERS: dict[str, Callable[[Source, Request], Iterator[Chunk]]] = {
    "csv": table.read,
    "tsv": table.read,
    "jsonl": json_records.read,
    "json": json_records.read_document,
    "parquet": parquet.read,
    "fasttext": lines.read_fasttext,
    "pecos": lines.read_pecos,
    "text": lines.read_plain,
    "xmc": sparse_lines.read_xmc,
    "libsvm": sparse_lines.read_libsvm,
    "npz": arrays.read_npz,
    "npy": arrays.read_npy,
}
_WITH_COLUMNS = ("csv", "tsv", "jsonl", "json", "parquet")


class Numbering:
    """Gives numbered labels their names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @cached_property
    def _has_numeric_names(self) -> bool:
        return any(map(str.isdecimal, self.names))

    def _name(self, number: int, path: Path) -> str:
        if not 0 <= number < len(self.names):
            raise UserError(
                f"{path} uses label {number}, but the list of labels has {len(self.names):,} entries, which count "
                "from 0; check that label_names or label_texts belongs to this file"
            )
        return self.names[number]

    def apply(self, labels: LabelRows, path: Path) -> LabelRows:
        if labels.names is None:
            used, places = np.unique(labels.rows.ids, return_inverse=True)
            rows = Ragged(labels.rows.offsets, places.astype(np.int32))
            return LabelRows(rows, [self._name(number, path) for number in used.tolist()])
        # In CSV a number is only a string. It counts as a number unless it could be a name.
        if all(name.isdecimal() and len(name) < 10 for name in labels.names) and not self._has_numeric_names:
            return LabelRows(labels.rows, [self._name(int(name), path) for name in labels.names])
        return labels


def _no_labels_found(source: Source, name: str, options: ReadOptions) -> UserError:
    beside = "name the file of their labels (train_labels, val_labels, test_labels, or labels_file to evaluate)"
    if name in ("text", "fasttext"):
        prefix = options.label_prefix or lines.DEFAULT_PREFIX
        fix = (
            f"expected labels with the prefix {prefix} (see label_prefix), or a header such as text,labels; or {beside}"
        )
    else:
        fix = "every row's labels are empty" if name in _WITH_COLUMNS else f"the file holds only inputs, so {beside}"
    return source.error(None, f"no labels were found: {fix}")


def _with_labels(chunks: Iterable[Chunk], labels: LabelRows, path: Path, labels_path: Path) -> Iterator[Chunk]:
    done = 0
    for chunk in chunks:
        if done + len(chunk) <= len(labels):
            yield replace(chunk, labels=labels[done : done + len(chunk)])
        done += len(chunk)
    if done != len(labels):
        raise UserError(f"{path} has {done:,} rows, but {labels_path} has labels for {len(labels):,}; they must match")


def _companion(source: Source, name: str) -> Path | None:
    has_own_labels = name not in ("npz", "npy", "text", "xmc") or (name == "xmc" and "_X_Xf" not in source.path.name)
    found = None if has_own_labels else find_companion(source.path)
    if found:
        logger.info("%s: labels from %s", source.path, found)
    return found


def _read_file(path: Path, labels_path: Path | None, request: Request) -> Iterator[Chunk]:
    with open_source(path, request.options.encoding) as source:
        inputs_only = replace(request, need_labels=False) if labels_path else request
        name = request.options.format if request.options.format != "auto" else detect_format(source, inputs_only)
        if request.key_column and name not in _WITH_COLUMNS:
            raise source.error(None, f"{name} files have no column {request.key_column!r} to split by; give a val file")
        if request.need_labels:
            labels_path = labels_path or _companion(source, name)
        chunks = READERS[name](source, inputs_only)
        if labels_path:
            chunks = _with_labels(chunks, read_row_labels(labels_path, request), path, labels_path)
        has_rows = has_labels = False
        for chunk in chunks:
            has_rows, has_labels = has_rows or len(chunk) > 0, has_labels or len(chunk.labels.rows.ids) > 0
            if request.need_labels and name in ("text", "npz", "npy") and not labels_path:
                break
            request.options = replace(request.options, text_columns=inputs_only.options.text_columns)
            yield chunk
        if request.need_labels and has_rows and not has_labels:
            raise _no_labels_found(source, name, request.options)


def read_files(
    paths: Paths, labels_paths: Paths | None, request: Request, numbering: Numbering | None
) -> Iterator[tuple[Path, Chunk]]:
    """Each file's chunks, at the size that suits its reader."""
    files = expand_paths(paths)
    companions = expand_paths(labels_paths) if labels_paths and request.need_labels else [None] * len(files)
    if len(companions) != len(files):
        raise UserError(f"there are {len(files)} files of inputs, but {len(companions)} of labels; give one for each")
    has_rows = False
    for path, labels_path in zip(files, companions, strict=True):
        for chunk in filter(len, _read_file(path, labels_path, request)):
            has_rows = True
            yield path, replace(chunk, labels=numbering.apply(chunk.labels, path)) if numbering else chunk
    if request.need_labels and not has_rows:
        raise UserError(
            f"{', '.join(map(str, files[:5]))}: there are no rows; the file is empty or holds only a header"
        )


def read_chunks(
    paths: Paths,
    options: ReadOptions | None = None,
    *,
    chunk_rows: int = 4096,
    need_labels: bool = True,
    label_names: Sequence[str] | None = None,
) -> Iterator[Chunk]:
    """The rows of a path, a glob or a list of them, in order, in chunks of 1 to `chunk_rows` rows.

    Pass `options.for_model(featurizer)` to read files as the model's training files were read. With `need_labels`, a
    file without any label is refused; without it, label columns are not read. Numbered labels come as strings such as
    "17", unless `options.label_names` or else `label_names` names them (see `numbered_names`).

    Memory is bounded, except for npz, a JSON array, and a separate file of labels, which are read whole.
    """
    options = options or ReadOptions()
    if chunk_rows < 1:
        raise UserError(f"chunk_rows must be at least 1; got {chunk_rows}")
    if need_labels and options.label_names:
        label_names = read_label_names(options.label_names, options.encoding)
    numbering = Numbering(label_names) if need_labels and label_names is not None else None
    for _, chunk in read_files(paths, options.labels_file, Request(options, need_labels), numbering):
        yield from chunk.pieces(chunk_rows)


def numbered_names(featurizer: object, model_label_names: Sequence[str] | None) -> Sequence[str] | None:
    """The model's label names if its training files gave labels as numbers into that list, and otherwise None."""
    return model_label_names if getattr(featurizer, "read_options", {}).get("labels_are_numbered") else None
