"""Finds the inputs, labels and ids among a file's columns or keys."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from topk_train.data.reading.frames import by_plain_name, plain_name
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
LAST_LABEL_NAMES = ("subjects", "keywords")
LABEL_NAMES = FIRST_LABEL_NAMES + OTHER_LABEL_NAMES + LAST_LABEL_NAMES
ID_NAMES = ("id", "uid", "_id")
# Such columns hold row numbers, ids or the answers. "Unnamed: 0" is the index of a frame that went through CSV.
NO_INPUTS = (
    "", "unnamed:_0", "_index_level_0_", "idx", *ID_NAMES, *FIRST_LABEL_NAMES,
    "label_text", "label_texts", "label_name", "label_names", "label_id", "label_ids",
)  # fmt: skip


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    label: str | None
    id: str | None
    key: str | None
    marks: Sequence[str] = ()  # the columns of 0 and 1, one for each label
    has_open_roles: bool = False  # whether the inputs' roles are still to be inferred from their cells

    @property
    def used(self) -> list[str]:
        names = (*self.inputs, self.label, *self.marks, self.id, self.key)
        return list(dict.fromkeys(name for name in names if name is not None))


def listed(names: Sequence[str], separator: str = ",") -> str:
    """Names for a message, cut short if there are many."""
    return separator.join(names[:30]) + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")


def header_strength(names: Sequence[str], request: Request) -> int:
    """How many of the three roles (inputs, labels, id) these names fill."""
    options, present = request.options, {plain_name(name) for name in names if len(name) < 200}
    inputs = options.input_columns or options.earlier("inputs", [])
    roles = (
        options.input_columns or [*inputs, *TEXT_NAMES, *VECTOR_NAMES],
        options.label_columns or ([options.label_column] if options.label_column else LABEL_NAMES),
        [options.id_column] if options.id_column else ID_NAMES,
    )
    # A model's several columns, all on one line, are a header even with no labels or ids beside them.
    is_table_model = len(inputs) > 1 or options.input_columns != (options.text_columns or [])
    has_all_inputs = is_table_model and present.issuperset(map(plain_name, inputs))
    return has_all_inputs + sum(not present.isdisjoint(map(plain_name, role)) for role in roles)


class ColumnFinder:
    """Finds columns among `names`, however their case and spacing vary. `where` names the table in messages."""

    def __init__(self, names: Sequence[str], where: str) -> None:
        self.names, self.where, self.by_plain_name = names, where, by_plain_name(names)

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
        """The columns that an option such as `text_columns` names."""
        return [self.stated(name, option) for name in getattr(options, option) or ()]

    def label(self, options: ReadOptions, inputs: Sequence[str]) -> str:
        if options.label_column:
            return self.stated(options.label_column, "label_column")
        found = self.usual([options.earlier("label", "target_ind"), *FIRST_LABEL_NAMES])[:1]
        for names in (OTHER_LABEL_NAMES, LAST_LABEL_NAMES):
            found = found or [name for name in self.usual(names) if name not in inputs]
        if not found:
            fix = "or with label_columns=A,B,C if each label has a column of 0 and 1"
            raise self.fail("no labels were found", f"Call their column labels, name it with label_column=NAME, {fix}")
        if len(found) > 1:
            raise self.fail(f"{' or '.join(map(repr, found))} could hold the labels", "Choose with label_column=NAME")
        return found[0]

    def found_inputs(self, options: ReadOptions, taken: Sequence[str | None]) -> list[str]:
        """The columns of training, or else those with a usual name for inputs, or else the only one that is left."""
        others = [name for name in self.names if name not in taken and plain_name(name) not in LABEL_NAMES + NO_INPUTS]
        return (
            self.usual(options.earlier("inputs", ()))
            or [name for name in self.usual(TEXT_NAMES) if name not in taken]
            or self.usual(VECTOR_NAMES)[:1]
            or (others if len(others) == 1 else [])
        )

    def no_text(self) -> Exception:
        return self.fail("no text was found", "Call its column text, or name the columns with text_columns=A,B")


def _input_columns(finder: ColumnFinder, request: Request, taken: Sequence[str | None]) -> tuple[list[str], bool]:
    """The input columns, and whether some of their roles are still to be inferred."""
    options = request.options
    stated = [name for option in ROLE_OPTIONS for name in finder.all_stated(options, option)]
    found = stated or finder.found_inputs(options, taken)
    wants_all = options.other_columns == "infer" or (options.other_columns == "auto" and not found)
    if request.may_infer_roles and wants_all:
        return [name for name in finder.names if name in stated or name not in taken], True
    if request.may_infer_roles and (options.category_columns or options.number_columns) and not options.text_columns:
        # Later files, and the model, then need the same text columns as this file has.
        texts = [name for name in finder.usual(TEXT_NAMES) if name not in (*taken, *stated)]
        request.options, found = replace(options, text_columns=texts), texts + stated
    if not found:
        raise finder.no_text()
    if (absent := [name for name in options.earlier("inputs", ()) if not (stated or finder.find(name))]) and (
        request.is_first("absent")
    ):
        logger.warning("%s has no column %s, as in training; reading %s", finder.where, listed(absent), listed(found))
    return found, False


def choose_columns(names: Sequence[str], source: Source, request: Request) -> Columns:
    """Which of a file's columns hold the inputs, the labels, the ids and the key to split by."""
    options, finder = request.options, ColumnFinder(names, str(source.path))
    stated = {name: option for option in ROLE_OPTIONS for name in finder.all_stated(options, option)}
    marks = finder.all_stated(options, "label_columns") if request.need_labels else []
    label = finder.label(options, list(stated)) if request.need_labels and not marks else None
    if both := next((name for name in (label, *marks) if name in stated), None):
        raise finder.fail(f"{both!r} cannot be both the labels and an input", f"Take it out of {stated[both]}")
    if options.id_column:
        # A model remembers the option, and a file of queries may well have no ids.
        row_id = finder.find(options.id_column)
        if row_id is None and request.is_first("id"):
            logger.warning("%s has no column %r (id_column), so its rows have no ids", source.path, options.id_column)
    else:
        row_id = next(iter(finder.usual(ID_NAMES)), None)
    key = finder.stated(request.key_column, "group_column or time_column") if request.key_column else None
    taken = [label, row_id, *finder.usual(options.label_columns or [options.label_column or ""])]
    inputs, has_open_roles = _input_columns(finder, request, taken)
    if has_open_roles and key not in stated:
        inputs = [name for name in inputs if name != key]
    columns = Columns(inputs, label, row_id, key, marks, has_open_roles)
    if not has_open_roles and request.is_first(f"{inputs}, {label}"):
        note = f", labels from {label or listed(marks)}" if request.need_labels else ""
        if request.may_infer_roles and (unused := [name for name in names if name and name not in columns.used]):
            note += f"; not used: {listed(unused)} (see category_columns, number_columns and other_columns=infer)"
        logger.info("%s: inputs from %s%s", source.path, listed(inputs, " + "), note)
    return columns
