"""Gives every `auto` its value. Nothing here reads data, writes a file or changes its arguments."""

from collections.abc import Mapping
from typing import Any

from topk_train.errors import UserError
from topk_train.losses.surrogate import Surrogate
from topk_train.plugins import call, import_target, takes
from topk_train.training import defaults
from topk_train.training.config import HeadConfig, LossConfig, ModelConfig, TrainConfig
from topk_train.training.defaults import Statistics
from topk_train.training.effort import EFFORTS
from topk_train.training.history_defaults import with_history_defaults
from topk_train.training.kernel_choice import cpu_kernels
from topk_train.training.presets import AUTO, flatten, load_preset


def _given(tree: dict[str, Any]) -> dict[str, Any]:
    """The settings that the user has made."""
    return {key: value for key, value in tree.items() if value != AUTO}


def _filled(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """`config` with those of `values` whose keys it has left as `auto`."""
    open_keys = {key for key, value in flatten(config.to_tree()) if value == AUTO}
    return config.with_options({key: value for key, value in values.items() if key in open_keys})


def build_loss(loss: LossConfig, k: int) -> Surrogate:
    """The loss that a config names. A loss that has a `k` gets the run's, unless it is given another."""
    settings = loss if loss.import_path else LossConfig.from_tree(load_preset("loss", loss.name) | loss.to_tree())
    make = import_target(str(settings.import_path), "loss")
    return call(make, "loss", **({"k": k} if takes(make, "k") else {}) | _given(settings.options))


def check_loss(config: TrainConfig) -> Surrogate:
    """Build the chosen loss, and refuse it if the chosen head cannot serve it."""
    loss = build_loss(config.loss, config.k)
    if config.head.name == "shortlist" and not loss.is_sparse:
        raise UserError(f"head=shortlist needs a sparse loss, and every score counts in {loss.name}; use head=auto")
    return loss


def resolve_loss(config: TrainConfig, data: Statistics) -> TrainConfig:
    """`config` with its loss chosen, and with no `auto` among the loss's options."""
    given = _given(config.loss.to_tree())
    if config.loss.import_path is not None:
        tree = config.loss.to_tree() | {"name": given.get("name", config.loss.import_path.rpartition(".")[2])}
    elif config.loss.name == AUTO:
        name, options = defaults.loss_choice(data, must_be_sparse=config.head.name == "shortlist")
        tree = load_preset("loss", name) | options | given
    else:
        tree = load_preset("loss", config.loss.name) | given
    config = config.model_copy(update={"loss": LossConfig.from_tree(tree)})
    return _filled(config, {"loss.k": config.k, **defaults.loss_settings(data)})


def _resolve_model(config: TrainConfig, data: Statistics, earlier: Mapping[str, Any]) -> TrainConfig:
    tree = config.model.to_tree()
    if config.model.import_path is not None:
        tree["kind"] = "external"
    elif config.model.kind == AUTO:
        if data.kind == "tensor":
            raise UserError("no built-in model reads tensors of this shape; pass your own nn.Module as the encoder")
        tree = load_preset("model", defaults.model_name(data)) | _given(tree)
    config = _filled(config.model_copy(update={"model": ModelConfig.from_tree(tree)}), earlier)
    if config.model.kind == "bag" and config.rerank != "none" and config.init_from is None:
        config = _filled(config, defaults.light_bag_settings(data, EFFORTS[config.effort]))
    config = _filled(config, defaults.model_settings(data, config.model.to_tree(), _given_epochs(config)))
    # `model=auto` lists the options of a bag, which mean nothing to another encoder.
    bag_options = ("dim", "dropout", "feature_dropout", "rectify", "bias")
    unused = [key for key in bag_options if getattr(config.model, key) == AUTO]
    tree = {key: value for key, value in config.model.to_tree().items() if key not in unused}
    return config.model_copy(update={"model": ModelConfig.from_tree(tree)})


def _given_epochs(config: TrainConfig) -> float | None:
    return None if config.trainer.max_epochs == AUTO else config.trainer.max_epochs


def _for_chosen_optimizers(settings: dict[str, Any], config: TrainConfig) -> dict[str, Any]:
    """`settings` with each rate carried over from the rule's optimiser to the one that the user has chosen."""
    batch, converted = config.data.batch_size * config.trainer.accumulate_grad_batches, dict(settings)
    for part, rates in defaults.equivalent_rates(batch).items():
        usual, chosen = settings[f"optim.{part}.name"], getattr(config.optim, part).name
        if chosen not in (AUTO, usual):
            converted[f"optim.{part}.lr"] *= rates[chosen] / rates[usual]
    return converted


def _machines(config: TrainConfig) -> dict[str, Any]:
    """What the rules know of the hardware. `fit` has settled the device by now; `auto` counts as a CPU."""
    return {"on_gpu": str(config.device).startswith("cuda"), "ranks": config.num_ranks}


def _resolve_head(config: TrainConfig, data: Statistics, loss: Surrogate) -> TrainConfig:
    if config.head.init == "text" and not data.has_label_texts:
        raise UserError("head.init=text needs label texts; give data.label_texts, or choose head.init=mean or random")
    strategy = "single" if config.num_ranks == 1 else "sharded" if data.has_many_labels else "ddp"
    name = defaults.head_name(data, loss.is_sparse, config.data.batch_size, **_machines(config))
    if config.head.name == AUTO:
        # `head=auto` lists the options of the shortlist, which `to_tree` leaves out for another head.
        head = HeadConfig.from_tree(config.head.model_copy(update={"name": name}).to_tree())
        config = config.model_copy(update={"head": head})
    return _filled(config, {"strategy.name": strategy})


def _resolve_rerank(config: TrainConfig, data: Statistics, earlier: Mapping[str, Any] | None) -> TrainConfig:
    """`rerank` stays `auto` where a second stage could help, since only the trained model can show whether it does."""
    can_apply = data.kind in ("text", "sparse") and not data.knows_p
    if (config.rerank == "always" or config.rerank_encoder) and not can_apply:
        setting = "rerank_encoder" if config.rerank_encoder else "rerank=always"
        raise UserError(f"{setting} needs real data with texts or sparse features; leave it out")
    # A checkpoint that does not name the setting is from before there was a second stage.
    resumed = AUTO if earlier is None or config.rerank_encoder else earlier.get("rerank", "none")
    return _filled(config, {"rerank": resumed if can_apply else "none"})


def resolve(config: TrainConfig, statistics: Statistics, earlier: Mapping[str, Any] | None = None) -> TrainConfig:
    """Choose every setting that follows from the data. `fit` settles `device` and `trainer.threads` on the machine.

    Args:
        config: The user's settings. Only those left as `auto` change.
        statistics: What is known of the data; see `Statistics.of`.
        earlier: Values by dotted key that take the place of the rules: those that a resumed run began with.

    Raises:
        UserError: If a setting does not fit the data.

    Example:
        >>> data = Statistics("text", rows=90_000, labels=20_000, features=80_000, labels_per_row=1.0,
        ...                   features_per_row=12.0, knows_p=False)
        >>> chosen = resolve(TrainConfig(), data)
        >>> chosen.model.kind, chosen.loss.name, chosen.head.name, chosen.data.batch_size
        ('bag', 'lk_ranked', 'shortlist', 1024)
    """
    if statistics.kind == "history":
        config = with_history_defaults(config, statistics)
    config = resolve_loss(config, statistics)
    loss = check_loss(config)
    loss.check_labels(statistics.labels)
    config = _resolve_model(_resolve_rerank(config, statistics, earlier), statistics, earlier or {})
    batch = defaults.batch_size(statistics, config.model.kind, **_machines(config))
    config = _filled(config, {"data.batch_size": batch, "data.idf": statistics.uses_idf, "data.k": config.k})
    config = _resolve_head(config, statistics, loss)
    parts = (config.model.to_tree(), config.loss.to_tree())
    if (factor := EFFORTS[config.effort].epoch_factor) != 1:
        epochs = factor * defaults.usual_epochs(statistics, parts[0], config.data.batch_size)
        config = _filled(config, {"trainer.max_epochs": round(epochs, 2)})
    wants_index_by_rule = getattr(config.callbacks.get("retrieval"), "kind", None) == AUTO
    if wants_index_by_rule and statistics.labels < EFFORTS[config.effort].index_from_labels:
        config = config.with_options({"callbacks.retrieval.kind": "exact"})
    settings = defaults.training_settings(statistics, *parts, config.k, config.data.batch_size, _given_epochs(config))
    if config.device == "cpu":  # On a GPU, `auto` tries each kernel as it is first used.
        settings["trainer.kernels"] = cpu_kernels(statistics)
    return _filled(config, _for_chosen_optimizers(settings, config))
