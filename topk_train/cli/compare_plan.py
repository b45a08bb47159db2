"""Checks the options of `compare`, and composes the training config of each loss."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra import compose
from omegaconf import DictConfig

from topk_train import __version__
from topk_train.cli.settings import apply_per_loss, override_key, plain, typed_config
from topk_train.errors import UserError
from topk_train.parallel.placement import find_placement
from topk_train.reports.comparison.space import Axis
from topk_train.training.config import TrainConfig
from topk_train.training.presets import AUTO, flatten

OWN_OPTIONS = ("losses", "baseline", "trials", "seeds", "search", "output_dir", "resume")
# These do not change a result, so they may differ when a comparison resumes.
FREE_KEYS = (
    "logger.", "trainer.enable_progress_bar", "trainer.log_every_n_steps", "trainer.timeout_minutes",
    "checkpoint.every_",
)  # fmt: skip


def _setup(config: DictConfig) -> dict[str, Any]:
    flat = flatten({key: value for key, value in plain(config).items() if key not in OWN_OPTIONS})
    return {key: value for key, value in flat if not key.startswith(FREE_KEYS)}


@dataclass(frozen=True)
class Plan:
    """What a comparison will run.

    Attributes:
        configs: The training config of each loss.
        baseline: The loss that differences are taken from.
        axes: The directions in which settings are searched.
        held: The keys that the user has set, which the search leaves alone.
        base_setup: The training settings before a loss is chosen.
    """

    configs: dict[str, DictConfig]
    baseline: str
    axes: list[Axis]
    held: frozenset[str]
    base_setup: dict[str, Any]

    @property
    def searched_keys(self) -> list[str]:
        return [key for axis in self.axes for key in axis.keys]

    def shared_setup(self, data: str) -> dict[str, Any]:
        """What all runs have in common, and so may not change when the comparison resumes. `data` is its digest."""
        return {
            "data": data,
            "the version of topk_train": __version__,
            "search": [[axis.keys, axis.factor] for axis in self.axes],
            "the searched keys that you hold": sorted(self.held.intersection(self.searched_keys)),
        }

    def loss_setups(self) -> dict[str, dict[str, Any]]:
        """For each loss, the settings that its results depend on."""
        return {loss: _setup(config) for loss, config in self.configs.items()}


def _losses(given: Any) -> list[str]:
    are_names = isinstance(given, list) and all(
        isinstance(name, str) and re.fullmatch(r"[\w-]+", name) for name in given
    )
    if not (are_names and given and len(set(given)) == len(given)):
        raise UserError(f"losses must be a list of different names, such as 'losses=[lk,cross_entropy]'; got {given!r}")
    return given


def _axes(search: dict[str, Any] | None) -> list[Axis]:
    if not isinstance(search, dict | None):
        raise UserError(f"search must hold named axes (see `compare --help`); got {search!r}")
    axes: list[Axis] = []
    for name, axis in (search or {}).items():
        if axis is None:
            continue
        has_fields = isinstance(axis, dict) and set(axis) == {"keys", "factor"} and isinstance(axis["keys"], list)
        if not (has_fields and isinstance(axis["factor"], int | float) and 1 < axis["factor"] < math.inf):
            raise UserError(f"search.{name} needs a list `keys` and a `factor` above 1, or null; got {axis!r}")
        axes.append(Axis(name, tuple(map(str, axis["keys"])), axis["factor"]))
    keys = [key for axis in axes for key in axis.keys]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"search names {repeated[0]} twice; a key can follow one axis only")
    return axes


def _check_searchable(axes: Sequence[Axis], configs: dict[str, DictConfig]) -> None:
    """Beyond the known fractions, any option that holds a fraction will do, such as one of a user's own loss."""
    fractions = {key for config in configs.values() for key, value in _setup(config).items() if type(value) is float}
    fractions |= set(TrainConfig.fraction_keys())
    for axis in axes:
        if unknown := [key for key in axis.keys if key not in fractions]:
            raise UserError(f"search.{axis.name} names {unknown[0]}, which is not an option that takes a fraction")


def _check_options(config: DictConfig, keys: Sequence[str]) -> None:
    if "loss" in keys:
        raise UserError("compare takes a list in place of loss=, such as 'losses=[lk,cross_entropy]'")
    for name in ("trials", "seeds"):
        if type(config[name]) is not int or config[name] < 1:
            raise UserError(f"{name} must be a whole number of at least 1; got {config[name]!r}")
    if config.resume not in (None, AUTO):
        raise UserError("compare resumes by itself; give the comparison's folder as output_dir, and leave resume out")
    if (config.trainer.devices, config.trainer.num_nodes) != (1, 1) or find_placement() is not None:
        raise UserError(
            "compare trains in one process on one device; leave trainer.devices and trainer.num_nodes at 1. "
            "data.batch_size is global, so the settings that it finds carry over to more devices"
        )


def _loss_configs(losses: Sequence[str], overrides: Sequence[str]) -> dict[str, DictConfig]:
    common = [item for item in overrides if override_key(item).split(".")[0] not in (*OWN_OPTIONS, "loss")]
    unused = loss_options = [item.lstrip("+") for item in overrides if override_key(item).startswith("loss.")]
    configs = {}
    for loss in losses:
        config = compose("config", [*common, f"loss={loss}"])
        if own := [item for item in loss_options if override_key(item).removeprefix("loss.") in config.loss]:
            config = compose("config", [*common, f"loss={loss}", *own])
            unused = [item for item in unused if item not in own]
        apply_per_loss(config, overrides)
        typed_config(config)  # It refuses a bad setting.
        configs[loss] = config
    if unused:
        raise UserError(f"none of the losses {', '.join(losses)} has the option {override_key(unused[0])}")
    return configs


def make_plan(config: DictConfig, overrides: Sequence[str]) -> Plan:
    """Check the options of `compare`, and compose each loss's config. Hydra must be initialised."""
    keys, options = list(map(override_key, overrides)), plain(config)
    _check_options(config, keys)
    losses, axes, baseline = _losses(options["losses"]), _axes(options["search"]), config.baseline
    if baseline == AUTO:
        baseline = "cross_entropy" if "cross_entropy" in losses else losses[0]
    if baseline not in losses:
        raise UserError(f"baseline must be one of the losses ({', '.join(losses)}); got {baseline!r}")
    configs = _loss_configs(losses, overrides)
    _check_searchable(axes, configs)
    return Plan(configs, baseline, axes, frozenset(keys), _setup(config))
