"""Reproduces docs/research/which-loss.md: five comparisons, then their tables in Markdown and one picture.

    python scripts/which_loss.py --data DIR [--cifar DIR] [--sets cooking dirichlet] [--output-dir outputs/which-loss]

`--data` holds the folders cooking and wordnet-hypernym. Running it again resumes, or just redraws.
"""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from topk_train.reports.comparison.plot import draw_intervals, style

Row = dict[str, Any]

# The label vectors start near 0, so the rate alone sets the scale of the scores.
PROBE = (
    "experiment=lk_cifar_probe losses=[lk,lk_smooth,cross_entropy] data.batch_size=512 trainer.max_epochs=3 "
    "search.scale=null trials=5"
)
SETS = {
    "cifar": ("CIFAR-100", PROBE),
    "cifar-noisy": ("CIFAR-100, 40% noise", f"{PROBE} data.label_noise=0.4"),
    "wordnet-hypernym": (
        "wordnet-hypernym",
        "data=files losses=[lk,lk_ranked,cross_entropy] model.dim=128 trainer.max_epochs=2 "
        "trainer.check_val_every_n_epoch=2 model.dropout=0.3 optim.tables.feature_lr_ratio=2.0 trials=3 "
        "head.probes=8 head.max_probes=16 head.min_support_found=0.5 head.max_candidates=32 "
        "data.batch_size=512 optim.tables.damping=0",
    ),
    "cooking": ("cooking", "data=files losses=[lk_ranked,cross_entropy] model.dim=256 data.batch_size=128 trials=3"),
    "dirichlet": (
        "Dirichlet",
        "experiment=lk_dirichlet losses=[lk,lk_smooth,lk_sparse,l4,cross_entropy] data.train_rows=100000 "
        "trainer.max_epochs=4 trainer.check_val_every_n_epoch=4 +per_loss.lk_smooth.loss.smoothing=0.1 trials=6",
    ),
}
FILES = {"wordnet-hypernym": ("train.jsonl.gz", "test.jsonl.gz"), "cooking": ("cooking.train", "cooking.valid")}
# Where these searches start, in place of the defaults: optim.tables.lr and head.init_norm.
STARTS = {
    "wordnet-hypernym": {("lk", "lk_ranked"): (0.4 / 128**0.5, 0.5), ("cross_entropy",): (1 / 128**0.5, 1.25)},
    "dirichlet": {("lk", "lk_smooth", "lk_sparse", "l4"): (0.03, 0.3), ("cross_entropy",): (0.15, 3.0)},
}
SHARES = ("mean", "difference", "validation", "p@1")


def compare(name: str, options: argparse.Namespace) -> None:
    overrides = [*SETS[name][1].split(), "seeds=3", f"output_dir={options.output_dir / name}"]
    for losses, (rate, norm) in STARTS.get(name, {}).items():
        for loss in losses:
            overrides += [f"+per_loss.{loss}.optim.tables.lr={rate}", f"+per_loss.{loss}.head.init_norm={norm}"]
    if name in FILES:
        train, test = (options.data / name / file for file in FILES[name])
        overrides += [f"data.train={train}", f"data.test={test}"]
    elif name.startswith("cifar") and options.cifar:
        overrides.append(f"data.root={options.cifar}")
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "topk_train", "compare", *overrides]
    if code := subprocess.run(command, stdout=sys.stderr, env=one_thread).returncode:
        sys.exit(code)


def read_results(folder: Path) -> list[Row]:
    """With every share in percentage points."""
    with (folder / "results.csv").open(newline="") as file:
        rows: list[Row] = list(csv.DictReader(file))
    for row in rows:
        row |= {key: 100 * float(cell) if cell else None for key, cell in row.items() if key.startswith(SHARES)}
    return rows


def is_regret(rows: list[Row]) -> bool:
    return rows[0]["metric"].endswith("regret")


def chosen(rows: list[Row]) -> Row:
    """The member of the Lk family with the best mean on validation rows."""
    family = [row for row in rows if row["loss"].startswith("lk")]
    return (min if is_regret(rows) else max)(family, key=lambda row: row["validation"])


def markdown(title: str, rows: list[Row]) -> str:
    digits = 3 if is_regret(rows) else 2

    def interval(row: Row, name: str, sign: str = "") -> str:
        if row[name] is None:
            return ""
        return f"{row[name]:{sign}.{digits}f} ± {row[f'{name}_high'] - row[name]:.{digits}f}"

    lines = [
        f"| {title} | Validation | Test | Minus cross-entropy | P@1 | CPU s | Not bracketed |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        name = style(row["loss"])[0]
        cells = [
            f"**{name}**" if row is chosen(rows) else name,
            f"{row['validation']:.{digits}f}",
            interval(row, "mean"),
            interval(row, "difference", "+"),
            f"{row['p@1']:.1f}",
            f"{float(row['cpu_seconds']):.1f}",
            row["at_edge"].replace(" ", ", "),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(path: Path, results: dict[str, list[Row]]) -> None:
    figure = Figure(figsize=(7.5, 0.6 + 1.3 * len(results)), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True):
        draw_intervals(axes, [row for row in rows if row["loss"] != row["baseline"]], "difference")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.locator_params(axis="x", nbins=7)
        axes.set_title(f"{title}: {'top-3 regret' if is_regret(rows) else 'recall@5'}", fontsize=10, loc="left")
        if is_regret(rows):
            axes.invert_xaxis()
    figure.supxlabel("Points of difference from tuned cross-entropy, with 95% intervals; right is better", fontsize=10)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=os.environ.get("TOPK_TEST_DATA"), help="default: $TOPK_TEST_DATA")
    parser.add_argument("--cifar", help="data.root of CIFAR-100; default: download it")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output-dir", type=Path, default=Path("outputs/which-loss"))
    options = parser.parse_args()
    if options.data is None and FILES.keys() & set(options.sets):
        parser.error(f"{' and '.join(FILES)} need --data; or choose other --sets")

    results = {}
    for name in options.sets:
        compare(name, options)
        results[SETS[name][0]] = read_results(options.output_dir / name)
    print("\n\n".join(markdown(title, rows) for title, rows in results.items()))
    draw(options.output_dir / "which_loss.png", results)


if __name__ == "__main__":
    main()
