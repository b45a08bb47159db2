"""Turns rows that have been read into a `Dataset`: splits them, numbers their labels and featurises them."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from topk_train.data.chunk import Chunk, LabelRows, RawInputs, SparseRows, kind_of
from topk_train.data.column_rows import ColumnRows
from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.data.featurizers.columns import ColumnsFeaturizer
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.featurizers.tensor import TensorFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.gathering import describe, gather, select
from topk_train.data.label_set import LabelSet, used_names
from topk_train.data.mapped import blocks
from topk_train.data.splitting import SplitOptions, sample, split_rows
from topk_train.data.spool import row_blocks
from topk_train.data.tensor_rows import TensorRows
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged

__all__ = ["FeatureOptions", "KnownLabels", "ModelStart", "assemble", "gather", "sort_options"]

logger = logging.getLogger(__name__)

# A text tends to name its subject first, in a title or a lead. At 3, the first word counts four times.
USUAL_START_WEIGHT, MAX_START_WEIGHT = 3.0, 1000


@dataclass(frozen=True)
class ModelStart:
    """A trained model to continue from. Its labels and features keep their ids, and new ones come after them."""

    featurizer: Featurizer
    label_names: Sequence[str]  # "0", "1", … for a model whose labels have no names
    label_texts: Mapping[str, str] = field(default_factory=dict)  # By name. They hold unless the data has others.
    train_rows: int = 0  # A new word was in none of them, which counts towards its IDF.


@dataclass(frozen=True)
class FeatureOptions:
    """How inputs become features. The fields are also the `data.*` config keys.

    Attributes:
        word_pairs: Also make a feature of each pair of neighbouring words.
        min_count: A word or a category must be in this many training rows.
        max_features: The most words and pairs to keep, and the most values of each category column.
        idf: Weigh sparse features by their inverse document frequency. With "auto", only if their values are counts.
        normalize: Scale each row of sparse features to length 1.
        renumber_ids: Give sparse features new ids without gaps. With "auto", only if most ids are not in use.
    """

    word_pairs: bool = False
    min_count: int = 1
    max_features: int = 1_000_000
    idf: bool | str = "auto"
    normalize: bool = True
    word_pieces: bool | str = "auto"
    fold_marks: bool | str = "auto"
    mend_typos: bool | str = "auto"
    start_weight: float | str = "auto"
    renumber_ids: bool | str = "auto"

    def __post_init__(self) -> None:
        for name in ("min_count", "max_features"):
            if not (isinstance(value := getattr(self, name), int) and value >= 1):
                raise UserError(f"{name} must be a whole number of at least 1; got {value!r}")
        for name in ("word_pairs", "normalize"):
            if not isinstance(value := getattr(self, name), bool):
                raise UserError(f"{name} must be true or false; got {value!r}")
        for name in ("idf", "word_pieces", "fold_marks", "mend_typos", "renumber_ids"):
            if (value := getattr(self, name)) not in (True, False, "auto"):
                raise UserError(f"{name} must be auto, true or false; got {value!r}")
        weight = self.start_weight
        if weight != "auto" and not (type(weight) in (int, float) and 0 <= float(weight) <= MAX_START_WEIGHT):
            raise UserError(f"start_weight must be auto or a number from 0 to {MAX_START_WEIGHT}; got {weight!r}")

    def for_text(self) -> dict[str, Any]:
        """The options of `TextFeaturizer.extend`."""
        return {
            "word_pairs": self.word_pairs,
            "min_count": self.min_count,
            "max_features": self.max_features,
            "word_pieces": "auto" if self.word_pieces == "auto" else bool(self.word_pieces),
            "fold_marks": bool(self.fold_marks),  # "auto" is true.
            "mend_typos": bool(self.mend_typos),
            "start_weight": USUAL_START_WEIGHT if self.start_weight == "auto" else self.start_weight,
        }


@dataclass(frozen=True)
class KnownLabels:
    """Labels that belong to the set whether or not a row has them, and the texts of some labels."""

    names: Sequence[str] = ()
    texts: dict[str, str] = field(default_factory=dict)

    def check_texts(self, train: LabelRows, source: str, fix: str) -> None:
        """Warn if `source`, where the texts came from, lacks some training labels, and refuse it if it lacks all."""
        used = used_names(train) if self.texts else []
        lacking = [name for name in used if name not in self.texts]
        if 0 < len(lacking) < len(used):
            logger.warning(
                "%s has no text for %d labels, such as %r; their names serve", source, len(lacking), lacking[0]
            )
        elif lacking:
            raise UserError(f"{source} has a text for none of the training labels; {fix}")


def sort_options(options: dict[str, Any], *groups: type) -> list[Any]:
    """One instance of each dataclass in `groups`, from the options that are its fields."""
    names = [[field.name for field in fields(group)] for group in groups]
    if unknown := set(options).difference(*names):
        raise UserError(f"unknown data option {', '.join(sorted(unknown))}; see `--help` for the options")
    return [
        group(**{key: options[key] for key in own if key in options}) for group, own in zip(groups, names, strict=True)
    ]


def _earlier_featurizer(start: ModelStart | None, inputs: RawInputs) -> Any:
    """The featuriser of `start` if it is to be extended, after checking that it takes such inputs."""
    if start is None:
        return None
    earlier, kind = start.featurizer, kind_of(inputs)
    if isinstance(earlier, ColumnsFeaturizer | TensorFeaturizer):
        if earlier.description != describe(inputs):
            raise UserError(
                f"the model of init_from takes {earlier.description}, but the data holds {describe(inputs)}"
            )
        return earlier
    if kind == "text" and earlier.kind not in ("text", "sparse", "dense", "image"):
        return None  # A pretrained encoder brings its own tokeniser, and reads `Split.texts`.
    has_other_width = isinstance(inputs, np.ndarray) and inputs.shape[1] != getattr(earlier, "width", None)
    if earlier.kind != kind or has_other_width:
        takes = f"dense rows of {earlier.width} numbers" if isinstance(earlier, DenseFeaturizer) else earlier.kind
        raise UserError(f"the model of init_from takes {takes} input, but the data holds {describe(inputs)}")
    return earlier


def _fit(
    inputs: RawInputs,
    label_texts: Texts | None,
    options: FeatureOptions,
    index_base: int,
    earlier: Any,
    earlier_rows: int,
) -> tuple[Any, Features, Features | None]:
    """The featuriser, and the features of the training rows and of the label texts."""
    featurizer: Any
    if isinstance(inputs, ColumnRows):
        return (earlier or ColumnsFeaturizer.for_columns(inputs)).extend(inputs, label_texts, **options.for_text())
    if isinstance(inputs, np.ndarray):
        featurizer = DenseFeaturizer(inputs.shape[1])
    elif isinstance(inputs, TensorRows):
        featurizer = TensorFeaturizer.for_rows(inputs)
    elif isinstance(inputs, SparseRows):
        featurizer = earlier or SparseFeaturizer.for_values(inputs, normalize=options.normalize, idf=options.idf)
        featurizer = replace(featurizer.extend(inputs, options.renumber_ids), index_base=index_base)
    else:
        groups = [inputs] if label_texts is None else [inputs, label_texts]
        featurizer = earlier or TextFeaturizer.empty()
        featurizer, features = featurizer.extend(
            groups, **options.for_text(), earlier_rows=earlier_rows if earlier else 0
        )
        return featurizer, features[0], None if label_texts is None else features[1]
    return featurizer, featurizer.transform(inputs), None


def _fingerprint(splits: Iterable[Split], label_set: LabelSet, label_texts: Texts | None) -> str:
    """A hash of the labels and of every split's rows."""
    digest = hashlib.sha256(repr(label_set.size).encode())
    parts: list[Any] = [Texts.of(label_set.names or ()), label_texts]
    for split in splits:
        parts += [split.labels, split.texts, split.features.bags, split.features.dense]
    for part in parts:
        if isinstance(part, TensorRows):  # Random transforms give other values each time, so none are fetched.
            digest.update(repr((part.shape, part.dtype.name, part.digest)).encode() + part.items.tobytes())
            continue
        for array in vars(part).values() if isinstance(part, Ragged | Texts) else [part]:
            digest.update(repr(getattr(array, "shape", None)).encode())
            for block in () if array is None else blocks(array):
                digest.update(np.ascontiguousarray(block).ravel().data)
    return digest.hexdigest()[:32]


