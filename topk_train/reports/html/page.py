"""Puts the sections together."""

from importlib.resources import files
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import tostring

import yaml

from topk_train import __version__
from topk_train.atomic import atomic_file
from topk_train.data.dataset import Dataset, Split
from topk_train.reports.html import errors, examples, progress
from topk_train.reports.html.markup import tag, user_text
from topk_train.reports.html.rows import RankedRows
from topk_train.training.result import RunResult

OFFLINE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    path: Path, result: RunResult, dataset: Dataset, config: dict[str, Any], as_read: Split | None = None
) -> None:
    """Write a finished run's `report.html` to `path`.

    `as_read` is the test split (without one, the validation split) from before an encoder replaced its inputs.
    """
    k, metrics, history = config["k"], result.metrics, result.history
    stage = "test" if "test" in result.samples else "val"
    ranked = RankedRows.of(result.samples[stage], dataset, as_read or getattr(dataset, stage), stage, k)
    name = path.resolve().parent.name
    about = (
        f"loss={config['loss']['name']} · k={k} · model={config['model']['kind']} · head={config['head']['name']} · "
        f"{len(dataset.train):,} training rows · {dataset.num_labels:,} labels"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=OFFLINE),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name} · topk_train"),
        tag("link", rel="icon", href="data:,"),
        tag("style", files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
    )
    settings = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    main = tag(
        "main",
        tag("header", tag("h1", user_text(name, 100)), tag("p", about, class_="note")),
        progress.headline(metrics, stage, k),
        progress.learning_curves(history, metrics, k),
        errors.error_against_k(ranked),
        errors.head_and_tail(ranked),
        errors.consistent_regions(ranked),
        progress.support(history, dataset.num_labels),
        progress.index_recall(metrics, history, result.index, k) if result.index else None,
        examples.predictions(ranked),
        examples.mistakes(ranked),
        tag("details", tag("summary", "All metrics"), progress.all_metrics(metrics)),
        tag("details", tag("summary", "Config"), tag("pre", settings)),
        tag("footer", f"topk_train {__version__}", class_="note"),
    )
    page = tostring(tag("html", head, tag("body", main), lang="en"), encoding="unicode", method="html")
    with atomic_file(path) as draft:
        draft.write_text(f"<!doctype html>\n{page}\n", encoding="utf-8", errors="replace")  # A path need not be UTF-8.
