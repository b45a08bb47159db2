"""Checks a training config, and turns each `auto` into a value."""

import math
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from topk_train.cli.main import CONF
from topk_train.errors import UserError

AUTO = "auto"
ABSENT = object()
# Key: type, least value, and whether the least value itself is allowed. `auto` and null are checked elsewhere.
NUMBERS: dict[str, tuple[type, float, bool]] = {
    **dict.fromkeys(
        [
            "k", "data.batch_size", "trainer.devices", "trainer.num_nodes", "trainer.max_steps", "trainer.threads",
            "trainer.accumulate_grad_batches", "trainer.log_every_n_steps", "checkpoint.patience",
            "checkpoint.every_n_steps", "head.cluster_size", "head.probes", "head.max_probes", "head.max_candidates",
            "head.recluster_every", "head.refresh_every", "head.audit_every", "model.dim", "callbacks.retrieval.rows",
        ],
        (int, 1, True),
    ),
    **dict.fromkeys(
        [
            "trainer.max_epochs", "trainer.check_val_every_n_epoch", "checkpoint.every_minutes", "head.init_norm",
            "optim.tables.lr", "optim.dense.lr", "optim.tables.feature_lr_ratio", "loss.smoothing",
            "trainer.timeout_minutes",
        ],
        (float, 0, False),
    ),
    **dict.fromkeys(
        [
            "trainer.gradient_clip_val", "optim.warmup", "optim.tables.weight_decay", "optim.dense.weight_decay",
            "optim.dense.momentum", "optim.dense.vector_lr", "optim.tables.damping", "head.label_text_weight",
            "head.min_support_found", "rare_label_power", "model.dropout", "model.feature_dropout", "loss.top1_weight",
        ],
        (float, 0, True),
    ),
    "seed": (int, 0, True),
}  # fmt: skip
NULLABLE = {
    "trainer.max_steps", "trainer.gradient_clip_val", "checkpoint.patience", "checkpoint.every_n_steps",
    "checkpoint.every_minutes",
}  # fmt: skip
# The functions that these groups configure refuse unknown options themselves.
SELF_CHECKING = ("data", "model", "loss", "head", "strategy", "logger", "callbacks", "per_loss")
BELOW_ONE = ("optim.warmup", "optim.dense.momentum")
CHOICES = {
    "label_reduction": ("mean", "sum"),
    "head.init": ("mean", "text", "random"),
    "trainer.precision": ("32-true", "64-true", "bf16-mixed", "16-mixed"),
    "optim.schedule": ("linear", "cosine", "constant"),
    "optim.tables.name": ("adagrad", "adam", "sgd"),
    "optim.dense.name": ("adamw", "sgd", "muon"),
}
SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict | DictConfig) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def plain(config: Any) -> dict[str, Any]:
    tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return tree


def _check_number(key: str, value: Any) -> None:
    kind, least, inclusive = NUMBERS[key]
    most = 1 if key in BELOW_ONE else math.inf
    is_number = isinstance(value, int | kind) and not isinstance(value, bool)
    if not (is_number and (least <= value if inclusive else least < value) and value < most):
        what = "a whole number" if kind is int else "a number"
        bounds = f"{'of at least' if inclusive else 'above'} {least}{' and below 1' if most == 1 else ''}"
        raise UserError(f"{key} must be {what} {bounds}; got {value!r}")


@cache
def _known_keys() -> set[str]:
    root = OmegaConf.load(CONF / "config.yaml")
    known = {key for key, _ in flatten(OmegaConf.to_container(root))}
    return known | {key for key, _ in flatten({"optim": OmegaConf.load(CONF / "optim" / "default.yaml")})}


def check(config: DictConfig, *, resolved: bool = False) -> None:
    """Refuse unknown keys and impossible values; before data is loaded, and again once `resolved`."""
    config.trainer.precision = SHORT_PRECISIONS.get(str(config.trainer.precision), config.trainer.precision)
    known = _known_keys()
    for key, value in flatten(plain(config)):
        if key not in known and key.split(".")[0] not in SELF_CHECKING:
            raise UserError(f"there is no option {key}; `--help` lists the options")
        if value == "None" and key in NULLABLE:  # A wandb sweep writes null so.
            OmegaConf.update(config, key, None)
        elif (value == AUTO and not resolved) or (value is None and key in NULLABLE):
            continue
        elif key in NUMBERS:
            _check_number(key, value)
        elif key in CHOICES and value not in CHOICES[key]:
            raise UserError(f"{key} must be one of {', '.join(CHOICES[key])}; got {value!r}")


def apply_per_loss(config: DictConfig, overrides: Collection[str]) -> None:
    """Merge the experiment's settings for the chosen loss, except where the user's `overrides` set the key."""
    given = {override.partition("=")[0].lstrip("+~") for override in overrides}
    with open_dict(config):
        table = config.pop("per_loss", None) or {}
    for key, value in flatten(table.get(config.loss.name, {})):
        # A setting for the experiment's model or head does not apply to another that the user has swapped in.
        if key not in given and OmegaConf.select(config, key, default=ABSENT) is not ABSENT:
            OmegaConf.update(config, key, value)


def replace_group(config: DictConfig, group: str, name: str, options: dict[str, Any] | None = None) -> None:
    """Replace `group=auto` by the named config with `options`, keeping the options that the user has set."""
    given = {key: value for key, value in config[group].items() if value != AUTO}
    with open_dict(config):
        config[group] = OmegaConf.merge(OmegaConf.load(CONF / group / f"{name}.yaml"), options or {}, given)


def fill(config: DictConfig, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if OmegaConf.select(config, key) == AUTO:
            OmegaConf.update(config, key, value)
