"""`TrainConfig`: every setting of a run, typed and checked. Its keys are those of the command line."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from topk_train.errors import UserError
from topk_train.training.presets import AUTO, GROUPS, flatten, load_preset
from topk_train.training.setting_types import (
    OR_AUTO,
    OR_NULL,
    AutoCount,
    AutoNotNegative,
    AutoPositive,
    AutoShare,
    Component,
    Count,
    Location,
    NotNegative,
    Positive,
    Section,
    Seed,
    Share,
    Switch,
)

SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
Precision = Annotated[
    Literal["32-true", "64-true", "bf16-mixed", "16-mixed"],
    BeforeValidator(lambda value: SHORT_PRECISIONS.get(str(value), value)),
]
LabelNames = Annotated[
    list[str | int],
    BeforeValidator(lambda value: list(value) if isinstance(value, list | tuple) else [] if value is None else [value]),
]


class DataConfig(Component):
    """`data.*`: the batch size, and the options of the data's source."""

    batch_size: AutoCount = AUTO

    def own_keys(self) -> tuple[str, ...]:
        return ("batch_size",)


class ModelConfig(Component):
    """`model.*`: a built-in encoder by `kind`, or your own by `_target_`, with its options."""

    kind: str = AUTO
    dim: AutoCount = AUTO
    dropout: AutoShare = AUTO
    feature_dropout: AutoShare = AUTO
    rectify: Annotated[Switch, OR_AUTO] = AUTO
    bias: Annotated[Switch, OR_AUTO] = AUTO

    def own_keys(self) -> tuple[str, ...]:
        return ("kind",)


class LossConfig(Component):
    """`loss.*`: a built-in loss by `name`, or your own by `_target_`, with its options."""

    name: str = AUTO
    smoothing: AutoPositive = AUTO
    top1_weight: AutoNotNegative = AUTO

    def own_keys(self) -> tuple[str, ...]:
        return ("name",)


class HeadConfig(Section):
    """`head.*`: how label vectors start, and how a row's candidates are found."""

    name: Literal["auto", "dense", "fused", "shortlist"] = AUTO
    init: Literal["auto", "mean", "text", "random"] = AUTO
    init_norm: AutoPositive = AUTO
    label_text_weight: NotNegative = 0.4
    cluster_size: AutoCount = AUTO
    probes: AutoCount = AUTO
    max_probes: AutoCount = AUTO
    min_support_found: NotNegative = 0.8
    max_candidates: AutoCount = AUTO
    recluster_every: AutoCount = AUTO
    refresh_every: AutoCount = AUTO
    audit_every: AutoCount = AUTO

    @property
    def shortlist_options(self) -> dict[str, Any]:
        """The settings that only the shortlist head has."""
        return {key: value for key, value in self if key not in ("name", "init", "init_norm", "label_text_weight")}

    def to_tree(self) -> dict[str, Any]:
        unused = self.shortlist_options if self.name in ("dense", "fused") else ()
        return {key: value for key, value in self if key not in unused}

    @model_validator(mode="after")
    def _refuse_unused_options(self) -> Self:
        changed = [
            key for key, value in self.shortlist_options.items() if value != HeadConfig.model_fields[key].default
        ]
        if changed and self.name in ("dense", "fused"):
            raise UserError(f"head.{changed[0]} is an option of head=shortlist, and the head is {self.name}")
        return self


class TableOptimizerConfig(Section):
    """`optim.tables.*`: the update of label vectors and feature embeddings, which reaches only touched rows."""

    name: Literal["auto", "adagrad", "adam", "sgd"] = AUTO
    lr: AutoPositive = AUTO
    feature_lr_ratio: AutoPositive = AUTO
    damping: AutoNotNegative = AUTO
    weight_decay: NotNegative = 0.0


class DenseOptimizerConfig(Section):
    """`optim.dense.*`: the update of the encoder's other parameters."""

    name: Literal["auto", "adamw", "sgd", "muon"] = AUTO
    lr: AutoPositive = AUTO
    weight_decay: NotNegative = 0.0
    momentum: Share = 0.9
    vector_lr: NotNegative = 0.01


class OptimConfig(Section):
    """`optim.*`: both optimisers, and the schedule of their rates."""

    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: AutoShare = AUTO
    tables: TableOptimizerConfig = TableOptimizerConfig()
    dense: DenseOptimizerConfig = DenseOptimizerConfig()


class StrategyConfig(Section):
    """`strategy.name`: whether ranks replicate the label vectors (`ddp`) or split them (`sharded`)."""

    name: Literal["auto", "single", "ddp", "sharded"] = AUTO


class TrainerConfig(Section):
    """`trainer.*`: the hardware, and the length of the run."""

    devices: Count = 1
    num_nodes: Count = 1
    timeout_minutes: Positive = 30
    threads: AutoCount = AUTO
    precision: Precision = "32-true"
    table_dtype: Literal["float32", "bfloat16"] = "float32"
    tf32: Switch = True
    kernels: Literal["auto", "torch", "numba", "triton"] = AUTO
    max_epochs: AutoPositive = AUTO
    max_steps: Annotated[Count | None, OR_NULL] = None
    check_val_every_n_epoch: AutoPositive = AUTO
    accumulate_grad_batches: Count = 1
    gradient_clip_val: Annotated[NotNegative | None, OR_NULL] = None
    log_every_n_steps: Count = 50
    enable_progress_bar: Switch = True


