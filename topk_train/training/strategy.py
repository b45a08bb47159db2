"""Lightning's strategies, for a module that exchanges its own gradients."""

from typing import Any

import torch
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from topk_train.parallel.ranks import Ranks


class SummingStrategy(DDPStrategy):
    """Runs in an existing process group, and leaves the module unwrapped.

    DistributedDataParallel would overwrite each rank's shard with rank 0's, refuses a model made of tables alone, and
    reorders its sums after the first step, so that a resumed run would differ from an unbroken one.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(cluster_environment=TorchElasticEnvironment())
        self._device = device

    @property
    def root_device(self) -> torch.device:
        return self._device

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def configure_ddp(self) -> None:
        pass

    def setup(self, trainer: Any) -> None:
        Strategy.setup(self, trainer)

    def teardown(self) -> None:
        pass  # Lightning would move the model to the CPU, away from the optimiser's state.


class OneDeviceStrategy(SingleDeviceStrategy):
    def teardown(self) -> None:
        pass  # As above.


def strategy_for(ranks: Ranks, device: torch.device) -> Strategy:
    return SummingStrategy(device) if ranks.size > 1 else OneDeviceStrategy(device)
