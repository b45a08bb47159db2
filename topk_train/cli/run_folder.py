"""Chooses the folder of a run, and keeps other jobs out of it."""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from topk_train.atomic import remove_drafts
from topk_train.errors import UserError
from topk_train.locks import holding
from topk_train.ownership import begins_like, check_replaceable
from topk_train.parallel.placement import is_requeued, slurm_job_id

log = logging.getLogger(__name__)

OUTPUTS = Path("outputs")
LOCK_FILE = ".topk_train-lock"
LOCK_WAIT_SECONDS = 3.0  # The ranks of a job that was just killed may take a moment to go.


def sweep_folder(output_dir: object, now: str) -> str:
    """Hydra's `sweep.dir`, which holds a numbered folder for each trial of a multirun."""
    if output_dir != "auto":
        folder = os.path.expanduser(str(output_dir))
        check_replaceable(Path(folder, "multirun.yaml"), begins_like(r"hydra:.*\n    name: topk_train\b"))
        return folder
    # submitit makes each trial a job of its own, whose id the others do not know.
    job = None if "SUBMITIT_EXECUTOR" in os.environ else slurm_job_id()
    return str(OUTPUTS / (now if job is None else f"slurm-{job}"))


def _new_folder(name: str) -> Path:
    """Made at once, so that runs that start in the same second get different ones."""
    for number in itertools.count(1):
        folder = OUTPUTS / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def choose_folder(output_dir: object, resume: str | None, trial_folder: str | None) -> Path:
    """`trial_folder` is Hydra's, in a multirun."""
    if trial_folder is not None:
        return Path(trial_folder)
    given = None if output_dir == "auto" else Path(os.path.expanduser(str(output_dir)))
    if (sweep := os.environ.get("WANDB_SWEEP_ID")) and (run := os.environ.get("WANDB_RUN_ID")):
        return (given or OUTPUTS / f"sweep-{Path(sweep).name}") / Path(run).name
    if given is not None:
        return given
    if (job := slurm_job_id()) is not None:
        # One allocation may run many commands, each of which needs a folder.
        return OUTPUTS / f"slurm-{job}" if resume == "auto" or is_requeued() else _new_folder(f"slurm-{job}")
    folder = _new_folder(f"{datetime.now():%Y-%m-%d_%H-%M-%S}")
    if resume == "auto":
        log.warning("resume=auto looks in output_dir, which is not set: a new run starts in %s.", folder)
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    with ExitStack() as stack:
        while True:
            with suppress(BlockingIOError):
                stack.enter_context(holding(folder / LOCK_FILE))
                break
            if time.monotonic() > deadline:
                raise UserError(f"another job is writing to {folder}; stop it, or set another output_dir")
            time.sleep(0.1)
        remove_drafts(folder, "model")  # It may be as large as the model, so it goes before the run needs the space.
        yield


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder and hold it. A run that fails before it has written anything leaves none."""
    is_ours = not os.path.exists(folder) or folder.parent == OUTPUTS
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder {folder}: {error.strerror}; set another output_dir") from error
    try:
        with _locked(folder):
            yield
    finally:
        if is_ours:
            with suppress(OSError):  # It is not empty.
                folder.rmdir()