def assemble(
    train: Chunk,
    val: Chunk | None,
    test: Chunk | None,
    *,
    known: KnownLabels,
    splitting: SplitOptions,
    featurizing: FeatureOptions,
    read_options: dict[str, Any],
    start: ModelStart | None,
) -> Dataset:
    """Split rows, number their labels, and fit a featuriser to the rows that train and to the label texts.

    Args:
        train: The training rows, from `gather`.
        val: The validation rows, or None to set some of `train` aside.
        test: The test rows, if any.
        known: Labels and label texts that are declared apart from the rows.
        splitting: How validation rows are chosen.
        featurizing: How inputs become features.
        read_options: How the rows were read. The featuriser remembers it for later inputs.
        start: A trained model to continue from, if any.
    """
    earlier = _earlier_featurizer(start, train.inputs)
    label_set = LabelSet(train.labels, start.label_names if start else (), known.names)
    if val is None:
        has_labels = np.concatenate([block.lengths > 0 for block in row_blocks(train.labels.rows)])
        if start is not None and round(splitting.val_fraction * has_labels.sum()) == 0:
            # Every row of so small an update trains. `fit` then finds that none is left to validate.
            is_train, is_val = np.ones_like(has_labels), has_labels
        else:
            is_train, is_val = split_rows(has_labels, train.keys, splitting)
        train, val = select(train, is_train), select(train, is_val)
    else:
        val = select(val, sample(np.ones(len(val), bool), splitting.val_file_max_rows, splitting.split_seed))

    label_texts = None
    if text_of := {**(start.label_texts if start else {}), **known.texts}:
        label_texts = Texts.of(text_of.get(name) or name for name in label_set.names or map(str, range(label_set.size)))
    index_base = read_options.get("index_base", 0)
    featurizer, train_features, label_features = _fit(
        train.inputs, label_texts, featurizing, index_base, earlier, start.train_rows if start else 0
    )
    if train_features.bags is not None and len(train_features.bags.ids) == 0:
        raise UserError("no training row has any word or feature; check text_columns, or lower min_count")

    def to_split(rows: Chunk) -> Split:
        features = train_features if rows is train else featurizer.transform(rows.inputs)
        texts = rows.inputs.texts if isinstance(rows.inputs, ColumnRows) else rows.inputs
        texts = texts if isinstance(texts, Texts) else None
        return Split(features, label_set.encode(rows.labels), texts=texts, ids=rows.ids)

    splits = [to_split(rows) for rows in (train, val, test) if rows is not None]
    return Dataset(
        kind="sparse" if featurizer.kind == "columns" else featurizer.kind,
        train=splits[0],
        val=splits[1],
        test=None if test is None else splits[2],
        num_labels=label_set.size,
        num_features=featurizer.num_features,
        featurizer=replace(featurizer, read_options=read_options),
        fingerprint=_fingerprint(splits, label_set, label_texts),
        label_names=label_set.names,
        label_texts=label_texts,
        label_features=label_features,
    )
