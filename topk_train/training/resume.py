"""Finds the checkpoint to continue from, checks that it belongs to this run, and restores it."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from topk_train.atomic import atomic_folder
from topk_train.errors import UserError
from topk_train.parallel.agreement import check_same, check_shared_folder
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.checkpoint import STATE_FILE, list_checkpoints, load_tensors, read_state
from topk_train.training.module import TopKModule

log = logging.getLogger(__name__)


def find_checkpoint(resume: str | None, output_dir: Path) -> Path | None:
    """`resume` is None, "auto", a checkpoint, or a folder of a run or of its checkpoints."""
    own = list_checkpoints(output_dir / "checkpoints")
    if resume == "auto":
        return own[-1] if own else None
    found = None
    if resume is not None:
        path = Path(str(resume)).expanduser()
        options = (
            [path] if (path / STATE_FILE).is_file() else list_checkpoints(path) + list_checkpoints(path / "checkpoints")
        )
        if not options:
            raise UserError(f"resume={resume} holds no checkpoint; give a run's folder or one of its step-… folders")
        found = options[-1]
    if own and (found is None or found.resolve() != own[-1].resolve()):
        raise UserError(
            f"{output_dir} already holds a run, up to {own[-1].name}. Continue it with resume=auto, or set another "
            "output_dir"
        )
    return found


def check_identity(checkpoint: Path, identity: dict[str, Any]) -> None:
    saved = read_state(checkpoint)["identity"]
    # A key that a later release adds is absent from older checkpoints, and is not held against them.
    changes = [
        "the data has changed (its content, options or split)"
        if key == "data"
        else f"{key} was {saved[key]} and is now {value}"
        for key, value in identity.items()
        if key in saved and saved[key] != value
    ]
    if changes:
        raise UserError(
            f"cannot resume from {checkpoint}: {'; '.join(changes)}. Undo the change, or start a new run in another "
            "output_dir, with init_from=MODEL_DIR to keep what a finished run has learnt"
        )


def check_ranks(module: TopKModule, keeper: CheckpointCallback, checkpoint: Path | None) -> None:
    """Nodes are started one by one, and may have been given other files or options."""
    check_shared_folder(keeper.folder.parent, module.ranks, module.device)
    optimizer = module.optimizer
    facts = {
        "their data": keeper.identity.get("data"),
        "their model, loss, seed or batch size": keeper.identity,
        "their head or strategy": [type(module.head).__name__, module.is_sharded],
        "their schedule": asdict(module.schedule),
        "their optimiser": [optimizer.dense_lr, optimizer.max_norm, *map(asdict, optimizer.table_rules.values())],
        "the checkpoint to resume": None if checkpoint is None else checkpoint.name,
    }
    check_same(facts, module.ranks, module.device)


def restore(checkpoint: Path, module: TopKModule, keeper: CheckpointCallback, scaler: Any = None) -> None:
    state = read_state(checkpoint)
    load_tensors(checkpoint, module)
    module.step, module.history = state["step"], state["history"]
    module.seconds_before, module.step_seconds = state["seconds"], state["step_seconds"]
    if scaler is not None and state["loss_scaler"]:
        scaler.load_state_dict(state["loss_scaler"])
    keeper.restore(state["selection"])
    if keeper.best_step is not None:
        source = checkpoint if keeper.best_step == module.step else checkpoint.with_name(keeper.best.name)
        if not source.is_dir():
            log.warning("The best checkpoint so far, %s, is gone; the best is chosen among later ones.", source)
            keeper.best_step = keeper.best_value = None
            keeper.misses = 0
        elif module.ranks.rank == 0 and not keeper.best.is_dir():
            with atomic_folder(keeper.best) as draft:
                shutil.copytree(source, draft, dirs_exist_ok=True)
    module.ranks.sum(torch.zeros((), device=module.device))  # Wait for that copy.
    log.info("Resuming from %s.", checkpoint)
