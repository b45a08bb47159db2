"""Finds the inputs, labels and ids among a file's columns or keys."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source

logger = logging.getLogger(__name__)

# Every text column present is used, in this order, so that the order in the file does not matter.
TEXT_NAMES = (
    "title", "subject", "headline", "query", "question", "text", "sentence", "utterance", "summary", "abstract",
    "description", "content", "body", "document", "message", "review", "comment", "input", "inputs",
)  # fmt: skip
VECTOR_NAMES = ("features", "embedding", "embeddings", "vector")
FIRST_LABEL_NAMES = ("target_ind", "labels", "label")
OTHER_LABEL_NAMES = (
    "tags", "tag", "categories", "category", "classes", "class", "targets", "target", "topics", "topic",
    "intents", "intent", "genres", "genre",
)  # fmt: skip
LABEL_NAMES = FIRST_LABEL_NAMES + OTHER_LABEL_NAMES
ID_NAMES = ("id", "uid", "_id")


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    label: str | None
    id: str | None
    key: str | None

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(name for name in (*self.inputs, self.label, self.id, self.key) if name is not None))


def plain_name(name: str) -> str:
    """A column's name without the case, spacing and marks that people vary."""
    return re.sub(r"[\s_-]+", "_", name.casefold().strip().strip("#*:\ufeff\u200b").strip())


def header_strength(names: Sequence[str], request: Request) -> int:
    """How many of the three roles (inputs, labels, id) these names fill."""
    options, present = request.options, set(map(plain_name, names))
    roles = (
        options.text_columns or TEXT_NAMES + VECTOR_NAMES,
        [options.label_column] if options.label_column else LABEL_NAMES,
        [options.id_column] if options.id_column else ID_NAMES,
    )
    return sum(not present.isdisjoint(map(plain_name, role)) for role in roles)


class _Chooser:
    def __init__(self, names: Sequence[str], source: Source) -> None:
        self.names, self.source = names, source
        self.by_plain_name: dict[str, list[str]] = {}
        for name in names:
            self.by_plain_name.setdefault(plain_name(name), []).append(name)

    def fail(self, problem: str, fix: str) -> Exception:
        listed = ", ".join(f"{name!r:.40}" for name in self.names[:20]) or "none"
        return self.source.error(None, f"{problem}; the columns are {listed}. {fix}")

    def find(self, wanted: str) -> str | None:
        matches = self.by_plain_name.get(plain_name(wanted), [])
        if matches.count(wanted) == 1:
            return wanted
        if len(matches) > 1:
            raise self.fail(f"{len(matches)} columns are called {wanted!r}", "Rename or remove all but one")
        return matches[0] if matches else None

    def usual(self, names: Sequence[str]) -> list[str]:
        return [found for name in names if (found := self.find(name)) is not None]

    def stated(self, wanted: str, option: str) -> str:
        if (found := self.find(wanted)) is None:
            raise self.fail(f"there is no column {wanted!r}", f"Set {option} to one of them")
        return found

    def label(self, stated: str | None, inputs: Sequence[str]) -> str:
        if stated:
            return self.stated(stated, "label_column")
        found = self.usual(FIRST_LABEL_NAMES)[:1] or [n for n in self.usual(OTHER_LABEL_NAMES) if n not in inputs]
        if not found:
            raise self.fail("no labels were found", "Call their column labels, or name it with label_column=NAME")
        if len(found) > 1:
            raise self.fail(f"{' or '.join(map(repr, found))} could hold the labels", "Choose with label_column=NAME")
        return found[0]

    def inputs(self, taken: Sequence[str | None]) -> list[str]:
        found = [name for name in self.usual(TEXT_NAMES) if name not in taken] or self.usual(VECTOR_NAMES)[:1]
        others = [name for name in self.names if name and name not in taken and plain_name(name) not in LABEL_NAMES]
        if not found and len(others) != 1:
            raise self.fail("no text was found", "Call its column text, or name the columns with text_columns=A,B")
        return found or others


def choose_columns(names: Sequence[str], source: Source, request: Request) -> Columns:
    options, chooser = request.options, _Chooser(names, source)
    inputs = [chooser.stated(name, "text_columns") for name in options.text_columns or ()]
    label = chooser.label(options.label_column, inputs) if request.need_labels else None
    if label in inputs:
        raise chooser.fail(f"{label!r} cannot be both the labels and an input", "Take it out of text_columns")
    if options.id_column:
        # A model remembers the option, and a file of queries may well have no ids.
        row_id = chooser.find(options.id_column)
        if row_id is None and request.is_first("id"):
            logger.warning("%s has no column %r (id_column), so its rows have no ids", source.path, options.id_column)
    else:
        row_id = next(iter(chooser.usual(ID_NAMES)), None)
    key = chooser.stated(request.key_column, "group_column or time_column") if request.key_column else None
    inputs = inputs or chooser.inputs([label or chooser.find(options.label_column or ""), row_id])
    note = f"inputs from {' + '.join(inputs)}" + (f", labels from {label}" if label else "")
    if request.is_first(note):
        logger.info("%s: %s", source.path, note)
    return Columns(inputs, label, row_id, key)
