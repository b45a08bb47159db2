"""`python -m topk_train`: trains, tests and saves a model."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from topk_train.cli.local_trials import restore_gpus
from topk_train.cli.rank import run_rank
from topk_train.cli.run_folder import choose_folder, claim
from topk_train.cli.settings import typed_config
from topk_train.cli.start_up import reading_ahead
from topk_train.errors import UserError
from topk_train.parallel.launcher import GRACE_SECONDS, launch
from topk_train.parallel.placement import Placement, check_placement, find_placement, is_requeued
from topk_train.parallel.signals import Preempted, pass_on
from topk_train.training.config import TrainConfig

ECHO_DELAY_SECONDS = 5


@contextmanager
def _one_message(placement: Placement | None) -> Iterator[None]:
    """Under torchrun or srun each rank reports for itself, so keep one failure from being told many times."""
    try:
        yield
    except UserError:
        if placement is not None and placement.local_rank > 0:
            time.sleep(ECHO_DELAY_SECONDS)  # If the node's first rank has met it too, the launcher ends us meanwhile.
        raise
    except RuntimeError as error:
        from topk_train.parallel.job import is_lost_contact

        if placement is None or not is_lost_contact(error):
            raise
        raise ConnectionError(
            f"rank {placement.rank} has no contact with another rank, whose own log may say why. Checkpoints are "
            f"intact: run again with resume=auto. ({str(error).splitlines()[0]})"
        ) from error


@contextmanager
def _run_folder(config: TrainConfig, placement: Placement | None) -> Iterator[Path]:
    """Choose and lock the folder on the job's first process, since each would read another time from its clock."""
    hydra, folder = HydraConfig.get(), Path()
    with ExitStack() as stack:
        if placement is None or placement.rank == 0:
            trial_folder = hydra.runtime.output_dir if hydra.mode == RunMode.MULTIRUN else None
            folder = choose_folder(config.output_dir, config.resume, trial_folder)
            stack.enter_context(claim(folder))
        if placement is not None:
            from topk_train.parallel.job import text_of_first

            folder = Path(text_of_first(str(folder), placement, config.trainer.timeout_minutes))
        yield folder


def _wait_for_first(placement: Placement | None) -> None:
    """A launcher ends the job when one rank exits, and the first may still be closing its loggers or requeuing."""
    if placement is not None:
        from topk_train.parallel.job import text_of_first

        with suppress(RuntimeError):
            text_of_first("done", placement, GRACE_SECONDS / 60)


def run(config: DictConfig) -> None:
    """Choose the run's folder, and train in this process or in one for each device."""
    restore_gpus()
    placement = find_placement()
    with _one_message(placement):
        settings = typed_config(config, HydraConfig.get().overrides.task)
        devices, nodes = settings.trainer.devices, settings.trainer.num_nodes
        if placement is not None or nodes > 1:
            check_placement(placement, devices, nodes)
        try:
            with _run_folder(settings, placement) as folder:
                settings = settings.with_options({"output_dir": folder})
                if is_requeued() and settings.resume is not None and any(folder.glob("checkpoints/step-*")):
                    # The job has got past the checkpoint that it started from.
                    settings = settings.with_options({"resume": "auto"})
                if placement is None and devices > 1:
                    launch([sys.executable, "-m", "topk_train.cli.rank"], devices, json.dumps(settings.to_tree()))
                elif placement is None:
                    with reading_ahead(settings):
                        run_rank(settings, is_first=True)
                else:
                    run_rank(settings, is_first=placement.rank == 0)
        except Preempted as stop:
            try:
                pass_on(stop.signal_number)
            finally:
                _wait_for_first(placement)
            raise
