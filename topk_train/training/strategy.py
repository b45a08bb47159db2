"""Lightning's strategies, for a module that exchanges its own gradients and stays on its device."""

from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from topk_train.parallel.ranks import Ranks


class _JoinedJob(LightningEnvironment):
    """Tells Lightning the ranks, so that it does not guess them from the launcher's variables."""

    def __init__(self, ranks: Ranks, nodes: int) -> None:
        super().__init__()
        self.ranks, self.ranks_per_node = ranks, ranks.size // nodes

    def world_size(self) -> int:
        return self.ranks.size

    def global_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return self.ranks.rank % self.ranks_per_node

    def teardown(self) -> None:
        """The job's variables are the launcher's, so they stay."""


class SummingStrategy(DDPStrategy):
    """Runs in a process group that exists already. The module wraps its encoder in DistributedDataParallel itself.

    Around the whole module, that wrapper would overwrite each rank's shard with rank 0's, and it refuses a model made
    of tables alone.
    """

    def __init__(self, ranks: Ranks, device: torch.device, nodes: int) -> None:
        super().__init__(cluster_environment=_JoinedJob(ranks, nodes))
        self.device = device

    @property
    def root_device(self) -> torch.device:
        return self.device

    @property
    def launcher(self) -> None:
        """The ranks are running already."""

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def setup(self, trainer: Any) -> None:
        trainer.accelerator.setup(trainer)
        # Lightning would ask rank 0 about SIGTERM before each step, at the cost of a collective and a wait for the
        # device. It has no switch for that, and our checkpoints handle the signal.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Lightning would move the model to the CPU, away from the optimiser's state."""


class OneDeviceStrategy(SingleDeviceStrategy):
    """Runs in this process alone."""

    def teardown(self) -> None:
        """Lightning would move the model to the CPU, away from the optimiser's state."""


def strategy_for(ranks: Ranks, device: torch.device, nodes: int = 1) -> Strategy:
    """The strategy for this rank, in a job on so many nodes."""
    return SummingStrategy(ranks, device, nodes) if ranks.size > 1 else OneDeviceStrategy(device)
