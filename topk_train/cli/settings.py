"""Turns what Hydra has composed into a `TrainConfig`. Nothing past this point sees Hydra."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from topk_train.training.config import TrainConfig
from topk_train.training.presets import flatten

ABSENT = object()


def plain(config: Any) -> dict[str, Any]:
    """`config` as nested dictionaries, with every `${…}` replaced by its value."""
    tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return tree


def override_key(override: str) -> str:
    """The key of a command line's `key=value`, `+key=value` or `~key`."""
    return override.partition("=")[0].lstrip("+~")


def apply_per_loss(config: DictConfig, overrides: Collection[str]) -> None:
    """Merge an experiment's settings for the chosen loss into `config`, but for keys that `overrides` set."""
    given = set(map(override_key, overrides))
    with open_dict(config):
        table = config.pop("per_loss", None) or {}
    for key, value in flatten(table.get(config.loss.get("name"), {})):
        # A setting for the experiment's model or head does not apply to another that the user has swapped in.
        if key not in given and OmegaConf.select(config, key, default=ABSENT) is not ABSENT:
            OmegaConf.update(config, key, value)


def typed_config(config: DictConfig, overrides: Collection[str] = ()) -> TrainConfig:
    """Check a composed training config, which stays as it is, and return its typed form."""
    config = deepcopy(config)
    apply_per_loss(config, overrides)
    return TrainConfig.from_tree(plain(config))
