"""What a finished run gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from topk_train.errors import UserError
from topk_train.inference.predictor import Prediction, Predictor
from topk_train.training.callbacks.sample import Sample
from topk_train.training.config import TrainConfig


@dataclass(frozen=True)
class RunResult:
    """The figures of a run.

    Attributes:
        metrics: Those of the best weights, keyed as in `metrics.json`.
        history: One entry for each logged step and each validation.
        samples: The rankings of some rows, under "val", and under "test" if there are test rows.
        index: A description of the model's index, or "" where no model was built.
    """

    metrics: dict[str, float]
    history: list[dict[str, float]]
    samples: dict[str, Sample]
    index: str = ""


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A trained model in memory, with its figures and with the `config` in which every `auto` has its value."""

    config: TrainConfig
    result: RunResult
    _predictor: Predictor | None

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of the best weights, such as `val/r@5`, keyed as in `metrics.json`."""
        return self.result.metrics

    @property
    def history(self) -> list[dict[str, float]]:
        """The loss curve and the validations, in order of step."""
        return self.result.history

    @property
    def predictor(self) -> Predictor:
        """The model, ready to answer. In a job of several ranks, only rank 0 has it."""
        if self._predictor is None:
            raise UserError("this process holds figures and no model: it is not rank 0, or build_model was False")
        return self._predictor

    def predict(self, inputs: Any, k: int | None = None, **options: Any) -> list[Prediction]:
        """The best labels for each of `inputs`, as `Predictor.predict` gives them."""
        return self.predictor.predict(inputs, k, **options)

    def save(self, folder: Path | str) -> None:
        """Write the folder that `Predictor.load` and `serve` read."""
        self.predictor.save(folder)

    def __repr__(self) -> str:
        monitor = self.config.checkpoint.monitor
        # An update without new rows has no figures.
        figure = f", {monitor}={self.metrics[monitor]:.4f}" if monitor in self.metrics else ""
        return f"TrainedModel({self.config.model.kind}, {self.config.loss.name}{figure})"
