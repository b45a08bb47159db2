"""The rules behind `auto` for `data=interactions`. The values come from the validation rows of Amazon Beauty."""

import math
from typing import Any

from topk_train.training.config import TrainConfig
from topk_train.training.defaults import LEAST_STEPS, TABLE_ENTRIES, Statistics, shortlist_settings
from topk_train.training.presets import AUTO, flatten, load_preset

EPOCHS, MOST_EPOCHS = 5, 30


def _with_preset(config: TrainConfig, group: str, name: str) -> TrainConfig:
    """`config` with `group=name`, and with those of the group's options that the user has set."""
    given = {key: value for key, value in getattr(config, group).to_tree().items() if value != AUTO}
    return TrainConfig.from_tree(config.to_tree() | {group: load_preset(group, name) | given})


def _settings(config: TrainConfig, data: Statistics) -> dict[str, Any]:
    dim = config.model.dim
    if dim == AUTO:  # More entries than items would add nothing.
        dim = 2 ** int(math.log2(min(256, max(32, min(data.labels, TABLE_ENTRIES / (2 * data.labels))))))
    batch = config.data.batch_size
    if batch == AUTO:
        batch = 2 ** round(math.log2(min(1024, max(16, data.rows / 100))))
    epochs = config.trainer.max_epochs
    if epochs == AUTO:
        epochs = max(EPOCHS, min(MOST_EPOCHS, math.ceil(LEAST_STEPS * batch / data.rows)))
    # The next item is far less certain than a text's subject, so the shortlist searches wider than for texts.
    shortlist = shortlist_settings(data.labels, data.labels_per_row, config.k, batch, effort=0.5)
    settings = {
        "model.dim": dim,
        "model.dropout": 0.5,
        "data.batch_size": batch,
        "trainer.max_epochs": epochs,
        "trainer.check_val_every_n_epoch": epochs / 2,
        "strategy.name": "single" if config.num_ranks == 1 else "ddp",  # The encoder reads every label's vector.
        "head.init": "random",
        "head.init_norm": 0.1,
        "optim.warmup": 0.0,
        **{f"head.{name}": value for name, value in shortlist.items()},
    }
    if config.optim.tables.name in (AUTO, "adagrad"):
        rates = {"lr": 0.3 / math.sqrt(dim), "feature_lr_ratio": 4.5, "damping": 0.1}
        settings |= {f"optim.tables.{name}": value for name, value in rates.items()}
    return settings


def with_history_defaults(config: TrainConfig, data: Statistics) -> TrainConfig:
    """`config` with the settings chosen that differ for histories of items. The usual rules choose the rest."""
    if config.loss.name == AUTO and config.loss.import_path is None and config.loss.top1_weight == AUTO:
        config = _with_preset(config, "loss", "lk_sparse")
    if config.model.kind == AUTO and config.model.import_path is None:
        config = _with_preset(config, "model", "history")
    if config.model.kind != "history":
        return config
    open_keys = {key for key, value in flatten(config.to_tree()) if value == AUTO}
    return config.with_options({key: value for key, value in _settings(config, data).items() if key in open_keys})
