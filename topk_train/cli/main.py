"""The entry point: picks the command, composes its config, and turns a user's mistake into one message."""

import logging
import os
import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from topk_train.cli.arguments import parse
from topk_train.cli.local_trials import prepare_local_trials
from topk_train.cli.run_folder import sweep_folder
from topk_train.errors import UserError
from topk_train.training.presets import CONF

# What the install for inference alone leaves out.
TRAINING_PACKAGES = ("torch", "pytorch_lightning", "torchvision", "sklearn", "scipy", "matplotlib", "PIL", "wandb")


def log_to_stderr() -> None:
    """Show the package's log on standard error, which keeps standard output for results."""
    logger = logging.getLogger("topk_train")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler(sys.stderr))
        logger.setLevel(logging.INFO)
        logger.propagate = False


def explain(error: BaseException) -> str | None:
    """The message for an error that the user can mend, or None for a bug of ours."""
    cause: BaseException | None = error
    while cause is not None:  # Hydra wraps what a `_target_` raises.
        if isinstance(cause, UserError):
            return str(cause)
        if isinstance(cause, ModuleNotFoundError) and cause.name in TRAINING_PACKAGES:
            return (
                f"this needs {cause.name}, which is not installed. Bag and linear models answer without it; for "
                "training and for other models, install the whole package with `pip install .` in a clone"
            )
        cause = cause.__cause__
    if isinstance(error, HydraException | OmegaConfBaseException):
        message = str(error).split("\nConfig search path")[0].split("\n    full_key")[0].strip()
        return message.replace("To append to your config use +", "There is no such option (see --help): ")
    return str(error) if isinstance(error, OSError) else None


def _refuse_shadowed_configs(flags: list[str]) -> None:
    """Hydra would silently prefer the built-in config to the user's own of the same name."""
    for flag, folder in pairwise(part for item in flags for part in item.split("=", 1)):
        for path in Path(folder).glob("*/*.yaml") if flag in ("--config-dir", "-cd") else ():
            built_in = CONF / path.relative_to(folder)
            if built_in.exists() and not built_in.samefile(path):
                raise UserError(f"{path} has the name of a built-in config, which would be used instead; rename it")


def _run(arguments: list[str]) -> None:
    line = parse(arguments)
    _refuse_shadowed_configs(line.flags)
    failures: list[Exception] = []

    def task(config: DictConfig) -> Any:
        log_to_stderr()  # Again, for a trial that a launcher runs in another process.
        try:
            return import_module(f"topk_train.cli.{line.command}").run(config)
        except Exception as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise
            failures.append(error)  # Hydra would first print the overrides, which only helps to tell trials apart.

    sys.argv[1:] = [*line.flags, *prepare_local_trials(line.overrides)]
    # Arrow's allocator would reserve 1 GiB at once, all of which counts towards a `ulimit`. The unit is KiB.
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "65536")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a traceback.
    OmegaConf.register_new_resolver("sweep_folder", sweep_folder, replace=True)
    root = "config" if line.command == "train" else line.command
    hydra.main(version_base="1.3", config_path=str(CONF), config_name=root)(task)()
    if failures:
        raise failures[0]


def main() -> None:
    """Run the command in `sys.argv`. A user's mistake ends the process with one message and no traceback."""
    log_to_stderr()
    try:
        _run(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As in `predict … | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        message = explain(error)
        if message is None or os.environ.get("TOPK_TRAIN_DEBUG"):
            raise
        sys.exit(f"error: {message}")
