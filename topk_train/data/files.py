"""`data=files`: a dataset from the user's own files."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from topk_train.data.assembly import FeatureOptions, KnownLabels, ModelStart, assemble, gather, sort_options
from topk_train.data.cache import cached
from topk_train.data.chunk import Chunk
from topk_train.data.dataset import Dataset
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.label_files import find_companion, made_distinct, read_label_names, read_label_texts
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.roles import infer_roles, read_columns
from topk_train.data.reading.source import Paths, expand_paths
from topk_train.data.reading.streams import Numbering, numbered_names, read_files
from topk_train.data.splitting import SplitOptions
from topk_train.data.summary import log_summary
from topk_train.errors import UserError

__all__ = ["ModelStart", "load_files"]

logger = logging.getLogger(__name__)


def _known_labels(reading: ReadOptions, texts_path: str | None) -> tuple[KnownLabels, Numbering | None]:
    """The labels that the files of names and of texts declare, and the names of numbered labels if they give any."""
    names = read_label_names(reading.label_names, reading.encoding) if reading.label_names else None
    if texts_path is None:
        return KnownLabels(names or ()), Numbering(names) if names else None
    listed = read_label_texts(texts_path, reading.encoding)
    keys = listed.names and made_distinct(listed.names, texts_path)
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
    return known, Numbering(numbered) if numbered else None


def _with_inferred_roles(rows: Chunk, request: Request, where: str) -> Chunk:
    """`rows`, with their cells converted if the reader has left that until all of them are known."""
    if not isinstance(rows.inputs, Frame):
        return rows
    request.options = infer_roles(rows.inputs, replace(request.options, other_columns="infer"), where)
    return gather([(where, replace(rows, inputs=read_columns(rows.inputs, request.options, where)))])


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
        name: (expand_paths(inputs), None if labels is None else expand_paths(labels))
        for name, (inputs, labels) in given.items()
        if inputs is not None
    }

    def build() -> Dataset:
        known, numbering = _known_labels(reading, label_texts)
        if numbering is None and start and (names := numbered_names(start.featurizer, start.label_names)):
            numbering = Numbering(list(names))
        request = Request(reading, need_labels=True, key_column=splitting.key_column, may_infer_roles=start is None)
        rows: dict[str, Chunk] = {}
        for name, (inputs, labels) in parts.items():
            gathered = gather(read_files(inputs, labels, request, numbering), like=rows.get("train"))
            rows[name] = _with_inferred_roles(gathered, request, str(inputs[0]))
            request.key_column, request.may_infer_roles = None, False
        fix = "write name<tab>text on each line, or give label_names, a file with the name that belongs to each line"
        known.check_texts(rows["train"].labels, str(label_texts), fix)
        remembered = request.options.remembered()
        earlier_names = list(start.label_names) if start else []
        # Label numbers in later files then mean the model's own ids, with no list of names at hand.
        if numbering and earlier_names[: len(numbering.names)] == numbering.names[: len(earlier_names)]:
            remembered["labels_are_numbered"] = True
        return assemble(
            rows["train"], rows.get("val"), rows.get("test"),
            known=known, splitting=splitting, featurizing=featurizing, read_options=remembered, start=start,
        )  # fmt: skip

    if cache and start is None:
        files: list[Path] = [
            path for listed in (reading.label_names, label_texts) if listed for path in expand_paths(listed)
        ]
        for inputs, labels in parts.values():
            files += inputs + (labels or list(filter(None, map(find_companion, inputs))))
        roles = {name: [len(inputs), len(labels or ())] for name, (inputs, labels) in parts.items()}
        read_settings = asdict(reading) | {"label_names": bool(reading.label_names), "label_texts": bool(label_texts)}
        dataset = cached(build, files, ["files", roles, read_settings, asdict(splitting), asdict(featurizing)])
    else:
        dataset = build()
    log_summary(dataset)
    return dataset
