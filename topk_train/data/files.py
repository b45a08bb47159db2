"""`data=files`: a dataset from the user's own files."""

import logging
import re
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from topk_train.data.assembly import FeatureOptions, KnownLabels, ModelStart, assemble, gather, sort_options
from topk_train.data.cache import cached
from topk_train.data.chunk import Chunk
from topk_train.data.dataset import Dataset
from topk_train.data.reading.formats.arff import find_xml
from topk_train.data.reading.formats.folder import files_in
from topk_train.data.reading.label_checks import Doubt, label_doubts
from topk_train.data.reading.label_files import (
    find_companion,
    made_distinct,
    names_by_id,
    read_label_texts,
    read_vocabulary,
)
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Paths, Source, expand_paths
from topk_train.data.reading.streams import Numbering, numbered_names, read_files
from topk_train.data.splitting import SplitOptions
from topk_train.data.summary import log_summary
from topk_train.errors import UserError

__all__ = ["ModelStart", "load_files"]

logger = logging.getLogger(__name__)


def _known_labels(reading: ReadOptions, texts_path: str | None) -> tuple[KnownLabels, Numbering | None]:
    """The labels that the files of names and of texts declare, and the names of numbered labels if they give any."""
    names, by_id = read_vocabulary(reading.label_names, reading.encoding) if reading.label_names else ([], {})
    if texts_path is None:
        return KnownLabels(names), Numbering(names, by_id) if names else None
    listed = read_label_texts(texts_path, reading.encoding)
    keys = listed.names and [by_id.get(key, key) for key in made_distinct(listed.names, texts_path)]
    by_id = by_id or names_by_id(listed.ids, keys or [])
    if names and not (keys and set(keys) & set(names)):
        if len(names) != len(listed.texts):
            raise UserError(
                f"{texts_path} has {len(listed.texts):,} texts, but {reading.label_names} has {len(names):,} names; "
                "write one text for each name, in the same order, or write name<tab>text"
            )
        keys = names
    numbered = names or (keys if listed.names_are_numbered else None)
    keys = keys or [str(number) for number in range(len(listed.texts))]
    known = KnownLabels([*(names or ()), *keys], dict(zip(keys, listed.texts, strict=True)))
    return known, Numbering(numbered, by_id) if numbered else None


def _refusal(doubt: Doubt, path: Path, encoding: str | None) -> UserError:
    """The doubt as an error, with the first line of a text file that holds its label."""
    line, label = None, re.compile(rf"(?<![^\W_]){re.escape(doubt.label)}(?!\w)")
    with suppress(UserError):
        lines = Source(path, None, encoding).lines() if path.is_file() else ()
        line = next((number for number, text in islice(lines, 100_000) if label.search(text)), None)
    where = f"{path}, line {line}" if line else path
    return UserError(f"{where}: {doubt.message}\nIf the labels are right as they are, set check_labels=false")


