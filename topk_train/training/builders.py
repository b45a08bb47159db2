"""Builds the parts of a run from its config: the encoder, the head, the optimiser and the callbacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.pretrained import PretrainedFeaturizer
from topk_train.inference.saved_model import SavedModel
from topk_train.losses.surrogate import Surrogate
from topk_train.metrics import propensity_weights
from topk_train.models.continuation import continued_encoder
from topk_train.models.encoder import Encoder, encoder_class
from topk_train.models.encoders.bag import BagEncoder
from topk_train.models.encoders.external import ExternalEncoder
from topk_train.models.encoders.history import HistoryEncoder
from topk_train.models.heads.exact import DenseHead, Head
from topk_train.models.heads.shortlist import ShortlistHead
from topk_train.models.heads.start import start_from_data
from topk_train.models.heads.unseen import renew_unseen_labels
from topk_train.models.table import Table, move_with_tables, random_rows
from topk_train.parallel.ranks import ALONE, Ranks
from topk_train.plugins import call, check_options, import_target
from topk_train.training.config import TrainConfig
from topk_train.training.continuation import CHANGEABLE_OPTIONS
from topk_train.training.module import TopKModule
from topk_train.training.optimizer import CompositeOptimizer, DenseRule
from topk_train.training.presets import AUTO
from topk_train.training.schedule import Schedule
from topk_train.training.setting_types import Component
from topk_train.training.table_optimizer import TableRule

SHOWN_LABELS = 10  # The least depth of the rankings that calibration and the report get.


def build_component(part: Component, group: str, **arguments: Any) -> Any:
    """Call what the part's `_target_` names, with its options and any further `arguments`."""
    return call(import_target(str(part.import_path), group), group, **part.options | arguments)


def check_encoder(config: TrainConfig) -> None:
    """Refuse options that the chosen encoder lacks, or of the wrong type. It needs no data, so it can come first."""
    options = {key: value for key, value in config.model.options.items() if value != AUTO}
    if config.model.import_path is not None:
        import_target(config.model.import_path, "model")
    elif config.model.kind not in (AUTO, "external"):
        kind = encoder_class(config.model.kind)
        check_options(options, "model", kind.for_dataset, kind)


def build_encoder(
    config: TrainConfig, dataset: Dataset, start: SavedModel | None = None, module: nn.Module | None = None
) -> tuple[Encoder, Dataset]:
    """Make the encoder, and return it with the dataset in the form that it reads. `module` is the user's own."""
    torch.default_generator.manual_seed(config.seed)  # Encoders are made on the CPU.
    options = config.model.options
    if start is not None:
        changes = {key: options[key] for key in CHANGEABLE_OPTIONS if key in start.encoder.options}
        if isinstance(start.featurizer, PretrainedFeaturizer):
            return continued_encoder(start.encoder, **changes), start.featurizer.featurize(dataset)
        return continued_encoder(start.encoder, dataset.num_features, **changes), dataset
    if module is not None:
        return ExternalEncoder.from_module(module, dataset), dataset
    if config.model.import_path is not None:
        encoder, featurized = ExternalEncoder.from_target(config.model.import_path, options, dataset)
    else:
        check_encoder(config)
        encoder, featurized = encoder_class(config.model.kind).for_dataset(dataset, **options)
    return encoder, replace(featurized, fingerprint=dataset.fingerprint)


def build_head(config: TrainConfig, num_labels: int, dim: int, ranks: Ranks) -> Head:
    """Make the head, with random vectors for this rank's labels."""
    shards = ranks if config.strategy.name == "sharded" else ALONE
    weight = random_rows(shards.share(num_labels), dim, config.head.init_norm, config.seed, table_dtype(config))
    if config.head.name == "shortlist":
        return ShortlistHead(weight, num_labels, shards, seed=config.seed, job=ranks, **config.head.shortlist_options)
    return (DenseHead if config.head.name == "dense" else Head)(weight, num_labels, shards)


