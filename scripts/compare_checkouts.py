"""Shows whether a change alters any result, or the time of a step: python scripts/compare_checkouts.py OTHER_CHECKOUT

Makes the same seeded runs with this checkout and with another, such as a `git worktree` of the last release. Their loss
curves, metrics, final weights and optimiser state must agree bit for bit. Where they do not, the size of the change in
the first loss and in validation recall tells a new order of rounding from a new method. The two take turns, so that a
drift in the machine's speed hits both alike. Against a release with other defaults for text, switch the new ones off:

    --for-text rerank=none model.bias=false data.word_pieces=false data.fold_marks=false data.mend_typos=false \\
        data.start_weight=0
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
TEXT = "data=files data.train=rows.txt data.cache=false model.dim=128 trainer.max_epochs=3"
DENSE = "data.num_labels=3000 data.train_rows=40000 data.val_rows=300 data.test_rows=300 trainer.max_epochs=2"
RUNS = {
    "dense head, cross-entropy": f"{DENSE} head=dense loss=cross_entropy model=mlp model.dropout=0.1",
    "fused head, rare labels": f"{TEXT} head=fused loss=lk_sparse rare_label_power=0.5 trainer.gradient_clip_val=1",
    "shortlist head, defaults": f"{TEXT} head=shortlist",
    "two ranks, ddp": f"{TEXT} head=fused trainer.devices=2 strategy=ddp trainer.max_steps=150",
    "two ranks, sharded": f"{DENSE} head=shortlist trainer.devices=2 strategy=sharded trainer.max_steps=150",
}


def write_texts(path: Path, rows: int = 20_000, labels: int = 3000) -> None:
    """Rows in fastText's format, whose words hint at their labels."""
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            true = {int(labels * draw.random() ** 2) for _ in range(draw.randint(1, 3))}
            words = [f"w{3 * label + draw.randrange(6)}" for label in true for _ in range(3)]
            words += [f"w{draw.randrange(3 * labels)}" for _ in range(6)]
            print(*(f"__label__{label}" for label in sorted(true)), *words, file=file)


def train(checkout: Path, overrides: list[str], folder: Path) -> tuple[dict[str, object], float]:
    """Everything that the run's last checkpoint and metrics hold but for times, and its seconds a step."""
    command = [sys.executable, "-m", "topk_train", *overrides, "device=cpu", "trainer.threads=1"]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(
        [*command, f"output_dir={folder}"], cwd=folder.parent, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{checkout} failed:\n{done.stderr}")
    last = max(folder.glob("checkpoints/step-*"))
    metrics = json.loads((folder / "metrics.json").read_text())
    entries = [*json.loads((last / "state.json").read_text())["history"], metrics]
    results: dict[str, object] = {
        f"{key} (entry {place})": value
        for place, entry in enumerate(entries)
        for key, value in entry.items()
        if not key.endswith(("seconds", "_ms"))
    }
    for path in [*last.glob("*.safetensors"), *folder.glob("model/*.safetensors")]:
        results |= {f"{path.name}:{name}": array for name, array in load_file(path).items()}
    return results, metrics["train/step_seconds"] / metrics["train/steps"]


def drift(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Two cells: the relative change of the first logged loss, and the change of the final validation R@5 in points."""
    loss = next(key for key in old if key.startswith("train/loss "))
    recall = next(key for key in reversed(old) if key.startswith("val/r@5 "))
    return f"{abs(new[loss] / old[loss] - 1):.0e} | {100 * (new[recall] - old[recall]):+.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=1, help="runs of each kind; the times are medians")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--for-text", nargs="*", default=[], help="overrides for this checkout's runs on text")
    arguments = parser.parse_args()
    print("| Run | Values | Differences | First loss | R@5 | ms a step, other | ms a step, this | Ratio |")
    print("|---" * 8 + "|")
    differences = []
    with tempfile.TemporaryDirectory() as scratch:
        write_texts(Path(scratch, "rows.txt"))
        for name in arguments.runs:
            overrides, seconds = RUNS[name].split(), []
            own_overrides = overrides + (arguments.for_text if RUNS[name].startswith(TEXT) else [])
            for turn in range(arguments.rounds):
                old, old_step = train(arguments.other.resolve(), overrides, Path(scratch, f"old {name} {turn}"))
                new, new_step = train(THIS_CHECKOUT, own_overrides, Path(scratch, f"new {name} {turn}"))
                seconds.append((old_step, new_step))
            changed = [f"{name}: {key}" for key, value in old.items() if not np.array_equal(value, new.get(key))]
            differences += changed
            before, after = (1000 * statistics.median(times) for times in zip(*seconds, strict=True))
            times = f"{before:.1f} | {after:.1f} | {after / before:.2f}"
            print(f"| {name} | {len(old)} | {len(changed)} | {drift(old, new)} | {times} |")
    if differences:
        sys.exit("These differ:\n" + "\n".join(differences[:20]))


if __name__ == "__main__":
    main()
