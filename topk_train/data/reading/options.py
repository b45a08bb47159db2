"""How to read a data file. The fields are also the config keys."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from topk_train.errors import UserError

FORMATS = (
    "csv", "tsv", "jsonl", "json", "parquet", "xlsx", "arff", "folder", "fasttext", "xmc", "libsvm", "pecos", "npz",
    "npy", "text",
)  # fmt: skip
# The options that name a table's input columns.
ROLE_OPTIONS = ("text_columns", "category_columns", "number_columns", "dense_columns")
# These describe a user's data, and not one file of it, so a model remembers them.
REMEMBERED = (
    *ROLE_OPTIONS, "label_column", "label_columns", "id_column", "label_separator", "label_prefix", "index_base",
    "found",
)  # fmt: skip
_CHOICES: dict[str, tuple[Any, ...]] = {
    "format": ("auto", *FORMATS),
    "other_columns": ("auto", "infer", "ignore"),
    "quoting": ("auto", "csv", "none"),
}
TEXT_KINDS = ("text", "hf_tokens", "hf_embedding")  # of featurisers
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "newline": "\n"}


@dataclass(frozen=True)
class ReadOptions:
    """None means: as the content, the usual names or the model say."""

    format: str = "auto"
    encoding: str | None = None  # None: as the byte-order mark says, or else UTF-8
    delimiter: str | None = None
    column_names: list[str] | None = None  # for a table with no header row
    text_columns: list[str] | None = None
    label_column: str | None = None
    id_column: str | None = None
    label_separator: str | None = None  # "none" keeps a cell whole
    label_prefix: str | None = None  # None: __label__
    index_base: int | None = None  # the first feature id; None: the model's, or else 0
    label_names: str | None = None  # a file that names label 0, 1, …
    labels_file: str | None = None  # the rows' labels, where the inputs' file has none
    category_columns: list[str] | None = None
    number_columns: list[str] | None = None
    dense_columns: list[str] | None = None  # numbers that form one dense vector, in this order, with none missing
    other_columns: str = "auto"  # infer or ignore; auto ignores them only in a file that has text or named inputs
    quoting: str = "auto"  # csv: a cell may stand in quotes; none: a quote is text like any other
    label_columns: list[str] | None = None  # one column of 0 and 1 for each label
    # No config key: what the training files turned out to be like. It holds for a later file wherever it fits.
    found: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in ("column_names", "label_columns", *ROLE_OPTIONS):
            if (value := getattr(self, name)) is not None:
                columns = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
                self._set(name, [str(column).strip() for column in columns] or None)
        for name in ("label_column", "id_column", "label_prefix", "label_names", "labels_file", "encoding"):
            if (value := getattr(self, name)) is not None:
                self._set(name, str(value) or None)
        for name in ("delimiter", "label_separator"):
            if (value := getattr(self, name)) is not None:
                self._set(name, _SPELLED_OUT.get(str(value), str(value)) or None)
        self._set("format", self.format or "auto")
        self._check()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} must be auto or one of {', '.join(choices[1:])}; got {value!r}")
        if self.label_column and self.label_columns:
            raise UserError("set either label_column, for a column of labels, or label_columns, for columns of 0 and 1")
        if self.dense_columns and self.input_columns != self.dense_columns:
            raise UserError("a model of dense_columns can have no text_columns, category_columns or number_columns")
        if (self.category_columns or self.number_columns) and len({*self.input_columns}) < len(self.input_columns):
            twice = max(self.input_columns, key=self.input_columns.count)
            raise UserError(f"{twice!r} is named twice in text_columns, category_columns and number_columns; keep one")
        if self.index_base not in (None, 0, 1):
            raise UserError(f"index_base must be 0 or 1; got {self.index_base!r}")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n\0'):
            raise UserError(f"delimiter must be one character, or the word tab; got {self.delimiter!r}")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)  # Also refuses codecs that are not for text.
            except LookupError:
                raise UserError(f"unknown encoding {self.encoding!r}; try utf-8, utf-16 or cp1252") from None

    @property
    def input_columns(self) -> list[str]:
        """The columns that are named as inputs, in any role."""
        return [name for option in ROLE_OPTIONS for name in getattr(self, option) or ()]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The options among the keys of `config`; other keys are ignored."""
        return cls(**{option.name: config[option.name] for option in fields(cls) if option.name in config})

    def remembered(self) -> dict[str, Any]:
        return {name: value for name in REMEMBERED if (value := getattr(self, name)) is not None}

    def filled(self, remembered: Mapping[str, Any]) -> Self:
        """These options, with the unset ones taken from `remembered`."""
        unset = {name: remembered[name] for name in REMEMBERED if getattr(self, name) is None and name in remembered}
        if self.label_column or self.label_columns:
            unset = {name: value for name, value in unset.items() if not name.startswith("label_column")}
        return replace(self, **unset)

    def for_model(self, featurizer: object) -> Self:
        """These options, with the unset ones as they were when the featuriser's model was trained."""
        options = self.filled(getattr(featurizer, "read_options", {}))
        return options.noting(takes_text=True) if getattr(featurizer, "kind", None) in TEXT_KINDS else options

    def earlier(self, topic: str, default: Any = None) -> Any:
        """What the training files showed about `topic`."""
        return (self.found or {}).get(topic, default)

    def noting(self, **found: Any) -> Self:
        """These options with more findings. The first one on each topic stands."""
        return replace(self, found={topic: one for topic, one in found.items() if one} | (self.found or {}))


@dataclass
class Request:
    """What a reader is asked for. What it decides goes into `options`, and then holds for later files."""

    options: ReadOptions
    need_labels: bool
    key_column: str | None = None  # a column to split the rows by
    said: set[str] = field(default_factory=set)
    may_infer_roles: bool = False  # true for the training files of a new model

    def note(self, **found: Any) -> None:
        self.options = self.options.noting(**found)

    def is_first(self, topic: str) -> bool:
        """True once for each topic, so that a note is not repeated for every row or file."""
        is_new = topic not in self.said
        self.said.add(topic)
        return is_new