@torch.no_grad()
def start_labels(config: TrainConfig, head: Head, encoder: Encoder, dataset: Dataset, start: SavedModel | None) -> None:
    """Set the label vectors that training starts from: those of `start`, and the others as `head.init` says."""
    weight, labels, norm = head.table.weight, head.labels, config.head.init_norm
    known = 0
    if start is not None:
        known = min(max(len(start.label_vectors) - labels.start, 0), len(labels))
        weight[:known] = start.label_vectors[labels.start : labels.start + known]
        # New labels must be able to compete with the trained ones.
        norm = float(start.label_vectors.norm(dim=1)[torch.tensor(start.label_counts > 0)].median())
    if known < len(labels) and config.head.init != "random":
        use_rows, text_weight = config.head.init == "mean", config.head.label_text_weight
        start_from_data(
            weight[known:], labels[known:], encoder, dataset, norm=norm, use_rows=use_rows, text_weight=text_weight
        )
    if encoder.marks_blind_rows:
        # A blind row's scores are this column, which training leaves as it is.
        weight[:, -1] = torch.from_numpy(dataset.label_counts[labels.start : labels.stop] / dataset.train_rows)


def label_finisher(
    config: TrainConfig, encoder: Encoder, dataset: Dataset
) -> Callable[[torch.Tensor, range], None] | None:
    """What renews the vectors of labels with a text and no row after training, or None if nothing is to be done."""
    uses_texts = config.head.init != "random" and config.head.label_text_weight > 0
    has_unseen_labels = uses_texts and not dataset.label_counts.all()
    if has_unseen_labels and dataset.label_features is not None and isinstance(encoder, BagEncoder) and encoder.bias:
        return partial(renew_unseen_labels, encoder=encoder, label_features=dataset.label_features)
    return None


def build_schedule(config: TrainConfig, rows: int) -> Schedule:
    """Make the plan of batches, validations and rates for so many training rows."""
    return Schedule(
        rows,
        config.data.batch_size,
        config.trainer.max_epochs,
        seed=config.seed,
        accumulate=config.trainer.accumulate_grad_batches,
        max_steps=config.trainer.max_steps,
        validate_every_epochs=config.trainer.check_val_every_n_epoch,
        decay=config.optim.schedule,
        warmup=config.optim.warmup,
    )


def weight_dtype(config: TrainConfig) -> torch.dtype:
    """The type in which weights are kept. Mixed precision narrows only the encoder's arithmetic."""
    return torch.float64 if config.trainer.precision == "64-true" else torch.float32


def table_dtype(config: TrainConfig) -> torch.dtype:
    """The type in which label vectors and feature embeddings are kept."""
    return torch.bfloat16 if config.trainer.table_dtype == "bfloat16" else weight_dtype(config)


def label_weights(config: TrainConfig, dataset: Dataset) -> Tensor | None:
    """Inverse propensities to a power, with a mean of 1 over the training labels."""
    if not config.rare_label_power:
        return None
    weights = propensity_weights(dataset.label_counts, dataset.train_rows) ** config.rare_label_power
    return torch.from_numpy(weights * dataset.label_counts.sum() / (weights @ dataset.label_counts))


def _build_optimizer(config: TrainConfig, module: TopKModule) -> CompositeOptimizer:
    tables = config.optim.tables
    # Gradients are means over a step's rows, so the damping is scaled to mean the same at any batch size.
    square_of_one_row = 1 / (config.data.batch_size * config.trainer.accumulate_grad_batches) ** 2 / module.encoder.dim
    label_rule = TableRule(tables.name, tables.lr, tables.weight_decay, tables.damping * square_of_one_row, config.seed)
    feature_rule = replace(label_rule, lr=tables.lr * tables.feature_lr_ratio)
    feature_rules = {table: feature_rule for table in module.encoder.modules() if isinstance(table, Table)}
    return CompositeOptimizer(
        module,
        DenseRule(**config.optim.dense.to_tree()),
        feature_rules | {module.head.table: label_rule},
        module.ranks,
        sharded=module.head.table if module.is_sharded else None,
        max_norm=config.trainer.gradient_clip_val,
    )


def build_module(
    config: TrainConfig, dataset: Dataset, encoder: Encoder, surrogate: Surrogate, ranks: Ranks, device: torch.device
) -> TopKModule:
    """Put the encoder, a new head, the loss and the optimiser together on `device`."""
    cut_offs = getattr(config.callbacks["ranking"], "ks", ())
    module = TopKModule(
        encoder,
        build_head(config, dataset.num_labels, encoder.dim, ranks),
        surrogate,
        build_schedule(config, len(dataset.train)),
        ranks,
        k=config.k,
        depth=max(SHOWN_LABELS, config.k, *cut_offs),
        label_reduction=config.label_reduction,
        label_weights=label_weights(config, dataset),
    )
    move_with_tables(module, device, weight_dtype(config), table_dtype(config))
    if isinstance(encoder, HistoryEncoder):
        encoder.share_with(module.head.table)
    module.optimizer = _build_optimizer(config, module)
    return module
