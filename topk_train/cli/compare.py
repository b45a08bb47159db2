"""`python -m topk_train compare`: several losses with the same tuning budget, as a table and a plot."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from topk_train.atomic import write_text
from topk_train.cli.compare_plan import Plan, make_plan
from topk_train.cli.run_folder import OUTPUTS, claim
from topk_train.cli.start_up import import_lightning
from topk_train.errors import UserError
from topk_train.ownership import begins_like, check_replaceable
from topk_train.parallel.signals import Preempted, pass_on
from topk_train.reports.comparison.ledger import Ledger
from topk_train.training.presets import AUTO

log = logging.getLogger(__name__)

RESULT_FILES = {
    "results.txt": begins_like(r"loss .*\nBest settings:\n"),
    "results.csv": begins_like(r"loss,metric,"),
    "runs.csv": begins_like(r"loss,.*\bdiverged\b"),
    "results.png": lambda path: path.with_name("results.csv").exists(),  # It is written after the tables.
}


def _folder(output_dir: object, plan: Plan, data: str) -> Path:
    """By default it is named after the set-up, so that the same command finds it again."""
    if output_dir in (None, ""):
        raise UserError("output_dir must be a folder, or auto")
    if output_dir != AUTO:
        return Path(str(output_dir)).expanduser()
    setup = json.dumps([plan.shared_setup(data), plan.base_setup], sort_keys=True)
    return OUTPUTS / f"compare-{hashlib.sha256(setup.encode()).hexdigest()[:10]}"


def compare(config: DictConfig, overrides: Sequence[str]) -> tuple[Path, str]:
    """Run or resume a comparison, and return its folder and its table. Hydra must be initialised."""
    plan = make_plan(config, overrides)
    import_lightning()
    from topk_train.cli.compare_runs import describe_data, is_lower_better, train_job
    from topk_train.reports.comparison.plot import write_plot
    from topk_train.reports.comparison.results import Comparison, write_csv
    from topk_train.reports.comparison.study import Study

    data, has_test = describe_data(plan.configs[plan.baseline])
    folder = _folder(config.output_dir, plan, data)
    with claim(folder):
        ledger = Ledger(folder, plan.shared_setup(data), plan.loss_setups())
        for name, is_ours in RESULT_FILES.items():
            check_replaceable(folder / name, is_ours)
        if ledger.records:
            log.info("Resuming in %s, where %d runs have finished.", folder, len(ledger.records))
        else:
            log.info("Comparing in %s. If this stops, the same command resumes it.", folder)
        study = Study(ledger, lambda job: train_job(plan, job), is_lower_better, plan.axes, plan.held)
        comparison = Comparison(study.run(list(plan.configs), config.trials, config.seeds), plan.baseline, has_test)
        write_text(folder / "results.txt", comparison.text() + "\n")
        write_csv(folder / "results.csv", comparison.summary())
        write_csv(folder / "runs.csv", comparison.runs())
        write_plot(folder / "results.png", comparison, is_lower_better(comparison.monitor))
    return folder, comparison.text()


def run(config: DictConfig) -> None:
    """Run or resume the comparison, and print its table."""
    hydra = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN:
        config.output_dir = hydra.runtime.output_dir
    try:
        folder, table = compare(config, list(hydra.overrides.task))
    except Preempted as stop:
        log.info("Stopped. The same command resumes the comparison.")
        pass_on(stop.signal_number)
        raise
    print(f"{table}\n\nresults.csv, results.png and runs.csv are in {folder}")
