"""One text a line: with fastText's label prefixes, after PECOS's label numbers, or alone."""

import logging
import re
from collections.abc import Iterator

from topk_train.data.chunk import Chunk, LabelRows, no_labels
from topk_train.data.reading.formats.label_cells import cleaned_rows
from topk_train.data.reading.formats.records import in_batches
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.ragged import Ragged

logger = logging.getLogger(__name__)

DEFAULT_PREFIX = "__label__"
# Label numbers, each with an optional ::relevance, then a tab.
PECOS_START = re.compile(r" *((?:\d{1,9}(?:::[\d.eE+-]+)?(?:, ?(?=\d)|(?= *\t)))*) *\t", re.ASCII)


def _filled_lines(source: Source) -> Iterator[list[tuple[int, str]]]:
    return in_batches((number, line, len(line)) for number, line in source.lines() if line and not line.isspace())


def read_fasttext(source: Source, request: Request) -> Iterator[Chunk]:
    prefix = request.options.label_prefix or DEFAULT_PREFIX
    separator = request.options.label_separator
    label = re.compile(rf"(?<!\S){re.escape(prefix)}(\S*)\s*")
    for batch in _filled_lines(source):
        pieces = [label.split(line) for _, line in batch]  # Text and labels take turns.
        labels = [row[1::2] for row in pieces]
        if separator not in (None, "none"):
            labels = [[part.removeprefix(prefix) for name in row for part in name.split(separator)] for row in labels]
        texts = ["".join(row[::2]).strip() for row in pieces]
        stray = next((number for (number, _), text in zip(batch, texts, strict=True) if prefix in text), None)
        if stray and request.is_first("stray prefix"):
            logger.warning(
                "%s, line %d: a %s is read as text, because a quote or another character comes right before it",
                source.path, stray, prefix,
            )  # fmt: skip
        yield Chunk(texts, cleaned_rows(labels))


def read_pecos(source: Source, request: Request) -> Iterator[Chunk]:
    for batch in _filled_lines(source):
        texts, labels = [], []
        for number, line in batch:
            if not (start := PECOS_START.match(line)):
                raise source.error(number, "expected label numbers, a tab and the text, as in 2,6<tab>green tea")
            texts.append(line[start.end() :].strip())
            labels.append([int(label.partition("::")[0]) for label in start[1].split(",") if label])
        yield Chunk(texts, LabelRows(Ragged.from_lists(labels)))


def read_plain(source: Source, request: Request) -> Iterator[Chunk]:
    """Every line is a row, an empty one too, so that answers line up with the file."""
    for batch in in_batches((number, line, len(line)) for number, line in source.lines()):
        yield Chunk([line.strip() for _, line in batch], no_labels(len(batch)))