def load_files(
    train: Paths | None,
    val: Paths | None = None,
    test: Paths | None = None,
    *,
    seed: int = 0,
    train_labels: Paths | None = None,
    val_labels: Paths | None = None,
    test_labels: Paths | None = None,
    label_texts: str | None = None,
    cache: bool = True,
    start: ModelStart | None = None,
    check_labels: bool = True,
    **options: Any,
) -> Dataset:
    """Read, split and featurise files.

    Args:
        train: The training rows: a path, a glob, or a list of them.
        val: The validation rows. By default, some training rows are set aside.
        test: The test rows.
        seed: Changes nothing. The split has its own seed, so that all runs validate on the same rows.
        train_labels: The files of the labels of `train`, if it holds only inputs.
        val_labels: The same for `val`.
        test_labels: The same for `test`.
        label_texts: A file with a text for each label.
        cache: Keep the parsed data under `data_root()`, and use it again while the files are unchanged.
        start: A trained model to continue from, whose labels and features keep their ids.
        check_labels: Refuse labels that cannot be what was meant. Otherwise they get a warning.
        **options: The fields of `ReadOptions`, `SplitOptions` and `FeatureOptions`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "rows.csv").write_text("text,label\\ngreen tea,tea\\nblue ink,ink\\n")
        ...     load_files(Path(folder, "rows.csv"), cache=False).label_names
        ['ink', 'tea']
    """
    if train is None:
        raise UserError("data=files needs a training file: set data.train=FILE")
    reading, splitting, featurizing = sort_options(options, ReadOptions, SplitOptions, FeatureOptions)
    if not isinstance(check_labels, bool):
        raise UserError(f"check_labels must be true or false; got {check_labels!r}")
    if reading.labels_file:
        raise UserError("labels_file is for evaluating; for training, set train_labels, val_labels and test_labels")
    if val is not None and splitting.key_column:
        raise UserError("group_column and time_column choose the validation rows, so they cannot go with a val file")
    if start is not None:
        reading = reading.for_model(start.featurizer)
    given = {"train": (train, train_labels), "val": (val, val_labels), "test": (test, test_labels)}
    for name, (inputs, labels) in given.items():
        if inputs is None and labels is not None:
            raise UserError(f"{name}_labels is set, but {name}, the file of their inputs, is not")
    parts = {
        name: (expand_paths(inputs, folders=True), None if labels is None else expand_paths(labels))
        for name, (inputs, labels) in given.items()
        if inputs is not None
    }

    def build() -> Dataset:
        known, numbering = _known_labels(reading, label_texts)
        earlier_ids = reading.earlier("label_ids", {})
        names = numbered_names(start.featurizer, start.label_names) if start else None
        if numbering is None and (names or earlier_ids):
            numbering = Numbering(list(names or ()), earlier_ids)
        request = Request(reading, need_labels=True, key_column=splitting.key_column, may_infer_roles=start is None)
        rows: dict[str, Chunk] = {}
        for name, (inputs, labels) in parts.items():
            rows[name] = gather(read_files(inputs, labels, request, numbering), like=rows.get("train"))
            request.key_column, request.may_infer_roles = None, False
        fix = "write name<tab>text on each line, or give label_names, a file with the name that belongs to each line"
        if start is None:  # An update may give texts only for the labels that it adds.
            known.check_texts(rows["train"].labels, str(label_texts), fix)
        remembered = request.options.remembered()
        if numbering and numbering.by_id:
            remembered["found"] = remembered.get("found", {}) | {"label_ids": earlier_ids | numbering.by_id}
        earlier_names = list(start.label_names) if start else []
        # Label numbers in later files then mean the model's own ids, with no list of names at hand.
        if numbering and earlier_names[: len(numbering.names)] == numbering.names[: len(earlier_names)]:
            remembered["labels_are_numbered"] = True
        dataset = assemble(
            rows["train"], rows.get("val"), rows.get("test"),
            known=known, splitting=splitting, featurizing=featurizing, read_options=remembered, start=start,
        )  # fmt: skip
        if reading.label_names and start is None and not dataset.label_counts[: len(set(known.names))].any():
            raise UserError(
                f"{reading.label_names}, line 1: no training row has {known.names[0]!r:.60} or any label below it; "
                "write one name a line, as the rows spell them, or id<tab>name"
            )
        return dataset

    if cache and start is None:
        files: list[Path] = [
            path for listed in (reading.label_names, label_texts) if listed for path in expand_paths(listed)
        ]
        for inputs, labels in parts.values():
            files += [file for path in inputs for file in (files_in(path) if path.is_dir() else [path])]
            files += labels or [file for path in inputs for file in (find_companion(path), find_xml(path)) if file]
        roles = {name: [len(inputs), len(labels or ())] for name, (inputs, labels) in parts.items()}
        read_settings = asdict(reading) | {"label_names": bool(reading.label_names), "label_texts": bool(label_texts)}
        if any(path.is_dir() for inputs, _ in parts.values() for path in inputs):  # Names give ids and labels there.
            read_settings["paths"] = list(map(str, files))
        dataset = cached(build, files, ["files", roles, read_settings, asdict(splitting), asdict(featurizing)])
    else:
        dataset = build()
    doubts = label_doubts(dataset, reading.label_separator == "none", is_update=start is not None)
    if check_labels and (grave := next((doubt for doubt in doubts if doubt.grave), None)):
        raise _refusal(grave, (parts["train"][1] or parts["train"][0])[0], reading.encoding)
    log_summary(dataset, doubts)
    return dataset
