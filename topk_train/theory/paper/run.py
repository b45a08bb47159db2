"""Runs the chosen parts, and saves each one's tables and pictures as soon as it is done."""

import json
import logging
from dataclasses import asdict
from pathlib import Path

from topk_train.atomic import atomic_file, write_text
from topk_train.ownership import begins_like, check_replaceable
from topk_train.theory.paper import figure1, figure2, plots, sample_size, table1, weak_spot
from topk_train.theory.paper.settings import Settings
from topk_train.theory.paper.tables import write_csv

FORMAT_VERSION = 1
PARTS = {  # What computes the tables, and what draws them. A picture is named after its function.
    "table1": (table1.compute, [plots.table1]),
    "figure1": (figure1.compute, [plots.figure1]),
    "figure2": (figure2.compute, [plots.figure2]),
    "weak_spot": (weak_spot.compute, [plots.weak_spot]),
    "sample_size": (sample_size.compute, [plots.sample_size, plots.surrogate_regret]),
}
TABLE_ENDINGS = ("", "_corners", "_intervals", "_runs", "_curves")  # A table's name is its part's with one of these.

logger = logging.getLogger(__name__)


def _check_files(folder: Path, part: str) -> None:
    """A part's tables and pictures are ours if our record of that part stands beside them."""
    record = folder / f"{part}.json"
    check_replaceable(record, begins_like(r'\{\s+"format_version": \d+,\s+"settings": '))
    names = [f"{part}{ending}.csv" for ending in TABLE_ENDINGS] + [f"{draw.__name__}.png" for draw in PARTS[part][1]]
    for name in names:
        check_replaceable(folder / name, lambda _: record.is_file() and record.stat().st_size > 0)


def run_parts(settings: Settings) -> None:
    """Compute each of `settings.parts`, and write its settings, tables and pictures to `settings.output_dir`."""
    folder = Path(settings.output_dir)
    for part in settings.parts:
        _check_files(folder, part)
    folder.mkdir(parents=True, exist_ok=True)
    record = json.dumps({"format_version": FORMAT_VERSION, "settings": asdict(settings)}, indent=2)
    for part in settings.parts:
        compute, drawings = PARTS[part]
        tables = compute(settings)
        # One record a part, since a later run may redo some parts with other settings.
        write_text(folder / f"{part}.json", record + "\n")
        for name, table in tables.items():
            write_csv(folder / f"{name}.csv", table)
        for draw in drawings:
            with atomic_file(folder / f"{draw.__name__}.png") as draft:
                draw(tables).savefig(draft, format="png", dpi=100)
        logger.info("Saved %s in %s", part, folder)
