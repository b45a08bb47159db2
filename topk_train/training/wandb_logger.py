"""Logs a job to one Weights & Biases run, and never lets the service hold up the training."""

import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, WandbLogger

from topk_train.atomic import write_text
from topk_train.data.dataset import Dataset
from topk_train.errors import UserError
from topk_train.training.loggers import Publisher, csv_loggers
from topk_train.training.presets import flatten
from topk_train.training.result import RunResult
from topk_train.training.wandb_charts import charts

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MODES = ("auto", "online", "offline", "disabled")
STEP = "trainer/global_step"  # wandb's own step may not go back, as ours does when a killed job resumes.
START_SECONDS = 30


class RunLogger(WandbLogger, Publisher):
    """Sends figures to a wandb `run` that has been started. If wandb fails, training goes on with one warning."""

    def __init__(self, run: Any, folder: Path, k: int, log_model: bool) -> None:
        super().__init__(experiment=run, save_dir=folder)
        self.run, self.folder, self.k, self.uploads_model = run, folder, k, log_model
        # A sweep over k needs a metric whose name stays the same.
        self.aliases = {f"top{k}_error": "topk_error", f"r@{k}": "r@k", f"p@{k}": "p@k"}
        self.is_open, self.has_failed = True, False
        run.define_metric(STEP)
        run.define_metric("*", step_metric=STEP)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        parts = ((*key.partition("/"), value) for key, value in metrics.items())
        aliased = {f"{stage}/{self.aliases[name]}": value for stage, _, name, value in parts if name in self.aliases}
        with self._survivable():
            self.run.log({**metrics, **aliased} | ({} if step is None else {STEP: step}))

    def finalize(self, status: str) -> None:
        if status == "failed":
            self._close(exit_code=1)

    def publish(self, result: RunResult, dataset: Dataset) -> None:
        """Upload the model and the charts, and end the wandb run."""
        import wandb

        with self._survivable():
            if self.uploads_model and (self.folder / "model").is_dir():
                # wandb takes at most 100 keys at the top of the metadata, and a run may have more figures.
                artifact = wandb.Artifact(f"model-{self.run.id}", type="model", metadata={"metrics": result.metrics})
                # By default wandb first copies the model into the home folder, which on a cluster is often small.
                artifact.add_dir(str((self.folder / "model").resolve()), skip_cache=True, policy="immutable")
                self.run.log_artifact(artifact)
            self.run.log(charts(result, dataset, self.k, self.folder / "report.html"))
        self._close(exit_code=0)

    def _close(self, exit_code: int) -> None:
        if self.is_open:
            self.is_open = False
            with self._survivable():
                self.run.finish(exit_code)

    @contextmanager
    def _survivable(self) -> Iterator[None]:
        """wandb's helper process can die, and its errors then have no common type."""
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                log.warning("wandb has failed (%r), and its run is incomplete; metrics.csv has all figures.", error)
            self.has_failed = True


def _earlier_id(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError("a newer release wrote it")
        return str(saved["id"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot read {path} ({error}); delete it to log to a new wandb run") from error


def _start(mode: str, folder: Path, options: dict[str, Any]) -> Any:
    import wandb

    if mode == "auto" and (preset := wandb.setup().settings.mode) in ("offline", "dryrun", "disabled"):
        mode = preset  # From WANDB_MODE or `wandb offline`.
    if mode not in ("auto", "online"):
        return wandb.init(mode=mode, **options)
    try:
        if wandb.login(prompt=False):
            return wandb.init(mode="online", **options)
        cause = "not logged in; run `wandb login`, or set WANDB_API_KEY"
    except wandb.Error as error:
        cause = str(error).strip().partition("\n")[0]
    if mode == "online":
        raise UserError(f"cannot log to wandb: {cause}. With logger.mode=auto, training goes on offline")
    runs = f"{shlex.quote(str(folder / 'wandb'))}/offline-run-*"
    log.warning("wandb: %s. Training goes on offline; upload the run later with `wandb sync %s`.", cause, runs)
    return wandb.init(mode="offline", **options)


def wandb_loggers(
    output_dir: Path,
    config: dict[str, Any],
    is_resumed: bool,
    *,
    project: str | None = None,
    entity: str | None = None,
    name: str | None = None,
    group: str | None = None,
    tags: Sequence[str] | None = None,
    mode: str = "auto",
    log_model: bool = True,
    finish_minutes: float = 30,
) -> list[Logger]:
    """The CSV logger, and a wandb run: the folder's earlier one if the job resumes. conf/logger has the options."""
    if mode not in MODES:
        raise UserError(f"logger.mode must be one of {', '.join(MODES)}; got {mode!r}")
    if not (tags is None or isinstance(tags, list | tuple)):
        raise UserError(f"logger.tags must be a list, as in 'logger.tags=[a,b]'; got {tags!r}")
    if not (isinstance(finish_minutes, int | float) and finish_minutes > 0):
        raise UserError(f"logger.finish_minutes must be a number above 0; got {finish_minutes!r}")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    record = output_dir / "wandb" / "run.json"
    names = {"project": project or os.environ.get("WANDB_PROJECT", "topk_train"), "entity": entity}
    names["id"] = _earlier_id(record) if is_resumed or config.get("resume") == "auto" else None
    if "WANDB_SWEEP_ID" in os.environ:  # The agent has set these.
        names = {}
    options: dict[str, Any] = {
        **{key: str(value) for key, value in (names | {"name": name, "group": group}).items() if value is not None},
        "tags": [str(tag) for tag in tags] if tags else None,
        "dir": output_dir,
        # Under the dotted keys that sweeps use; a nested config would show each swept setting twice.
        "config": {key: value for key, value in flatten(config) if not key.endswith("._target_")},
        "reinit": "finish_previous",
        "resume": "allow",  # Offline too: `wandb sync` then adds a resumed job to its run, instead of replacing it.
        "settings": wandb.Settings(init_timeout=START_SECONDS, finish_timeout=60 * finish_minutes, quiet=True),
    }
    try:
        run = _start(mode, output_dir, options)
    except (wandb.UsageError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"wandb refuses the logger's settings: {error}") from error
    write_text(record, json.dumps({"format_version": FORMAT_VERSION, "id": run.id}))
    return [*csv_loggers(output_dir, config, is_resumed), RunLogger(run, output_dir, config["k"], log_model)]
