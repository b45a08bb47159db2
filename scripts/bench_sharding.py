"""Times training steps on one and on two sharded one-thread ranks, and counts each rank's memory and traffic.

    python scripts/bench_sharding.py [--labels 1000000] [--steps 8] [--rounds 5] [key=value ...]

The label vectors start at random and long, so that a row's gradient touches few labels, as in a trained model.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from topk_train.parallel.launcher import launch, receive_task

DIM, BATCH, WARM_UP_STEPS = 128, 256, 2
SETTINGS = [
    "data=synthetic", f"data.dim={DIM}", f"data.batch_size={BATCH}", "data.train_rows=20000", "data.val_rows=1",
    "data.test_rows=1", "model=linear", "model.bias=false", "loss=lk", "head=fused", "head.init=random",
    "head.init_norm=5.0", "strategy=sharded", "optim.tables.name=adagrad", "trainer.max_epochs=100",
    "trainer.check_val_every_n_epoch=100", "trainer.threads=1", "device=cpu",
]  # fmt: skip
LARGE_LABELS, LARGE_RANKS, LARGE_BATCH = 100_000_000, 64, 4096


def probe(steps: int, report: str) -> Any:
    """A callback that writes this rank's figures after `steps` timed steps, and ends the run there."""
    import pytorch_lightning as pl

    ticks: list[tuple[float, int]] = []

    def note(_trainer: Any, module: Any, *_: Any) -> None:
        ticks.append((time.perf_counter(), module.ranks.bytes_sent))
        if len(ticks) < WARM_UP_STEPS + steps:
            return
        timed, table = ticks[WARM_UP_STEPS - 1 :], module.head.table
        figures = {
            "seconds": statistics.median(after[0] - before[0] for before, after in itertools.pairwise(timed)),
            "bytes": (timed[-1][1] - timed[0][1]) / steps,
            "head": sum(item.nbytes for item in [table.weight, *module.optimizer.table_state[table].values()]),
            "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
            "support": float(module.ranks.sum(module.outcome.support().sum())) / len(module.outcome.loss),
        }
        Path(report, f"{module.ranks.rank}.json").write_text(json.dumps(figures))
        os._exit(0)

    return pl.callbacks.LambdaCallback(on_train_batch_end=note)


def run_rank() -> None:
    from topk_train.cli.main import CONF
    from topk_train.cli.start_up import import_lightning

    overrides = json.loads(receive_task())
    import_lightning()
    from hydra import compose, initialize_config_dir

    from topk_train.cli.settings import typed_config
    from topk_train.training.fit import fit

    with initialize_config_dir(str(CONF), version_base="1.3"):
        fit(typed_config(compose("config", overrides)))


def measure(labels: int, ranks: int, steps: int, overrides: list[str]) -> dict[str, float]:
    """The largest of each figure over the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        job = [f"data.num_labels={labels}", f"trainer.devices={ranks}", f"output_dir='{folder}/run'"]
        callback = f"+callbacks.probe={{_target_: __main__.probe, steps: {steps}, report: '{folder}'}}"
        launch([sys.executable, __file__, "--rank"], ranks, json.dumps([*SETTINGS, *job, callback, *overrides]))
        reports = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]
    row = {name: max(report[name] for report in reports) for name in reports[0]}
    print(
        f"| {labels:,} | {ranks} | {row['seconds']:.3f} | {row['head'] / 1e6:,.0f} | {row['peak'] / 1e6:,.0f} "
        f"| {row['bytes']:,.0f} | {row['support']:.1f} |",
        flush=True,
    )
    return row


def estimate(measured: dict[str, float], labels: int) -> None:
    """Scales the two-rank figures, where a rank hands over the embeddings of half the batch.

    The measured encoder has no weights. One that has adds an all-reduce of the embeddings' gradients, counted here.
    """
    row_bytes = 4 * DIM
    other = measured["bytes"] / BATCH - row_bytes / 2
    payload = LARGE_BATCH * (row_bytes * (1 + 1 / LARGE_RANKS) + other)
    # A ring all-reduce sends twice its payload, and a ring all-gather its payload once for every other rank.
    least = LARGE_BATCH * (3 * row_bytes + 2 * other)
    most = LARGE_BATCH * (3 * row_bytes + (LARGE_RANKS - 1) * other)
    share = LARGE_LABELS / LARGE_RANKS
    print(
        f"\nEstimate for {LARGE_LABELS:,} labels on {LARGE_RANKS} ranks at batch {LARGE_BATCH}, for each rank:\n"
        f"  head and optimiser state: {measured['head'] / (labels / 2) * share / 1e9:.2f} GB\n"
        f"  scoring: {2 * LARGE_BATCH * share * DIM / 1e12:.2f} TFLOP a step\n"
        f"  handed to collectives: {payload / 1e6:.1f} MB a step ({other:.0f} bytes a row are not embeddings)\n"
        f"  on the wire, in a ring: {least / 1e6:.0f} to {most / 1e6:.0f} MB a step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--labels", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5, help="one and two ranks take turns this often")
    arguments, overrides = parser.parse_known_args()
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    print("| Labels | Ranks | Seconds a step | Head, MB a rank | Peak, MB a rank | Bytes a rank and step | Support |")
    print("|---" * 7 + "|")
    measure(arguments.labels // 10, 2, arguments.steps, overrides)
    ratios = []
    for _ in range(arguments.rounds):
        one, two = (measure(arguments.labels, ranks, arguments.steps, overrides) for ranks in (1, 2))
        ratios.append(one["seconds"] / two["seconds"])
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"\nTwo ranks are {statistics.median(ratios):.2f} times as fast as one (the rounds: {spread}).")
    estimate(two, arguments.labels)


if __name__ == "__main__":
    run_rank() if sys.argv[1:] == ["--rank"] else main()
