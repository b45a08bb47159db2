"""The data of an update that only adds or retires labels."""

import hashlib
from typing import Any

import numpy as np

from topk_train.data.assembly import ModelStart
from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import Features
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.reading.label_files import made_distinct, read_label_texts
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged
from topk_train.training.config import TrainConfig
from topk_train.training.presets import load_preset


def changes_labels_alone(config: TrainConfig) -> bool:
    """Whether `config` asks for other labels, and names no rows. The command line's default data counts as none."""
    source, options = config.data.import_path, config.data.options
    if source == load_preset("data", "files")["_target_"]:
        return options.get("train") is None and bool(
            options.get("label_texts") or config.add_labels or config.retire_labels
        )
    return source in (None, load_preset("data", "synthetic")["_target_"]) and bool(
        config.add_labels or config.retire_labels
    )


def _listed_texts(path: str, encoding: str | None) -> dict[str, str]:
    listed = read_label_texts(path, encoding)
    if not listed.names:
        raise UserError(f"{path} does not say which label each text belongs to; write name<tab>text on each line")
    return dict(zip(made_distinct(listed.names, path), listed.texts, strict=True))


def dataset_without_rows(start: ModelStart, options: dict[str, Any]) -> Dataset:
    """The labels of `start` and of `options["label_texts"]`. One blank row without labels stands in for the splits."""
    if given := [key for key in ("val", "test") if options.get(key) is not None]:
        raise UserError(f"data.{given[0]} needs data.train; to measure the changed model, use the evaluate command")
    path = options.get("label_texts")
    text_of = {**start.label_texts, **(_listed_texts(path, options.get("encoding")) if path else {})}
    names = list(dict.fromkeys([*start.label_names, *text_of]))
    texts = Texts.of(text_of.get(name) or name for name in names) if text_of else None

    featurizer: Any = start.featurizer
    nothing, label_features = Ragged.from_lists([[]]), None
    features = Features(Ragged(nothing.offsets, nothing.ids, np.zeros(0, np.float32)))
    kind: Any = {"columns": "sparse", "hf_tokens": "text", "hf_embedding": "text"}.get(featurizer.kind, featurizer.kind)
    if kind == "dense":
        features = Features(dense=np.zeros((1, featurizer.num_features), np.float32))
    elif kind not in ("text", "sparse"):
        raise UserError(f"the labels of a model of {kind} inputs change only along with some rows; give it data")
    if isinstance(featurizer, TextFeaturizer) and texts is not None:
        featurizer, (label_features,) = featurizer.extend([texts], earlier_rows=start.train_rows)
    blank = Split(features, nothing, texts=Texts.of([""]))
    return Dataset(
        kind=kind,
        train=blank,
        val=blank,
        test=None,
        num_labels=len(names),
        num_features=0 if isinstance(featurizer, PretrainedFeaturizer) else featurizer.num_features,
        featurizer=featurizer,
        fingerprint=hashlib.sha256(repr((names, text_of)).encode(errors="replace")).hexdigest()[:32],
        label_names=names,
        label_texts=texts,
        label_features=label_features,
    )
