"""Reads the named choices in `conf/`, such as `model=linear`, without Hydra."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from topk_train.errors import UserError

AUTO: Any = "auto"  # Stands in for a value of any type, until `resolve` has chosen one.
PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # In a wheel, or in a checkout.
GROUPS = ("data", "model", "loss", "head", "optim", "strategy", "logger", "callbacks")


def load_preset(group: str, name: object) -> dict[str, Any]:
    """The settings that `group=name` stands for. A setting that follows the run's `k` is left as `auto`.

    Example:
        >>> load_preset("loss", "l2")
        {'_target_': 'topk_train.losses.L2', 'name': 'l2', 'k': 'auto'}
    """
    choices = sorted(path.stem for path in (CONF / group).glob("*.yaml"))
    if name not in choices:
        raise UserError(f"{group} must be one of {', '.join(choices)}; got {name!r:.60}")
    own = yaml.safe_load((CONF / group / f"{name}.yaml").read_text(encoding="utf-8"))
    settings: dict[str, Any] = {}
    for parent in own.pop("defaults", ["_self_"]):
        settings |= own if parent == "_self_" else load_preset(group, parent)
    return {key: AUTO if value == "${k}" else value for key, value in settings.items()}


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, under dotted keys.

    Example:
        >>> dict(flatten({"k": 5, "model": {"dim": 64}}))
        {'k': 5, 'model.dim': 64}
    """
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
