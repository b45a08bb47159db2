"""`init_from`: starts a run from a saved model, on data that may have new labels and features."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from torch import nn

from topk_train.data.assembly import ModelStart
from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.columns import ColumnsFeaturizer
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.data.memory_labels import label_name
from topk_train.errors import UserError
from topk_train.inference.saved_model import SavedModel, load_model
from topk_train.training.config import ModelConfig, TrainConfig
from topk_train.training.presets import AUTO

log = logging.getLogger(__name__)

CHANGEABLE_OPTIONS = ("dropout", "feature_dropout", "shift")  # These shape training, and no weight or answer.


def load_start(config: TrainConfig, encoder: nn.Module | None = None) -> SavedModel | None:
    """The model that `config.init_from` names, if any. A user's own encoder must be named or passed again."""
    if config.init_from is None:
        if key := "add_labels" if config.add_labels else "retire_labels" if config.retire_labels else None:
            raise UserError(f"{key} changes the labels of a trained model; set init_from=RUN/model")
        return None
    if config.output_dir != AUTO:
        source, target = (Path(path).expanduser().resolve() for path in (config.init_from, config.output_dir))
        if source == (target / "model").resolve() or target.is_relative_to(source):
            raise UserError(
                f"output_dir={config.output_dir} would change the model that init_from names; choose another folder"
            )
    named = [] if config.model.import_path is None else [config.model.import_path.partition(".")[0]]
    return load_model(config.init_from, allow_imports=named, encoder=encoder)


def label_names_of(model: SavedModel) -> Sequence[str]:
    """A name for each label. Labels that have none go by their ids."""
    return model.label_names or [str(label) for label in range(len(model.label_vectors))]


def model_start(model: SavedModel, config: TrainConfig) -> ModelStart:
    """What a dataset needs to know of `model`. The labels of `config.add_labels` come after the model's own."""
    names, added = label_names_of(model), dict.fromkeys(map(label_name, config.add_labels))
    texts = {} if model.label_texts is None else dict(zip(names, model.label_texts, strict=True))
    if "" in added:
        raise UserError("add_labels holds an empty name; remove it")
    if added:
        for name in added.keys() & names:
            del added[name]
        names, texts = [*names, *added], texts | {name: name for name in added}
    return ModelStart(model.featurizer, names, texts, model.train_rows)


def retired_labels(config: TrainConfig, names: Sequence[str], earlier: Collection[str]) -> set[str]:
    """The labels that stay out: `config.retire_labels`, and the `earlier` ones that are not added again."""
    retiring, added = set(map(label_name, config.retire_labels)), set(map(label_name, config.add_labels))
    if both := retiring & added:
        raise UserError(f"{min(both)!r} is in add_labels and in retire_labels; keep it in one of them")
    if unknown := retiring and retiring.difference(names, earlier):
        raise UserError(f"retire_labels: the model has no label {min(unknown)!r:.80}; mend the name")
    return retiring | set(earlier) - added


def data_start(config: TrainConfig, encoder: nn.Module | None = None) -> ModelStart | None:
    """What a dataset needs as its `start`, so that the labels and features of `config.init_from` keep their ids."""
    model = load_start(config, encoder)
    return None if model is None else model_start(model, config)


def _words(featurizer: object) -> list[str]:
    """The vocabulary, in order of id. The featuriser of mixed columns holds that of its texts."""
    words = getattr(featurizer, "words", None) or []
    return words if isinstance(words, list) else _words(words)


def check_data_continues(dataset: Dataset, start: SavedModel) -> None:
    """Refuse data in which an id means another label or feature than it does in `start`."""
    fix = "Files and WordNet continue a model by themselves; in Python, make the dataset with start=data_start(config)"
    known = list(label_names_of(start))
    if list((dataset.label_names or [str(label) for label in range(dataset.num_labels)])[: len(known)]) != known:
        raise UserError(f"init_from: this data has other labels than the model. {fix}")
    if not isinstance(start.featurizer, PretrainedFeaturizer):
        new, old = dataset.featurizer, start.featurizer
        is_alike = new.kind == old.kind and all(
            getattr(new, name, None) == getattr(old, name, None) for name in ("width", "style")
        )
        if is_alike and isinstance(new, ColumnsFeaturizer) and isinstance(old, ColumnsFeaturizer):
            is_alike = new.continues(old)
        if not (is_alike and _words(new)[: len(_words(old))] == _words(old)):
            raise UserError(f"init_from: this data has other inputs than the model was trained on. {fix}")


def with_model_of(start: SavedModel, config: TrainConfig) -> TrainConfig:
    """`config` with the encoder's settings taken from `start`. A setting of the user's must agree, or be changeable."""
    saved = {key: value for key, value in start.encoder.spec().items() if not isinstance(value, dict)}
    saved |= start.encoder.spec().get("arguments", {})
    given = {key: value for key, value in config.model.to_tree().items() if value != AUTO and key != "_target_"}
    for key, value in given.items():
        if key not in saved:
            log.warning("init_from: model.%s is not used, since the encoder comes from %s.", key, config.init_from)
        elif key in CHANGEABLE_OPTIONS and saved["kind"] != "external":
            saved[key] = value
        elif saved[key] != value:
            raise UserError(
                f"init_from: model.{key} is {value!r}, but the model in {config.init_from} has {saved[key]!r}, which "
                "its weights depend on. Leave that setting out, or train without init_from"
            )
    return config.model_copy(update={"model": ModelConfig.from_tree(saved)})
