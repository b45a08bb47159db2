"""Keeps the import paths and `_target_`s of earlier releases working. Nothing in the package itself uses them.

When a public name moves, add a line here. Paths in both tables are relative to `topk_train`.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _moved(old: str, new: str, names: str) -> dict[str, str]:
    return {f"{old}.{name}": f"{new}.{name}" for name in names.split()}


# The old path of a module, and the new one. Both give the same module object.
MOVED_MODULES = {
    **_moved("comparison", "reports.comparison", "ledger plot results search space study"),
    **_moved("data", "data.featurizers", "embedding_cache pretrained words"),
    **_moved("data", "data.reading", "label_files options source"),
    **_moved("data", "data.sets", "cifar cifar_files dirichlet image_folders image_sets synthetic"),
    **_moved("data", "data.sets", "wordnet wordnet_files"),
    **_moved("data.formats", "data.reading.formats", "arrays columns detect json_records label_cells lines"),
    **_moved("data.formats", "data.reading.formats", "parquet records sparse_lines table"),
    **_moved("serving", "inference", "calibration evaluation faiss_index index index_tuning input_files"),
    **_moved("serving", "inference", "label_names manifest output_files predictor saved_model single_row"),
    **_moved("serving", "server", "app batcher schema"),
    **_moved("training.report", "reports.html", "chart errors examples markup page progress rows"),
    "cli.fast_imports": "cli.start_up",
    "data.featurizer": "data.featurizers.base",
    "data.ragged": "ragged",
    "serving.server": "server.listener",
}
# The old path of a function or a class, and the new one. Its old module may be gone, or may still have other uses.
MOVED_NAMES = {
    **_moved("data.reading", "data.reading.streams", "Chunk Numbering ReadOptions numbered_names"),
    **_moved("data.reading", "data.reading.streams", "read_chunks read_files read_filter_pairs"),
    **_moved("cli.builders", "cli.released", "build_encoder build_head build_schedule build_surrogate choose_loss"),
    **_moved("cli.builders", "cli.released", "identity instantiate load_dataset resolve start_labels"),
    **_moved("cli.fitting", "cli.released", "build_module train"),
    **_moved("cli.settings", "cli.released", "AUTO check fill replace_group"),
    **_moved("training.resume", "cli.released", "check_ranks restore"),
    **_moved("training.run", "cli.released", "RunResult export fit_and_test"),
    "cli.builders.call": "plugins.call",
    "cli.compare_runs.without_test": "cli.released.without_test",
    "cli.rank.train_rank": "cli.released.train_rank",
    "training.run.replay_history": "training.loggers.replay_history",
    "training.run.write_metrics": "training.run_files.write_metrics",
    "data.reading.READERS": "data.released_readers.READERS",
    "data.reading.formats.json_records.read": "data.released_readers.read_json",
    "data.reading.formats.json_records.read_document": "data.released_readers.read_json_document",
    "data.reading.formats.parquet.batches": "data.released_readers.parquet_batches",
    "data.reading.formats.parquet.read": "data.released_readers.read_parquet",
    "data.reading.formats.table.read": "data.released_readers.read_csv",
    "data.reading.formats.table.records": "data.released_readers.csv_records",
    "data.chunk.Request": "data.reading.options.Request",
    "kernels.candidates.Keep": "kernels.candidates.CandidateRule",
    "losses.engine.Spill": "losses.engine.WideRows",
    "losses.surrogate.Truth": "losses.surrogate.Targets",
    "training.report.write_report": "reports.html.write_report",
}
_OLD_PARENTS = {path.rpartition(".")[0] for path in [*MOVED_MODULES, *MOVED_NAMES]}


class _AliasLoader(Loader):
    """Loads what is at the path today, if anything, and adds the names that it once had."""

    def __init__(self, path: str, current: Loader | None) -> None:
        self.path, self.current = path, current

    def exec_module(self, module: ModuleType) -> None:
        if self.path in MOVED_MODULES:
            sys.modules[module.__name__] = import_module(f"topk_train.{MOVED_MODULES[self.path]}")
            return
        if self.current is not None:
            self.current.exec_module(module)
        vars(module)["__getattr__"] = self._find_moved_name

    def _find_moved_name(self, name: str) -> Any:
        if f"{self.path}.{name}" not in MOVED_NAMES:
            raise AttributeError(f"module 'topk_train.{self.path}' has no attribute {name!r}")
        module, _, new_name = MOVED_NAMES[f"{self.path}.{name}"].rpartition(".")
        return getattr(import_module(f"topk_train.{module}"), new_name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)  # Tracebacks, `python -m` and package data ask the loader for files.


class _AliasFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, own_path = name.partition(".")
        if package != "topk_train" or not (own_path in MOVED_MODULES or own_path in _OLD_PARENTS):
            return None
        spec = None if own_path in MOVED_MODULES else PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, _AliasLoader(own_path, None), is_package=True)
        spec.loader = _AliasLoader(own_path, spec.loader)
        return spec


def install() -> None:
    """Make the old paths importable. No import outside `topk_train` is affected."""
    sys.meta_path.insert(0, _AliasFinder())
