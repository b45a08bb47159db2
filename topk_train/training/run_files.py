"""The files in a run's folder, and how each is told from a user's file of the same name."""

import json
from pathlib import Path

import yaml

from topk_train.inference.manifest import is_saved_model
from topk_train.ownership import HEAD_BYTES, Recogniser, begins_like, check_replaceable
from topk_train.training.checkpoint import is_checkpoint, list_checkpoints

CONFIG_SECTIONS = {"k", "seed", "output_dir", "trainer", "checkpoint", "data", "model", "loss", "head", "optim"}


def _is_run_config(path: Path) -> bool:
    """Users copy a run's config to start from, so the right keys are not enough: the run must have been here."""
    if path.stat().st_size > 16 * HEAD_BYTES:
        return False
    text = path.read_text(encoding="utf-8")
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    has_comments = any(line.lstrip().startswith("#") for line in text.splitlines())
    if not isinstance(config, dict) or not config.keys() >= CONFIG_SECTIONS or "defaults" in config or has_comments:
        return False
    names_this_folder = Path(config["output_dir"]).expanduser().resolve() == path.parent.resolve()
    return names_this_folder or bool(list_checkpoints(path.parent / "checkpoints"))


RUN_FILES: dict[str, Recogniser] = {
    "config.yaml": _is_run_config,
    "metrics.json": begins_like(r'\{\s.*"train/step_seconds": '),
    "metrics.csv": begins_like(r"[^\n]*\btrain/step_seconds\b"),
    "report.html": begins_like(r"<!doctype html>.* · topk_train</title>"),
    "model": is_saved_model,
    "wandb/run.json": lambda path: json.loads(path.read_bytes()).keys() == {"format_version", "id"},
}


def check_run_folder(folder: Path) -> None:
    """Raise `UserError` if a run in `folder` would replace or remove anything but the files of an earlier run."""
    for name, is_ours in RUN_FILES.items():
        check_replaceable(folder / name, is_ours)
    if (folder / "checkpoints").is_file():
        check_replaceable(folder / "checkpoints", lambda _: False)
    for checkpoint in list_checkpoints(folder / "checkpoints"):
        check_replaceable(checkpoint, is_checkpoint)
