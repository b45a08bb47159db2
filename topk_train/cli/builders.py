"""Builds the parts of a run from its config."""

import inspect
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from hydra.utils import get_object
from omegaconf import DictConfig, open_dict

from topk_train.cli.settings import AUTO, fill, flatten, plain, replace_group
from topk_train.data.assembly import ModelStart
from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.errors import UserError
from topk_train.inference.saved_model import SavedModel
from topk_train.losses.surrogate import Surrogate
from topk_train.models.continuation import continued_encoder
from topk_train.models.encoder import Encoder
from topk_train.models.heads.exact import DenseHead, Head
from topk_train.models.heads.shortlist import ShortlistHead
from topk_train.models.heads.start import start_from_data
from topk_train.models.table import random_rows
from topk_train.parallel.ranks import ALONE, Ranks
from topk_train.plugins import module_for
from topk_train.training import defaults
from topk_train.training.schedule import Schedule

log = logging.getLogger(__name__)

START_OPTIONS = ("name", "init", "init_norm", "label_text_weight")


def call(function: Callable[..., Any], group: str, /, *arguments: Any, **options: Any) -> Any:
    """Call with a config group's options; one that the function lacks is the user's mistake."""
    try:
        return function(*arguments, **options)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error) or (name := str(error).split("'")[-2]) not in options:
            raise
        raise UserError(f"there is no option {group}.{name} for this {group}; `--help` lists the options") from error


def instantiate(node: DictConfig, group: str, *, without: tuple[str, ...] = (), **extra: Any) -> Any:
    options = {key: value for key, value in plain(node).items() if key not in without}
    return call(get_object(options.pop("_target_")), group, **options, **extra)


def choose_loss(config: DictConfig, dataset: Dataset) -> None:
    data = defaults.Statistics.of(dataset)
    if config.loss.name == AUTO:
        replace_group(config, "loss", *defaults.loss_choice(data, config.head.name == "shortlist"))
    fill(config, defaults.loss_settings(data))


def build_surrogate(config: DictConfig) -> Surrogate:
    return instantiate(config.loss, "loss", without=("name",))


def load_dataset(config: DictConfig, start: SavedModel | None = None) -> Dataset:
    extra: dict[str, Any] = {} if "seed" in config.data else {"seed": config.seed}
    if start is not None and "start" in inspect.signature(get_object(config.data._target_)).parameters:
        names = start.label_names or [str(label) for label in range(len(start.label_vectors))]
        extra["start"] = ModelStart(start.featurizer, names)
    dataset: Dataset = instantiate(config.data, "data", without=("batch_size",), **extra)
    if start is not None and "start" not in extra:
        _check_same_task(dataset, start)
    return dataset


def _check_same_task(dataset: Dataset, start: SavedModel) -> None:
    names = dataset.label_names or range(dataset.num_labels)
    if list(names) != list(start.label_names or range(len(start.label_vectors))):
        raise UserError("init_from: this data has other labels than the model; only files and WordNet can add labels")
    new, old = ((item.kind, getattr(item, "width", None)) for item in (dataset.featurizer, start.featurizer))
    if new != old and not isinstance(start.featurizer, PretrainedFeaturizer):
        raise UserError("init_from: this data has other inputs than the model was trained on")


def resolve(config: DictConfig, dataset: Dataset, surrogate: Surrogate, ranks: Ranks, start: SavedModel | None) -> None:
    """Give every `auto` its value, and log the choices that matter most."""
    data = defaults.Statistics.of(dataset)
    if start is not None:
        with open_dict(config):
            config.model = {key: value for key, value in start.encoder.spec().items() if not isinstance(value, dict)}
    elif config.model.kind == AUTO:
        replace_group(config, "model", defaults.model_name(data))
    uses_idf = getattr(dataset.featurizer, "idf", None) is not None
    fill(config, {"data.batch_size": defaults.batch_size(data, config.model.kind), "data.idf": uses_idf})
    batch = config.data.batch_size
    epochs = None if config.trainer.max_epochs == AUTO else config.trainer.max_epochs
    is_sharded = config.strategy.name == "sharded" or data.labels >= defaults.SHORTLIST_FROM_LABELS
    choices = {
        "head.name": defaults.head_name(data, surrogate.is_sparse, batch),
        "strategy.name": "single" if ranks.size == 1 else "sharded" if is_sharded else "ddp",
    }
    fill(config, choices | defaults.model_settings(data, plain(config.model), epochs))
    fill(config, defaults.training_settings(data, plain(config.model), plain(config.loss), config.k, batch, epochs))
    if config.head.name != "shortlist":
        with open_dict(config):
            config.head = {key: config.head[key] for key in START_OPTIONS}
    log.info(
        "Training %s with loss=%s, k=%d, head=%s, strategy=%s on %s rows and %s labels; batch %d, %g epochs.",
        config.model.kind, surrogate.name, config.k, config.head.name, config.strategy.name,
        f"{data.rows:,}", f"{data.labels:,}", batch, config.trainer.max_epochs,
    )  # fmt: skip
    if config.head.name == "shortlist" and config.head.probes * config.head.cluster_size >= data.labels:
        log.info(
            "With so few labels, the shortlist's probes are capped at its clusters, and it scores about all labels."
        )


