"""The files in a run's folder, and how each is told from a user's file of the same name."""

import json
from pathlib import Path

import yaml

from topk_train.atomic import remove_drafts, write_text
from topk_train.inference.manifest import is_saved_model
from topk_train.inference.predictor import Predictor
from topk_train.ownership import HEAD_BYTES, Recogniser, begins_like, check_replaceable
from topk_train.training.checkpoint import is_checkpoint, list_checkpoints
from topk_train.training.config import TrainConfig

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


def write_config(folder: Path, config: TrainConfig) -> None:
    """Write `config.yaml`."""
    check_replaceable(folder / "config.yaml", _is_run_config)
    write_text(folder / "config.yaml", yaml.safe_dump(config.to_tree(), sort_keys=False, allow_unicode=True))


def read_config(folder: Path) -> TrainConfig:
    """The settings of the run in `folder`, with each `auto` as it was chosen."""
    return TrainConfig.from_tree(yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8")))


def write_metrics(path: Path, metrics: dict[str, float]) -> None:
    """Write the figures as JSON, sorted by key."""
    write_text(path, json.dumps(dict(sorted(metrics.items())), indent=2) + "\n")


def write_results(folder: Path, config: TrainConfig, metrics: dict[str, float], predictor: Predictor | None) -> None:
    """Write the model if there is one, the final settings and the figures."""
    check_run_folder(folder)  # The user may have put files there while the run went on.
    if predictor is not None:
        remove_drafts(folder, "model")
        predictor.save(folder / "model")
    write_config(folder, config)
    write_metrics(folder / "metrics.json", metrics)