class CheckpointConfig(Section):
    """`checkpoint.*`: which weights count as the best, when to stop, and how often to save."""

    monitor: str = AUTO
    patience: Annotated[Count | None, OR_NULL] = 5
    every_minutes: Annotated[Positive | None, OR_NULL] = 15
    every_n_steps: Annotated[Count | None, OR_NULL] = None


def _preset(group: str, name: str) -> Any:
    return Field(default_factory=lambda: load_preset(group, name), validate_default=True)


class TrainConfig(Section):
    """The settings of a run. An `auto` follows from the data, when `fit` calls `resolve`.

    With `output_dir` left as `auto`, `fit` writes nothing. The command line chooses a folder before it calls `fit`.

    Example:
        >>> config = TrainConfig.from_options({"k": 3, "loss": "lk", "model.dim": 256})
        >>> config.loss.name, config.model.dim, config.trainer.max_epochs
        ('lk', 256, 'auto')
        >>> config.with_options({"trainer.max_epochs": -1})
        Traceback (most recent call last):
        topk_train.errors.UserError: trainer.max_epochs must be a number above 0; got -1
    """

    k: Count = 5
    seed: Seed = 0
    output_dir: Location = AUTO
    device: str | int = AUTO
    resume: Location | None = None
    init_from: Location | None = None
    add_labels: LabelNames = Field(default_factory=list)
    retire_labels: LabelNames = Field(default_factory=list)
    label_reduction: Literal["mean", "sum"] = "mean"
    rare_label_power: NotNegative = 0.0
    effort: Literal["quick", "normal", "thorough"] = "normal"
    rerank: Literal["auto", "none", "always"] = AUTO
    rerank_encoder: Location | None = None
    table_bits: Literal["auto", 4, 8, 32] = AUTO
    trainer: TrainerConfig = TrainerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    data: DataConfig = DataConfig(batch_size=AUTO)  # type: ignore[call-arg]
    model: ModelConfig = _preset("model", "auto")
    loss: LossConfig = _preset("loss", "auto")
    head: HeadConfig = HeadConfig()
    optim: OptimConfig = OptimConfig()
    strategy: StrategyConfig = StrategyConfig()
    logger: Component = _preset("logger", "csv")
    callbacks: dict[str, Component | None] = _preset("callbacks", "default")

    @property
    def num_ranks(self) -> int:
        """The processes of the whole job."""
        return self.trainer.devices * self.trainer.num_nodes

    @model_validator(mode="after")
    def _refuse_bad_combinations(self) -> Self:
        if self.strategy.name == "single" and self.num_ranks > 1:
            raise UserError("strategy=single uses one device; choose strategy=ddp or strategy=sharded")
        if self.trainer.table_dtype == "bfloat16" and self.trainer.precision == "64-true":
            raise UserError("trainer.table_dtype=bfloat16 does not go with trainer.precision=64-true; choose one")
        if self.rerank_encoder is not None and self.rerank == "none":
            raise UserError("rerank_encoder is a part of the second stage, which is off; set rerank=auto")
        if self.callbacks.get("ranking") is None:
            raise UserError("callbacks.ranking cannot be switched off: a run's figures and its best weights rest on it")
        parts = {"logger": self.logger} | {f"callbacks.{name}": part for name, part in self.callbacks.items()}
        for key, part in parts.items():
            if part is not None and part.import_path is None:
                raise UserError(f"{key} needs a _target_ that names its class or function")
        return self

    @classmethod
    def from_options(cls, options: Mapping[str, Any] | None = None) -> Self:
        """The defaults, changed by `options`; see `with_options`."""
        return cls().with_options(options or {})

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """A copy with some settings changed.

        Args:
            options: Values by key, as on the command line: `{"loss": "lk"}` chooses among a group, and
                `{"model.dim": 256}` or `{"model": {"dim": 256}}` sets one value. Groups are applied first.

        Raises:
            UserError: For an unknown key or an impossible value.
        """
        if not isinstance(options, Mapping):
            raise UserError(f"options must be a dict, such as {{'model.dim': 256}}; got {options!r:.80}")
        if "experiment" in options:
            raise UserError("experiment= is for the command line; pass the settings of its file in conf/experiment")
        tree = self.to_tree()
        if "k" in options and tree["loss"].get("k") == self.k:
            tree["loss"]["k"] = AUTO  # The loss followed the old k, so it follows the new one.
        for key, value in sorted(flatten(options), key=lambda item: item[0] not in GROUPS):
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                if not isinstance(node := node.setdefault(section, {}), dict):
                    raise UserError(f"there is no option {key}; {section} takes a single value")
            # A search over settings often gives NumPy's scalars.
            is_numpy = type(value).__module__ == "numpy"
            node[name] = load_preset(key, value) if key in GROUPS else value.tolist() if is_numpy else value
        return self.from_tree(tree)
