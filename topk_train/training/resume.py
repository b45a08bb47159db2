"""Finds the checkpoint to continue from, checks that it belongs to this run, and restores it."""

import hashlib
import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from topk_train.atomic import atomic_folder
from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.parallel.agreement import check_same, check_shared_folder
from topk_train.training.callbacks.best_weights import BestWeightsCallback
from topk_train.training.callbacks.checkpoints import CheckpointCallback
from topk_train.training.checkpoint import STATE_FILE, list_checkpoints, load_tensors, read_state
from topk_train.training.config import TrainConfig
from topk_train.training.module import TopKModule
from topk_train.training.presets import AUTO, flatten

log = logging.getLogger(__name__)

# The settings that say what is being learnt, or in which order, or what shape the optimiser's state has.
FIXED_KEYS = (
    *("k", "seed", "label_reduction", "rare_label_power", "data.batch_size", "trainer.accumulate_grad_batches"),
    *("optim.tables.name", "optim.dense.name"),
)
FIXED_GROUPS = ("model.", "loss.")
FREE_KEYS = ("loss._target_", "model.device")  # Of those groups, these change no result.
# A checkpoint that does not record these options is from before they existed, when text was read like this.
EARLIEST_TEXT_OPTIONS = {"word_pieces": False, "fold_marks": False, "mend_typos": False, "start_weight": 0}
EARLIEST_TEXT_OPTIONS["renumber_ids"] = False
TEXT_SOURCES = ("load_files", "load_wordnet")


def find_checkpoint(resume: str | None, output_dir: Path) -> Path | None:
    """The checkpoint to continue from, or None for a new run, which may not start where another has checkpoints.

    `resume` is None, "auto" for the latest in `output_dir`, a checkpoint, or the folder of a run or of its checkpoints.
    """
    own = list_checkpoints(output_dir / "checkpoints")
    if resume == "auto":
        return own[-1] if own else None
    found = None
    if resume is not None:
        path = Path(str(resume)).expanduser()
        is_checkpoint = (path / STATE_FILE).is_file()
        choices = [path] if is_checkpoint else list_checkpoints(path) + list_checkpoints(path / "checkpoints")
        if not choices:
            raise UserError(f"resume={resume} holds no checkpoint; give a run's folder or one of its step-… folders")
        found = choices[-1]
    if own and (found is None or found.resolve() != own[-1].resolve()):
        raise UserError(
            f"{output_dir} already holds a run, up to {own[-1].name}. Continue it with resume=auto, or set another "
            "output_dir"
        )
    return found


def run_identity(config: TrainConfig, dataset: Dataset, encoder: nn.Module | None = None) -> dict[str, Any]:
    """What must not change between a checkpoint and the run that resumes it, as JSON values."""
    identity: dict[str, Any] = {"data": dataset.fingerprint, "the label count": dataset.num_labels}
    for key, value in flatten(config.to_tree()):
        if (key in FIXED_KEYS or key.startswith(FIXED_GROUPS)) and key not in FREE_KEYS:
            identity[key] = value
    identity |= _text_options(config)
    identity["rerank"] = config.rerank  # It may change, but a resumed run keeps it unless told otherwise.
    if encoder is not None:
        layers = [(name, type(layer).__name__, layer.extra_repr()) for name, layer in encoder.named_modules()]
        identity["the digest of the encoder's layers"] = hashlib.sha256(repr(layers).encode()).hexdigest()[:8]
    return json.loads(json.dumps(identity))


def _text_options(config: TrainConfig) -> dict[str, Any]:
    """The options that say how text is read, by dotted key. A source that reads no text has none."""
    if not (config.data.import_path or "").endswith(TEXT_SOURCES):
        return {}
    return {f"data.{name}": config.data.options.get(name, AUTO) for name in EARLIEST_TEXT_OPTIONS}


def saved_identity(checkpoint: Path) -> dict[str, Any]:
    """The checkpoint's `run_identity`, with the values in force for options that did not exist when it was written."""
    saved = read_state(checkpoint)["identity"]
    implied: dict[str, Any] = {f"data.{name}": value for name, value in EARLIEST_TEXT_OPTIONS.items()}
    if saved.get("model.kind") == "bag":
        implied["model.bias"] = False
    return implied | saved


def with_text_options_of(checkpoint: Path, config: TrainConfig) -> TrainConfig:
    """`config`, set to read text as the checkpoint's run did wherever the user has made no choice."""
    saved = saved_identity(checkpoint)
    return config.with_options({key: saved[key] for key, value in _text_options(config).items() if value == AUTO})


def check_identity(checkpoint: Path, identity: dict[str, Any]) -> None:
    """Raise `UserError`, naming each change, if `checkpoint` belongs to a run with another `run_identity`."""
    saved = saved_identity(checkpoint)
    # A key that a later release adds is absent from older checkpoints, and is not held against them.
    changes = [
        "the data has changed (its content, options or split)"
        if key == "data"
        else f"{key} was {saved[key]} and is now {value}"
        for key, value in identity.items()
        if key in saved and saved[key] != value and key != "rerank"
    ]
    if changes:
        raise UserError(
            f"cannot resume from {checkpoint}: {'; '.join(changes)}. Undo the change, or start a new run in another "
            "output_dir, with init_from=MODEL_DIR to keep what a finished run has learnt"
        )


def check_ranks_agree(module: TopKModule, best: BestWeightsCallback, checkpoint: Path | None) -> None:
    """Refuse a job whose ranks differ. Nodes are started one by one, and may have been given other files or options."""
    identity = {}
    if isinstance(best, CheckpointCallback):
        identity = best.identity
        check_shared_folder(best.folder.parent, module.ranks, module.device)
    optimizer = module.optimizer
    facts = {
        "their data": identity.get("data"),
        "their model, loss, seed or batch size": identity,
        "their head or strategy": [type(module.head).__name__, module.is_sharded, module.head.num_labels],
        "their schedule": asdict(module.schedule),
        "their optimiser": [optimizer.dense_lr, optimizer.max_norm, *map(asdict, optimizer.table_rules.values())],
        "the checkpoint to resume": None if checkpoint is None else checkpoint.name,
    }
    check_same(facts, module.ranks, module.device)


def restore_run(checkpoint: Path, module: TopKModule, checkpoints: CheckpointCallback, scaler: Any = None) -> None:
    """Load the weights, the optimiser's state, the progress and the loss scale, and find the best checkpoint so far."""
    state = read_state(checkpoint)
    load_tensors(checkpoint, module)
    module.step, module.history = state["step"], state["history"]
    module.seconds_before, module.step_seconds = state["seconds"], state["step_seconds"]
    if scaler is not None and state["loss_scaler"]:
        scaler.load_state_dict(state["loss_scaler"])
    checkpoints.restore(state["selection"])
    if checkpoints.best_step is not None:
        best = checkpoint if checkpoints.best_step == module.step else checkpoint.with_name(checkpoints.best.name)
        if not best.is_dir():
            log.warning("The best checkpoint so far, %s, is gone; the best is chosen among later ones.", best)
            checkpoints.best_step, checkpoints.best_value, checkpoints.misses = None, None, 0
        elif module.ranks.rank == 0 and not checkpoints.best.is_dir():  # The run continues in another folder.
            with atomic_folder(checkpoints.best) as draft:
                shutil.copytree(best, draft, dirs_exist_ok=True)
    module.ranks.sum(torch.zeros((), device=module.device))  # The other ranks wait for that copy.
    log.info("Resuming from %s.", checkpoint)
