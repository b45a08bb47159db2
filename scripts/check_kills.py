"""Kills training at random moments, resumes it each time, and compares the end with an unbroken run, bit for bit.

    python scripts/check_kills.py [--kills 30] [--ranks 1 2] [--seed 0] [--cold] [key=value ...]

The kills are shared among the rank counts. They alternate between SIGKILL and SIGTERM, half of them aim at a save, and
with several ranks they hit the launcher or one rank. Every process is a fork of this one, which has made a short run
first, so that a kill does not cost an import of torch. `--cold` starts a new Python each time.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from warm_processes import Fork, start_warm, warm_up

SAVE_EVERY = 3
STEPS_PER_KILL = 14
TIMEOUT_SECONDS = 600
# Everything that a checkpoint must keep is in use: dropout, both optimisers, and the shortlist's routing.
SETTINGS = [
    "data=synthetic", "data.num_labels=1001", "data.train_rows=2000", "data.val_rows=100", "data.test_rows=100",
    "data.dim=16", "data.batch_size=64", "model=mlp", "model.width=32", "model.dropout=0.1", "loss=lk",
    "head=shortlist", "head.recluster_every=23", "head.refresh_every=6", "head.audit_every=11", "strategy=sharded",
    "trainer.max_epochs=1000", "trainer.check_val_every_n_epoch=1.5", "checkpoint.patience=null", "resume=auto",
    "head.cluster_size=32", "head.probes=4", "device=cpu",
]  # fmt: skip


def saved_step(folder: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")), default=0)


def is_saving(folder: Path) -> bool:
    return any(folder.glob(f"checkpoints/.step-{'[0-9]' * 9}.topk_train-draft"))


@dataclass
class Command:
    """The train command, with the time that it last took to reach the moment of a kill."""

    overrides: list[str]
    is_cold: bool
    seconds_to_kill: float = 1

    def start(self, folder: Path, *more: str) -> subprocess.Popen | Fork:
        arguments, log = [*SETTINGS, *self.overrides, *more, f"output_dir={folder}"], folder.with_suffix(".log")
        if not self.is_cold:
            return start_warm(arguments, log)
        with log.open("w") as file:
            return subprocess.Popen([sys.executable, "-m", "topk_train", *arguments], stdout=file, stderr=file)


def failure(folder: Path, what: str) -> SystemExit:
    return SystemExit(f"FAILED: {what}\n{folder.with_suffix('.log').read_text()}")


def wait_until(is_time: Callable[[], bool], job: subprocess.Popen | Fork, folder: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_time():
        if job.poll() is not None or time.monotonic() > deadline:
            job.kill()
            raise failure(folder, "the run ended or hung before its kill")
        time.sleep(0.004)


def kill_once(folder: Path, command: Command, number: int, moment: str, chance: random.Random) -> str:
    before, began = saved_step(folder), time.monotonic()
    job = command.start(folder, f"checkpoint.every_n_steps={SAVE_EVERY}")
    if moment == "start":
        time.sleep(chance.uniform(0.1, 0.8) * command.seconds_to_kill)
    else:
        step = before + chance.randrange(1, STEPS_PER_KILL // 2)
        wait_until(lambda: saved_step(folder) >= step, job, folder)
        if moment == "save":
            wait_until(lambda: is_saving(folder), job, folder)
        else:
            time.sleep(chance.uniform(0, 0.03))
        command.seconds_to_kill = time.monotonic() - began
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children")
    victim = chance.choice([job.pid, *map(int, children.read_text().split() if children.exists() else [])])
    was_saving = is_saving(folder)
    os.kill(victim, number)
    code = job.wait(TIMEOUT_SECONDS)
    is_graceful = number == signal.SIGTERM and moment != "start"
    output = folder.with_suffix(".log").read_text()
    if code == 0 or "Traceback" in output or (is_graceful and (code != 143 or "saved step" not in output)):
        raise failure(folder, f"exit code {code} after {signal.Signals(number).name}")
    return (
        f"{signal.Signals(number).name} to {'the command' if victim == job.pid else 'one rank':11} "
        f"{'in a save' if was_saving else 'at the start' if moment == 'start' else 'in training':12} "
        f"exit {code:4}, last checkpoint at step {saved_step(folder)}"
    )


def finish(folder: Path, command: Command) -> dict[str, object]:
    """Every tensor of the last and the best checkpoint and of the model, and the metrics that are not times."""
    from safetensors.numpy import load_file

    if command.start(folder).wait(TIMEOUT_SECONDS):
        raise failure(folder, "the run did not finish")
    if litter := [path.name for path in folder.rglob(".*")]:
        raise failure(folder, f"the finished run has left {', '.join(litter)}")
    metrics = json.loads((folder / "metrics.json").read_text())
    return {key: value for key, value in metrics.items() if not key.endswith(("seconds", "_ms"))} | {
        f"{path.relative_to(folder)}:{name}": array.tobytes()
        for path in folder.rglob("*.safetensors")
        for name, array in load_file(path).items()
    }


def check(ranks: int, kills: int, command: Command, chance: random.Random, root: Path) -> None:
    moments = ["save", "step", "step", "save"] * 2 + ["start"]
    plan = zip(range(kills), itertools.cycle([signal.SIGKILL, signal.SIGTERM]), itertools.cycle(moments), strict=False)
    for index, number, moment in plan:
        outcome = kill_once(root / f"broken{ranks}", command, number, moment, chance)
        print(f"{ranks} rank(s), kill {index + 1:2}: {outcome}", flush=True)
    broken, unbroken = (finish(root / f"{name}{ranks}", command) for name in ("broken", "unbroken"))
    if differing := sorted(key for key in broken | unbroken if broken.get(key) != unbroken.get(key)):
        raise SystemExit(f"FAILED: on {ranks} rank(s), these differ from the unbroken run: {', '.join(differing)}")
    print(f"{ranks} rank(s): after {kills} kills, all {len(broken)} tensors and metrics equal the unbroken run's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold", action="store_true")
    arguments, overrides = parser.parse_known_args()
    chance, kills = random.Random(arguments.seed), -(-arguments.kills // len(arguments.ranks))
    # OpenMP's pool of threads does not survive a fork, and numba's own does.
    os.environ.update(OMP_NUM_THREADS="1", NUMBA_THREADING_LAYER="workqueue")
    with tempfile.TemporaryDirectory() as root:
        if not arguments.cold:
            warm_up([*SETTINGS, *overrides, "trainer.max_steps=12", f"output_dir={root}/warm-up"])
        for ranks in arguments.ranks:
            size = [f"trainer.devices={ranks}", f"trainer.max_steps={STEPS_PER_KILL * (kills + 4)}"]
            check(ranks, kills, Command([*size, *overrides], arguments.cold), chance, Path(root))


if __name__ == "__main__":
    main()
