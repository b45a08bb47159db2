"""`comparison.json`: a comparison's set-up and its finished runs, from which it resumes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from topk_train.atomic import write_text
from topk_train.errors import UserError

FILE = "comparison.json"
FORMAT_VERSION = 1
MAX_CHANGES_LISTED = 4


@dataclass(frozen=True)
class Record:
    """A finished run. `metrics` is empty if it diverged. `values` holds what it used for each searched key."""

    seed: int
    monitor: str
    values: dict[str, Any]
    metrics: dict[str, float]


def _changes(saved: dict[str, Any], setup: dict[str, Any]) -> list[str]:
    """Describe each setting that differs between the saved set-up and the present one."""
    return [
        "the data has changed (its content, options or split)"
        if key == "data"
        else f"{key} was {saved.get(key, 'unset')} and is now {setup.get(key, 'unset')}"
        for key in saved | setup
        if saved.get(key) != setup.get(key)
    ]


class Ledger:
    """The record of a comparison on disk. It loads an earlier one from `folder`, if the settings still match.

    Args:
        folder: The comparison's folder.
        shared: The settings that all losses share.
        setups: For each loss, every setting that its results depend on. Losses may be added later.
    """

    def __init__(self, folder: Path, shared: dict[str, Any], setups: dict[str, dict[str, Any]]) -> None:
        self.path = folder / FILE
        self.shared, self.setups = json.loads(json.dumps([shared, setups]))
        self.records: dict[str, Record] = {}
        if self.path.exists():
            self._load_and_check()
        elif any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UserError(f"{folder} holds files but no comparison; set output_dir to a new or empty folder")

    def _load_and_check(self) -> None:
        try:
            saved = json.loads(self.path.read_text(encoding="utf-8"))
            if saved["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format {saved['format_version']}, and this release reads {FORMAT_VERSION}")
            self.records = {name: Record(**fields) for name, fields in saved["runs"].items()}
            changes = _changes(saved["shared"], self.shared)
            for loss in sorted(saved["losses"].keys() & self.setups.keys()):
                changes += _changes(saved["losses"][loss], self.setups[loss])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"cannot read {self.path} ({error}); set another output_dir to start again") from error
        if changes:
            listed = "; ".join(list(dict.fromkeys(changes))[:MAX_CHANGES_LISTED])
            raise UserError(
                f"{self.path.parent} holds another comparison: {listed}. "
                "Undo the change, or set another output_dir. Only losses, trials, seeds and baseline may change"
            )
        self.setups = saved["losses"] | self.setups

    def save(self) -> None:
        runs = {name: asdict(record) for name, record in self.records.items()}
        state = {"format_version": FORMAT_VERSION, "shared": self.shared, "losses": self.setups, "runs": runs}
        write_text(self.path, json.dumps(state, indent=1) + "\n")
