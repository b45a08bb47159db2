"""Streams the rows of users' files, in any format, as chunks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.reading.formats import arrays, lines, sparse_lines
from topk_train.data.reading.formats.detect import TABLES, detect_format
from topk_train.data.reading.formats.records import chunks_of, survey
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.label_files import find_companion, read_filter_pairs, read_row_labels, read_vocabulary
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Paths, Source, expand_paths, open_source
from topk_train.errors import UserError
from topk_train.ragged import Ragged

__all__ = ["Chunk", "ReadOptions", "numbered_names", "read_chunks", "read_filter_pairs", "read_frames"]

logger = logging.getLogger(__name__)

# The formats that have no columns.
READERS: dict[str, Callable[[Source, Request], Iterator[Chunk]]] = {
    "fasttext": lines.read_fasttext,
    "pecos": lines.read_pecos,
    "text": lines.read_plain,
    "xmc": sparse_lines.read_xmc,
    "libsvm": sparse_lines.read_libsvm,
    "npz": arrays.read_npz,
    "npy": arrays.read_npy,
}


class Numbering:
    """Gives labels their names: by their ids in `by_id`, or else as numbers into `names`."""

    def __init__(self, names: Sequence[str], by_id: Mapping[str, str] | None = None) -> None:
        self.names, self.by_id = names, by_id or {}

    @cached_property
    def _has_numeric_names(self) -> bool:
        return any(map(str.isdecimal, [*self.by_id, *self.names]))

    @cached_property
    def _has_numeric_ids(self) -> bool:
        return any(map(str.isdecimal, self.by_id))

    def _name(self, number: int, path: Path) -> str:
        if self._has_numeric_ids or not self.names:
            return self.by_id.get(str(number), str(number))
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
        numbers = [name.removesuffix(".0") for name in labels.names]  # pandas writes floats if a number is missing.
        if all(number.isdecimal() and len(number) < 10 for number in numbers) and not self._has_numeric_names:
            return LabelRows(labels.rows, [self._name(int(number), path) for number in numbers])
        return LabelRows(labels.rows, [self.by_id.get(name, name) for name in labels.names]) if self.by_id else labels


def _no_labels_found(source: Source, name: str, options: ReadOptions) -> UserError:
    beside = "name the file of their labels (train_labels, val_labels, test_labels, or labels_file to evaluate)"
    if name in ("text", "fasttext"):
        prefix = options.label_prefix or lines.DEFAULT_PREFIX
        fix = (
            f"expected labels with the prefix {prefix} (see label_prefix), or a header such as text,labels; or {beside}"
        )
    else:
        fix = "every row's labels are empty" if name in TABLES else f"the file holds only inputs, so {beside}"
    return source.error(None, f"no labels were found: {fix}")


def _with_labels(chunks: Iterable[Chunk], labels: LabelRows, path: Path, labels_path: Path) -> Iterator[Chunk]:
    done = 0
    for chunk in chunks:
        if done + len(chunk) <= len(labels):
            yield replace(chunk, labels=labels[done : done + len(chunk)])
        done += len(chunk)
    if done != len(labels):
        raise UserError(f"{path} has {done:,} rows, but {labels_path} has labels for {len(labels):,}; they must match")


def _labelled(
    chunks: Iterable[Chunk], source: Source, name: str, labels_path: Path | None, request: Request
) -> Iterator[Chunk]:
    """A file's chunks, with the labels from the file beside it if it has none of its own."""
    holds_only_inputs = name in ("npz", "npy", "text") or (name == "xmc" and "_X_Xf" in source.path.name)
    if holds_only_inputs and not labels_path and (labels_path := find_companion(source.path)):
        logger.info("%s: labels from %s", source.path, labels_path)
    if labels_path:
        chunks = _with_labels(chunks, read_row_labels(labels_path, request), source.path, labels_path)
    has_rows = has_labels = False
    for chunk in filter(len, chunks):
        has_rows, has_labels = True, has_labels or len(chunk.labels.rows.ids) > 0
        if holds_only_inputs and not (labels_path or has_labels):
            break
        yield chunk
    if has_rows and not has_labels:
        raise _no_labels_found(source, name, request.options)


def _format_of(source: Source, request: Request) -> str:
    name = request.options.format if request.options.format != "auto" else detect_format(source, request)
    if request.key_column and name not in TABLES:
        raise source.error(None, f"{name} files have no column {request.key_column!r} to split by; give a val file")
    return name


def read_files(
    paths: Paths, labels_paths: Paths | None, request: Request, numbering: Numbering | None
) -> Iterator[tuple[Path, Chunk]]:
    """Each file's chunks, at the size that suits its reader. All the tables are surveyed before the first chunk."""
    files, has_rows = expand_paths(paths, folders=True), False
    companions = expand_paths(labels_paths) if labels_paths and request.need_labels else [None] * len(files)
    if len(companions) != len(files):
        raise UserError(f"there are {len(files)} files of inputs, but {len(companions)} of labels; give one for each")
    for_inputs = replace(request, need_labels=False) if companions[0] else request
    with ExitStack() as stack:
        sources = [stack.enter_context(open_source(path, request.options.encoding)) for path in files]
        formats = {source: _format_of(source, for_inputs) for source in sources}
        tables = {source: TABLES[name](source, for_inputs) for source, name in formats.items() if name in TABLES}
        label_cells = survey(list(tables.values()), for_inputs)
        request.options = for_inputs.options
        for (source, name), labels_path in zip(formats.items(), companions, strict=True):
            table, source.is_last_pass = tables.pop(source, None), True
            chunks = chunks_of(table, label_cells, for_inputs) if table else READERS[name](source, for_inputs)
            if request.need_labels:
                chunks = _labelled(chunks, source, name, labels_path, request)
            for chunk in filter(len, chunks):
                has_rows, path = True, source.path
                yield path, replace(chunk, labels=numbering.apply(chunk.labels, path)) if numbering else chunk
    if request.need_labels and not has_rows:
        where = ", ".join(map(str, files[:5]))
        raise UserError(f"{where}: there are no rows; the file is empty or holds only a header")


def read_frames(paths: Paths, options: ReadOptions) -> Iterator[Frame]:
    """All the columns of tables in any format. A text file's header is told by the columns that `options` names."""
    for path in expand_paths(paths):
        with open_source(path, options.encoding) as source:
            request = Request(options, need_labels=True)
            yield from TABLES.get(_format_of(source, request), TABLES["csv"])(source, request).frames()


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

    Memory is bounded, except for npz and a separate file of labels, which are read whole.
    """
    options = options or ReadOptions()
    if chunk_rows < 1:
        raise UserError(f"chunk_rows must be at least 1; got {chunk_rows}")
    by_id = options.earlier("label_ids")
    if need_labels and options.label_names:
        label_names, by_id = read_vocabulary(options.label_names, options.encoding)
    numbering = Numbering(label_names or (), by_id) if need_labels and (label_names or by_id) else None
    for _, chunk in read_files(paths, options.labels_file, Request(options, need_labels), numbering):
        yield from chunk.pieces(chunk_rows)


def numbered_names(featurizer: object, model_label_names: Sequence[str] | None) -> Sequence[str] | None:
    """The model's label names if its training files gave labels as numbers into that list, and otherwise None."""
    return model_label_names if getattr(featurizer, "read_options", {}).get("labels_are_numbered") else None
