"""Mends two defaults of `hydra/launcher=submitit_local`, which hides all GPUs and ends a trial after an hour."""

import os

GPUS_VARIABLE = "TOPK_TRAIN_VISIBLE_GPUS"  # What the multirun's own CUDA_VISIBLE_DEVICES was.
ALL_GPUS = "all"
MINUTES_IN_A_YEAR = 365 * 24 * 60  # submitit has no value for "no limit".


def prepare_local_trials(overrides: list[str]) -> list[str]:
    """Note this process's GPUs for its trials, and return `overrides` with no time limit but the user's own."""
    os.environ[GPUS_VARIABLE] = os.environ.get("CUDA_VISIBLE_DEVICES", ALL_GPUS)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    if "hydra/launcher=submitit_local" in overrides and "hydra.launcher.timeout_min" not in keys:
        return [*overrides, f"hydra.launcher.timeout_min={MINUTES_IN_A_YEAR}"]
    return overrides


def restore_gpus() -> None:
    """In a local trial, show the GPUs that the multirun saw: all of them, or its first `gpus_per_node`."""
    if os.environ.get("SUBMITIT_EXECUTOR") != "local" or GPUS_VARIABLE not in os.environ:
        return
    # submitit numbers the GPUs from 0, whichever ones the user had chosen.
    visible, numbered = os.environ.pop(GPUS_VARIABLE), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible != ALL_GPUS:
        count = len(numbered.split(",")) if numbered else None
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    elif not numbered:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
