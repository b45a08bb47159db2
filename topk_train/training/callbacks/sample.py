"""Keeps a bounded sample of the latest rankings, for the index, the calibration and the report."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from topk_train.data.dataset import Dataset
from topk_train.training.callbacks.evaluation import EvaluationCallback
from topk_train.training.datamodule import Batch
from topk_train.training.module import Ranking, TopKModule

MOST_ROWS = 25_000


@dataclass(frozen=True)
class Sample:
    """Evenly spaced rows of a split, in order, with their encoder outputs and their exact best labels."""

    rows: np.ndarray
    hidden: np.ndarray
    scores: np.ndarray
    ids: np.ndarray

    def best(self, count: int) -> "Sample":
        """The same rows, with only so many of their best labels."""
        return Sample(self.rows, self.hidden, self.scores[:, :count], self.ids[:, :count])


class SampleCallback(EvaluationCallback):
    """Gathers a `Sample` of each evaluation from all ranks, in `samples["val"]` and `samples["test"]`."""

    def __init__(self) -> None:
        self.samples: dict[str, Sample] = {}

    def start(self, module: TopKModule, dataset: Dataset, stage: str) -> None:
        self.parts: list[tuple[np.ndarray, ...]] = []

    def add(self, module: TopKModule, batch: Batch, ranking: Ranking) -> None:
        kept = ranking.rows % math.ceil(len(batch.split) / MOST_ROWS) == 0
        columns = (ranking.rows, ranking.hidden.float().cpu().numpy(), ranking.scores, ranking.ids)
        self.parts.append(tuple(column[kept] for column in columns))

    def finish(self, module: TopKModule) -> dict[str, float]:
        own = (torch.from_numpy(np.concatenate(column)).to(module.device) for column in zip(*self.parts, strict=True))
        columns = [torch.cat(module.ranks.gather_uneven(column)).cpu().numpy() for column in own]
        order = columns[0].argsort()
        self.samples[self.stage], self.parts = Sample(*(column[order] for column in columns)), []
        return {}
