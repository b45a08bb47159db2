"""Streams a user's files through a saved model's encoder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.featurizers.history import HistoryFeaturizer
from topk_train.data.reading.formats.label_cells import clean_name
from topk_train.data.reading.source import Paths, expand_paths
from topk_train.data.reading.streams import ReadOptions, numbered_names, read_chunks
from topk_train.data.sets.interaction_log import history_chunks
from topk_train.errors import RowError, UserError
from topk_train.inference.predictor import Predictor

IMAGES_PER_CHUNK = 64


@dataclass(frozen=True)
class EncodedRows:
    """Consecutive rows of the input, encoded.

    Attributes:
        first_row: The number of the first of them, counted from 0 over all the files.
        hidden: The encoder's outputs, shape (rows, dim).
        labels: Each row's label names, which may be none.
        ids: Each row's own id, or None if the input has no ids.
    """

    first_row: int
    hidden: np.ndarray
    labels: LabelRows
    ids: list[Any] | None


def _image_files(paths: Paths) -> Iterator[tuple[Path, str]]:
    """Each image with its class: its first folder inside a folder that was named, or else the folder that holds it."""
    from topk_train.data.sets.image_folders import SUFFIXES

    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        root = Path(entry).expanduser()
        if not root.is_dir():
            yield from ((path, path.absolute().parent.name) for path in expand_paths(entry))
            continue
        found = False
        for folder, subfolders, names in os.walk(root, followlinks=True):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            label = (*Path(folder).relative_to(root).parts, root.resolve().name)[0]
            for name in sorted(names):
                if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                    found = True
                    yield Path(folder, name), label
        if not found:
            raise UserError(f"{root} holds no images; this model reads files ending in {', '.join(SUFFIXES)}")


def _image_chunks(paths: Paths) -> Iterator[Chunk]:
    files = _image_files(paths)
    while batch := list(islice(files, IMAGES_PER_CHUNK)):
        contents: Any = [path.read_bytes() for path, _ in batch]
        ids = [os.fsencode(path).decode(errors="replace") for path, _ in batch]
        yield Chunk(contents, LabelRows.of([[label] for _, label in batch]), ids)


def _located(error: UserError, paths: Paths, chunk: Chunk, first_row: int) -> UserError:
    """The error, with the row that it names counted over the whole input instead of the chunk."""
    where = str(paths) if isinstance(paths, str | os.PathLike) else ", ".join(map(str, paths))
    if not isinstance(error, RowError):
        return UserError(f"{where}: {error}")
    row = error.row
    name = f" (id {chunk.ids[row]})" if chunk.ids and chunk.ids[row] is not None else ""
    return UserError(f"{where}, row {first_row + row} counting from 0{name}: {error.cause}")


def encode_files(
    predictor: Predictor, paths: Paths, options: ReadOptions, *, need_labels: bool, chunk_rows: int = 1024
) -> Iterator[EncodedRows]:
    """The rows of `paths` in order, a chunk at a time. Unset `options` are as they were in training."""
    model = predictor.model
    if predictor.input_kind == "image":
        chunks = _image_chunks(paths)
    elif isinstance(model.featurizer, HistoryFeaturizer):
        columns = model.featurizer.log_columns
        chunks = history_chunks(paths, options, columns, need_labels=need_labels, chunk_rows=chunk_rows)
    else:
        options, names = options.for_model(model.featurizer), numbered_names(model.featurizer, model.label_names)
        if need_labels and model.label_names and model.label_names[0].startswith("<"):
            # An older model may know a URI with its angle brackets, which reading now takes off.
            options = options.noting(label_ids={clean_name(name): name for name in model.label_names})
        chunks = read_chunks(paths, options, chunk_rows=chunk_rows, need_labels=need_labels, label_names=names)
    first_row = 0
    for chunk in chunks:
        try:
            hidden = predictor.encode(chunk.inputs)
        except UserError as error:
            raise _located(error, paths, chunk, first_row) from error
        yield EncodedRows(first_row, hidden, chunk.labels, chunk.ids)
        first_row += len(chunk)
