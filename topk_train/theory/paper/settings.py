"""The options of the experiments. Their defaults and meanings are in conf/paper.yaml."""

import math
from dataclasses import asdict, dataclass

from topk_train.errors import UserError
from topk_train.theory.arguments import LOSSES

NUM_LABELS, K = 5, 3  # Section 5 of the paper.
PARTS = ("table1", "figure1", "figure2", "weak_spot", "sample_size")


@dataclass
class Protocol:
    train_rows: int
    test_rows: int
    epochs: int
    batch_size: int
    learning_rate: float


@dataclass
class Figure1:
    alphas: list[float]
    draws: int


@dataclass
class Figure2:
    alphas: list[float]
    losses: list[str]
    seeds: int


@dataclass
class WeakSpot:
    alpha: float
    losses: list[str]
    seeds: int
    learning_rates: list[float]
    score_scales: list[float]
    hidden_units: int


@dataclass
class SampleSize:
    alphas: list[float]
    losses: list[str]
    seeds: int
    train_rows: list[int]
    held_out_rows: int
    steps: int
    batch_size: int
    learning_rates: list[float]
    hidden_units: int


@dataclass
class Settings:
    output_dir: str
    seed: int
    parts: list[str]
    protocol: Protocol
    figure1: Figure1
    figure2: Figure2
    weak_spot: WeakSpot
    sample_size: SampleSize

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise UserError(f"seed must be at least 0, got {self.seed}")
        _check("parts", self.parts)
        for section, options in asdict(self).items():
            if isinstance(options, dict):
                for option, value in options.items():
                    _check(f"{section}.{option}", value)


def _check(key: str, value: float | list) -> None:
    values = value if isinstance(value, list) else [value]
    if not values or any(values.count(item) > 1 for item in values):
        raise UserError(f"{key} must list at least one value and none twice, got {value}")
    option = key.rpartition(".")[2]
    names = {"parts": PARTS, "losses": LOSSES}.get(option)
    for item in values:
        if names:
            if item not in names:
                raise UserError(f"{key} may hold {', '.join(names)}, got {item!r}")
        elif isinstance(item, list | dict) or not 0 < item < math.inf:
            raise UserError(f"{key} must be finite and above 0, got {item}")
        elif option in ("seeds", "draws") and item < 2:
            raise UserError(f"{key} must be at least 2 to give an interval, got {item}")
