"""Functions of release 3a47c21 whose successors take other arguments. Only `topk_train.aliases` leads here.

Most of them take Hydra's `DictConfig`, and some change it in place. New code calls `topk_train.fit`.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from topk_train.cli.rank import run_rank
from topk_train.cli.settings import apply_per_loss, plain, typed_config
from topk_train.data.dataset import Dataset
from topk_train.plugins import call, import_target, takes
from topk_train.reports.html import write_report
from topk_train.training import builders, loop, resume, sources
from topk_train.training import resolve as resolving
from topk_train.training.checkpoint import read_label_vectors
from topk_train.training.config import LossConfig, TrainConfig
from topk_train.training.continuation import with_model_of
from topk_train.training.defaults import Statistics
from topk_train.training.export import export_model
from topk_train.training.fit import fit
from topk_train.training.presets import AUTO, load_preset
from topk_train.training.result import RunResult


def _on_dict_config(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def adapted(config: DictConfig, *arguments: Any, **options: Any) -> Any:
        return function(typed_config(config), *arguments, **options)

    return adapted


def _write_back(config: DictConfig, settings: TrainConfig) -> None:
    with open_dict(config):
        for key, value in settings.to_tree().items():
            config[key] = value


load_dataset = _on_dict_config(sources.load_dataset)
identity = _on_dict_config(resume.run_identity)
build_encoder = _on_dict_config(builders.build_encoder)
build_head = _on_dict_config(builders.build_head)
build_schedule = _on_dict_config(builders.build_schedule)
build_module = _on_dict_config(builders.build_module)
start_labels = _on_dict_config(builders.start_labels)


def train(config: DictConfig, overrides: Collection[str] = (), *, save_model: bool = True) -> RunResult:
    report = write_report if save_model else None
    model = fit(typed_config(config, overrides), build_model=save_model, write_report=report)
    apply_per_loss(config, overrides)
    _write_back(config, model.config)
    return model.result


def train_rank(config: DictConfig, overrides: list[str], *, is_first: bool) -> None:
    run_rank(typed_config(config, overrides), is_first=is_first)


def check(config: DictConfig, *, resolved: bool = False) -> None:
    config.trainer.precision = typed_config(config).trainer.precision


def fill(config: DictConfig, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if OmegaConf.select(config, key) == AUTO:
            OmegaConf.update(config, key, value)


def replace_group(config: DictConfig, group: str, name: str, options: dict[str, Any] | None = None) -> None:
    given = {key: value for key, value in config[group].items() if value != AUTO}
    with open_dict(config):
        config[group] = load_preset(group, name) | (options or {}) | given
    fill(config, {f"{group}.k": "${k}"})


def instantiate(node: DictConfig, group: str, *, without: tuple[str, ...] = (), **extra: Any) -> Any:
    options = {key: value for key, value in plain(node).items() if key not in without}
    return call(import_target(options.pop("_target_"), group), group, **options, **extra)


def build_surrogate(config: DictConfig) -> Any:
    return resolving.build_loss(LossConfig.from_tree(plain(config.loss)), config.k)


def choose_loss(config: DictConfig, dataset: Dataset) -> None:
    _write_back(config, resolving.resolve_loss(typed_config(config), Statistics.of(dataset)))


def resolve(config: DictConfig, dataset: Dataset, surrogate: Any, ranks: Any, start: Any) -> None:
    settings = typed_config(config) if start is None else with_model_of(start, typed_config(config))
    _write_back(config, resolving.resolve(settings, Statistics.of(dataset)))


def without_test(source: str, start: Any = None, **options: Any) -> Dataset:
    load = import_target(source, "data")
    return replace(load(**options, **({"start": start} if takes(load, "start") else {})), test=None)


def fit_and_test(module: Any, dataset: Dataset, keeper: Any, callbacks: Any, loggers: Any, **options: Any) -> RunResult:
    return loop.train_and_test(module, dataset, keeper, callbacks, loggers, **options)


def export(
    folder: Path, module: Any, dataset: Dataset, result: RunResult, best: Path, retrieval: Any, loss: dict[str, Any]
) -> RunResult:
    vectors = module.head.table.weight.detach().float().cpu()
    if module.is_sharded:
        vectors = read_label_vectors(best, dataset.num_labels, module.encoder.dim)
    model, result = export_model(module, vectors, dataset, result, retrieval, loss)
    model.save(folder)
    return result


def check_ranks(module: Any, keeper: Any, checkpoint: Path | None) -> None:
    resume.check_ranks_agree(module, keeper, checkpoint)


def restore(checkpoint: Path, module: Any, keeper: Any, scaler: Any = None) -> None:
    resume.restore_run(checkpoint, module, keeper, scaler)
