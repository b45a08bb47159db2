"""Lines such as `3,7 0:0.5 12:1`: Extreme Classification Repository text, in both its layouts, and libsvm."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows, SparseRows
from topk_train.data.limits import MAX_FEATURES, MAX_LABEL_NUMBER, MAX_LABELS
from topk_train.data.raw_rows import sparse_row, stack_sparse
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.ragged import Ragged

HEADER = re.compile(r"\s*(\d{1,30})\s+(\d{1,30})(?:\s+(\d{1,30}))?\s*", re.ASCII)
_LABEL = re.compile(r"([+-]?\d{1,30})(?:\.0*)?", re.ASCII)
_KERNEL_BYTES = 1 << 20  # Python reads less than this in the time that numba takes to load. numba is optional.


@dataclass(frozen=True)
class Shape:
    """What the header declares. The layout that keeps labels in a second file has no label count."""

    rows: int | None = None
    features: int | None = None
    labels: int | None = None
    index_base: int = 0

    @property
    def feature_range(self) -> range:
        return range(self.index_base, self.index_base + (MAX_FEATURES if self.features is None else self.features))

    @property
    def label_range(self) -> range:
        return range(-MAX_LABEL_NUMBER, MAX_LABEL_NUMBER + 1) if self.labels is None else range(self.labels)


def _labels(text: str, shape: Shape) -> list[int]:
    labels = []
    for token in filter(None, map(str.strip, text.split(","))):
        if not (number := _LABEL.fullmatch(token)):
            raise ValueError(f"expected label numbers joined by commas, then id:value pairs, but got {token!r:.40}")
        if (label := int(number[1])) not in shape.label_range:
            if shape.labels is None:
                raise ValueError(f"label {label} is beyond the limit of {MAX_LABEL_NUMBER:,}; renumber the labels")
            raise ValueError(f"label {label} is not among the header's {shape.labels} labels, which count from 0")
        labels.append(label)
    return labels


def _parse_line(line: str, shape: Shape) -> tuple[list[int], list[int], list[float]]:
    tokens = [token for token in line.split() if not token.startswith("qid:")]
    first_pair = next((place for place, token in enumerate(tokens) if ":" in token), len(tokens))
    ids, values = sparse_row(" ".join(tokens[first_pair:]), shape.index_base)
    if ids and max(ids) not in shape.feature_range:
        hint = "if ids start at 1, set index_base=1" if max(ids) == shape.features else "mend the header or the id"
        raise ValueError(f"feature id {max(ids)} is beyond the header's {shape.features} features; {hint}")
    return _labels(" ".join(tokens[:first_pair]), shape), ids, values


def parse_plainly(source: Source, first_line: int, data: bytes, shape: Shape) -> tuple[Ragged, Ragged]:
    """The labels and features of a block. This defines the format; the kernel speeds up its tidy cases."""
    labels, features = [], []
    for number, line in enumerate(source.split_block(first_line, data), first_line):
        content, comment, _ = line.partition("#")
        # Under a header, an empty line is a row that has neither labels nor features.
        if not content.strip() and (comment or shape.rows is None):
            continue
        try:
            row_labels, ids, values = _parse_line(content, shape)
        except ValueError as error:
            raise source.error(number, str(error)) from None
        labels.append(row_labels)
        features.append((ids, values))
    return Ragged.from_lists(labels), stack_sparse(features)


def parse_quickly(data: bytes, shape: Shape) -> tuple[Ragged, Ragged] | None:
    """As `parse_plainly`, or None for a block that holds anything unusual or wrong."""
    from topk_train.kernels.sparse_text import parse_block

    parsed = parse_block(np.frombuffer(data, np.uint8), shape.rows is not None)
    is_tidy, label_offsets, labels, offsets, ids, values = parsed
    for numbers, allowed in ((labels, shape.label_range), (ids, shape.feature_range)):
        is_tidy = is_tidy and (not len(numbers) or (int(numbers.min()) in allowed and int(numbers.max()) in allowed))
    return (Ragged(label_offsets, labels), Ragged(offsets, ids, values)) if is_tidy else None


def _read_header(source: Source, blocks: Iterator[tuple[int, bytes]], base: int) -> tuple[Shape, tuple[int, bytes]]:
    """The header, and what is left of its block."""
    for number, data in blocks:
        while data:
            line, _, data = data.partition(b"\n")
            if line.strip() and not line.lstrip().startswith(b"#"):
                if not (header := HEADER.fullmatch(line.decode(errors="replace"))):
                    raise source.error(number, "expected the header `rows features labels`; without one, use libsvm")
                rows, features, labels = (None if size is None else int(size) for size in header.groups())
                for name, size, limit in (("features", features, MAX_FEATURES), ("labels", labels, MAX_LABELS)):
                    if (size or 0) > limit:
                        raise source.error(number, f"the header declares {size:,} {name}; the limit is {limit:,}")
                return Shape(rows, features, labels, base), (number + 1, data)
            number += 1
    return Shape(0, 0, 0, base), (1, b"")


def _read(source: Source, request: Request, shape: Shape, blocks: Iterator[tuple[int, bytes]]) -> Iterator[Chunk]:
    num_rows = num_bytes = 0
    for first_line, data in blocks:
        num_bytes += len(data)
        parsed = parse_quickly(data, shape) if num_bytes > _KERNEL_BYTES and find_spec("numba") else None
        labels, features = parsed or parse_plainly(source, first_line, data, shape)
        if shape.rows is not None and num_rows + len(labels) > shape.rows:
            kept = np.arange(shape.rows - num_rows)
            extra = np.flatnonzero((labels.lengths + features.lengths)[len(kept) :])
            if len(extra):
                fix = "mend the header, or remove empty lines, which count as rows"
                line = first_line + len(kept) + int(extra[0])
                raise source.error(line, f"the header declares {shape.rows:,} rows, but there are more; {fix}")
            labels, features = labels.take(kept), features.take(kept)  # Only empty lines at the end were dropped.
        num_rows += len(labels)
        inputs = SparseRows(features, request.options.index_base, shape.features or 0)
        yield Chunk(inputs, LabelRows(labels, declared=shape.labels or 0))
    if shape.rows is not None and num_rows < shape.rows:
        fix = "if the file was not cut short by accident, mend the header"
        raise source.error(1, f"the header declares {shape.rows:,} rows, but there are {num_rows:,}; {fix}")


def read_xmc(source: Source, request: Request) -> Iterator[Chunk]:
    blocks = source.blocks()
    shape, rest = _read_header(source, blocks, request.options.index_base or 0)
    return _read(source, request, shape, chain([rest], blocks))


def read_libsvm(source: Source, request: Request) -> Iterator[Chunk]:
    return _read(source, request, Shape(index_base=request.options.index_base or 0), source.blocks())
