"""Loads the data that a config names, as `data=files` or `data=cifar100` do."""

from typing import Any

from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.inference.saved_model import SavedModel
from topk_train.plugins import call, import_target, takes
from topk_train.training.config import TrainConfig
from topk_train.training.continuation import load_start, model_start
from topk_train.training.presets import AUTO
from topk_train.training.updating.no_rows import changes_labels_alone, dataset_without_rows


def load_dataset(config: TrainConfig, start: SavedModel | None = None) -> Dataset:
    """Read or generate the data of `config.data`. `start` is the model of `init_from`, if it is loaded already."""
    if changes_labels_alone(config) and (start := start or load_start(config)):
        return dataset_without_rows(model_start(start, config), config.data.options)
    if config.data.import_path is None:
        raise UserError("there is no data: pass a dataset, or choose one with the option data, such as data=files")
    load = import_target(config.data.import_path, "data")
    options: dict[str, Any] = {"seed": config.seed, **config.data.options}
    if options.get("k") == AUTO:
        options["k"] = config.k
    if takes(load, "start") and (start := start or load_start(config)):
        options["start"] = model_start(start, config)
    return call(load, "data", **options)
