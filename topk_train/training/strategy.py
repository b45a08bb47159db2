"""Lightning's strategies, for a module that exchanges its own gradients."""

from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from topk_train.parallel.ranks import Ranks


def _leave_signals_alone(trainer: Any) -> None:
    """On SIGTERM, Lightning starts a collective inside the handler, which can hang, and then exits with code 0."""
    trainer._signal_connector.register_signal_handlers = lambda: None


class _JoinedJob(LightningEnvironment):
    """Tells Lightning the ranks, so that it neither guesses them from the launcher's variables nor starts any."""

    def __init__(self, ranks: Ranks, local_rank: int) -> None:
        super().__init__()
        self.ranks, self._local_rank = ranks, local_rank

    def world_size(self) -> int:
        return self.ranks.size

    def global_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return self._local_rank

    def teardown(self) -> None:
        pass


class SummingStrategy(DDPStrategy):
    """Runs in an existing process group, and leaves the module unwrapped.

    DistributedDataParallel would overwrite each rank's shard with rank 0's, refuses a model made of tables alone, and
    reorders its sums after the first step, so that a resumed run would differ from an unbroken one.
    """

    def __init__(self, ranks: Ranks, device: torch.device, nodes: int) -> None:
        super().__init__(cluster_environment=_JoinedJob(ranks, ranks.rank % (ranks.size // nodes)))
        self._device = device

    @property
    def root_device(self) -> torch.device:
        return self._device

    def _configure_launcher(self) -> None:
        pass

    def _setup_model(self, model: Any) -> Any:
        return model

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def setup(self, trainer: Any) -> None:
        _leave_signals_alone(trainer)
        Strategy.setup(self, trainer)

    def teardown(self) -> None:
        pass  # Lightning would move the model to the CPU, away from the optimiser's state.


class OneDeviceStrategy(SingleDeviceStrategy):
    def setup(self, trainer: Any) -> None:
        _leave_signals_alone(trainer)
        super().setup(trainer)

    def teardown(self) -> None:
        pass  # As above.


def strategy_for(ranks: Ranks, device: torch.device, nodes: int = 1) -> Strategy:
    return SummingStrategy(ranks, device, nodes) if ranks.size > 1 else OneDeviceStrategy(device)
