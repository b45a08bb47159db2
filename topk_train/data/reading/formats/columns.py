"""Finds the inputs, labels and ids among a file's columns or keys."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from topk_train.data.reading.options import ROLE_OPTIONS, ReadOptions, Request
from topk_train.data.reading.source import Source
from topk_train.errors import UserError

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
    has_open_roles: bool = False  # whether the inputs' roles are inferred later, from all the rows

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(name for name in (*self.inputs, self.label, self.id, self.key) if name is not None))


def plain_name(name: str) -> str:
    """A column's name without the case, spacing and marks that people vary."""
    return re.sub(r"[\s_-]+", "_", name.casefold().strip().strip("#*:\ufeff\u200b").strip())


def listed(names: Sequence[str], separator: str = ",") -> str:
    """Names for a message, cut short if there are many."""
    return separator.join(names[:30]) + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")


def header_strength(names: Sequence[str], request: Request) -> int:
    """How many of the three roles (inputs, labels, id) these names fill."""
    options, present = request.options, set(map(plain_name, names))
    roles = (
        options.input_columns or TEXT_NAMES + VECTOR_NAMES,
        [options.label_column] if options.label_column else LABEL_NAMES,
        [options.id_column] if options.id_column else ID_NAMES,
    )
    # A model's several columns, all on one line, are a header even with no labels or ids beside them.
    is_table_model = options.input_columns != (options.text_columns or [])
    has_all_inputs = is_table_model and present.issuperset(map(plain_name, options.input_columns))
    return has_all_inputs + sum(not present.isdisjoint(map(plain_name, role)) for role in roles)


class ColumnFinder:
    """Finds columns among `names`, however their case and spacing vary. `where` names the table in messages."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names, self.where = names, where
        self.by_plain_name: dict[str, list[str]] = {}
        for name in names:
            self.by_plain_name.setdefault(plain_name(name), []).append(name)

    def fail(self, problem: str, fix: str) -> Exception:
        columns = ", ".join(f"{name!r:.40}" for name in self.names[:20]) or "none"
        return UserError(f"{self.where}: {problem}; the columns are {columns}. {fix}")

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
            raise self.fail(f"there is no column {wanted!r}", f"Set {option} to one of them, or add the column")
        return found

    def all_stated(self, options: ReadOptions, option: str) -> list[str]:
        """The columns that one of `ROLE_OPTIONS` names."""
        return [self.stated(name, option) for name in getattr(options, option) or ()]

    def label(self, stated: str | None, inputs: Sequence[str]) -> str:
        if stated:
            return self.stated(stated, "label_column")
        found = self.usual(FIRST_LABEL_NAMES)[:1] or [n for n in self.usual(OTHER_LABEL_NAMES) if n not in inputs]
        if not found:
            raise self.fail("no labels were found", "Call their column labels, or name it with label_column=NAME")
        if len(found) > 1:
            raise self.fail(f"{' or '.join(map(repr, found))} could hold the labels", "Choose with label_column=NAME")
        return found[0]

    def found_inputs(self, taken: Sequence[str | None]) -> list[str]:
        """The columns with a usual name for inputs, or else the only column that is left, or else none."""
        found = [name for name in self.usual(TEXT_NAMES) if name not in taken] or self.usual(VECTOR_NAMES)[:1]
        others = [name for name in self.names if name and name not in taken and plain_name(name) not in LABEL_NAMES]
        return found or (others if len(others) == 1 else [])

    def no_text(self) -> Exception:
        return self.fail("no text was found", "Call its column text, or name the columns with text_columns=A,B")


def _input_columns(finder: ColumnFinder, request: Request, taken: Sequence[str | None]) -> tuple[list[str], bool]:
    """The input columns, and whether some of their roles are still to be inferred."""
    options = request.options
    stated = [name for option in ROLE_OPTIONS for name in finder.all_stated(options, option)]
    found = stated or finder.found_inputs(taken)
    wants_all = options.other_columns == "infer" or (options.other_columns == "auto" and not found)
    if request.may_infer_roles and wants_all:
        return [name for name in finder.names if name in stated or name not in taken], True
    if request.may_infer_roles and (options.category_columns or options.number_columns) and not options.text_columns:
        # Later files, and the model, then need the same text columns as this file has.
        texts = [name for name in finder.usual(TEXT_NAMES) if name not in (*taken, *stated)]
        request.options, found = replace(options, text_columns=texts), texts + stated
    if not found:
        raise finder.no_text()
    return found, False


def choose_columns(names: Sequence[str], source: Source, request: Request) -> Columns:
    """Which of a file's columns hold the inputs, the labels, the ids and the key to split by."""
    options, finder = request.options, ColumnFinder(names, str(source.path))
    stated = {name: option for option in ROLE_OPTIONS for name in finder.all_stated(options, option)}
    label = finder.label(options.label_column, list(stated)) if request.need_labels else None
    if label in stated:
        raise finder.fail(f"{label!r} cannot be both the labels and an input", f"Take it out of {stated[label]}")
    if options.id_column:
        # A model remembers the option, and a file of queries may well have no ids.
        row_id = finder.find(options.id_column)
        if row_id is None and request.is_first("id"):
            logger.warning("%s has no column %r (id_column), so its rows have no ids", source.path, options.id_column)
    else:
        row_id = next(iter(finder.usual(ID_NAMES)), None)
    key = finder.stated(request.key_column, "group_column or time_column") if request.key_column else None
    inputs, has_open_roles = _input_columns(finder, request, [label or finder.find(options.label_column or ""), row_id])
    if has_open_roles and key not in stated:
        inputs = [name for name in inputs if name != key]
    columns = Columns(inputs, label, row_id, key, has_open_roles)

    if has_open_roles and label and request.is_first(label):
        logger.info("%s: labels from %s", source.path, label)
    note = f"inputs from {listed(inputs, ' + ')}" + (f", labels from {label}" if label else "")
    if request.may_infer_roles and (unused := [name for name in names if name and name not in columns.used]):
        note += f"; not used: {listed(unused)} (see category_columns, number_columns and other_columns=infer)"
    if not has_open_roles and request.is_first(f"{inputs}, {label}"):
        logger.info("%s: %s", source.path, note)
    return columns