def build_encoder(config: DictConfig, dataset: Dataset, start: SavedModel | None) -> tuple[Encoder, Dataset]:
    torch.manual_seed(config.seed)
    if start is not None and isinstance(start.featurizer, PretrainedFeaturizer):
        return continued_encoder(start.encoder), start.featurizer.featurize(dataset)
    if start is not None:
        return continued_encoder(start.encoder, dataset.num_features), dataset
    options = plain(config.model)
    encoder_class = module_for("topk_train.models.encoders", options.pop("kind"), "encoder").ENCODER
    encoder, featurised = call(encoder_class.for_dataset, "model", dataset, **options)
    return encoder, replace(featurised, fingerprint=dataset.fingerprint)


def build_head(config: DictConfig, num_labels: int, dim: int, ranks: Ranks) -> Head:
    shards = ranks if config.strategy.name == "sharded" else ALONE
    weight = random_rows(shards.share(num_labels), dim, config.head.init_norm, config.seed)
    if config.head.name != "shortlist":
        return (DenseHead if config.head.name == "dense" else Head)(weight, num_labels, shards)
    options = {key: value for key, value in plain(config.head).items() if key not in START_OPTIONS}
    return call(ShortlistHead, "head", weight, num_labels, shards, seed=config.seed, job=ranks, **options)


@torch.no_grad()
def start_labels(config: DictConfig, head: Head, encoder: Encoder, dataset: Dataset, start: SavedModel | None) -> None:
    weight, labels, norm = head.table.weight, head.labels, config.head.init_norm
    known = 0 if start is None else min(max(len(start.label_vectors) - labels.start, 0), len(labels))
    if start is not None:
        weight[:known] = start.label_vectors[labels.start : labels.start + known]
        # New labels must be able to compete with the trained ones.
        norm = float(start.label_vectors.norm(dim=1)[torch.tensor(start.label_counts > 0)].median())
    use_rows = config.head.init == "mean"
    if known < len(labels) and (use_rows or (config.head.init == "text" and dataset.label_features is not None)):
        options = {"norm": norm, "use_rows": use_rows, "text_weight": config.head.label_text_weight}
        start_from_data(weight[known:], labels[known:], encoder, dataset, **options)


def build_schedule(config: DictConfig, rows: int) -> Schedule:
    trainer = config.trainer
    return Schedule(
        rows,
        config.data.batch_size,
        trainer.max_epochs,
        seed=config.seed,
        accumulate=trainer.accumulate_grad_batches,
        max_steps=trainer.max_steps,
        validate_every_epochs=trainer.check_val_every_n_epoch,
        decay=config.optim.schedule,
        warmup=config.optim.warmup,
    )


def identity(config: DictConfig, dataset: Dataset) -> dict[str, Any]:
    """What must not change between a checkpoint and the run that resumes it."""
    settings = dict(flatten(plain(config)))
    fixed = ("k", "seed", "data.batch_size", "trainer.accumulate_grad_batches", "optim.tables.name", "optim.dense.name")
    free = ("loss._target_", "model.device")
    kept = {key: value for key, value in settings.items() if key in fixed or key.startswith(("model.", "loss."))}
    kept = {key: value for key, value in kept.items() if key not in free}
    return json.loads(json.dumps({"data": dataset.fingerprint, "the label count": dataset.num_labels, **kept}))
