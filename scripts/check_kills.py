"""Kills training at random moments, resumes it each time, and compares the end with an unbroken run, bit for bit.

    python scripts/check_kills.py [--kills 30] [--ranks 1 2] [--seed 0] [key=value ...]

The kills are shared among the rank counts. They alternate between SIGKILL and SIGTERM, half of them aim at a save, and
with several ranks they hit the launcher or one rank.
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
from pathlib import Path

SAVE_EVERY = 5
STEPS_PER_KILL = 40
TIMEOUT_SECONDS = 600
# Everything that a checkpoint must keep is in use: dropout, both optimisers, and the shortlist's routing.
SETTINGS = [
    "data=synthetic", "data.num_labels=3001", "data.train_rows=3000", "data.val_rows=100", "data.test_rows=100",
    "data.dim=16", "data.batch_size=64", "model=mlp", "model.width=32", "model.dropout=0.1", "loss=lk",
    "head=shortlist", "head.recluster_every=23", "head.refresh_every=6", "head.audit_every=11", "strategy=sharded",
    "trainer.max_epochs=1000", "trainer.check_val_every_n_epoch=1.5", "checkpoint.patience=null", "resume=auto",
    "device=cpu",
]  # fmt: skip


def saved_step(folder: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")), default=0)


def is_saving(folder: Path) -> bool:
    return any(folder.glob(f"checkpoints/.step-{'[0-9]' * 9}.topk_train-draft"))


def start(folder: Path, overrides: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "topk_train", *SETTINGS, *overrides, f"output_dir={folder}"]
    with folder.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})


def failure(folder: Path, what: str) -> SystemExit:
    return SystemExit(f"FAILED: {what}\n{folder.with_suffix('.log').read_text()}")


def wait_until(is_time: Callable[[], bool], job: subprocess.Popen, folder: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_time():
        if job.poll() is not None or time.monotonic() > deadline:
            job.kill()
            raise failure(folder, "the run ended or hung before its kill")
        time.sleep(0.001)


def kill_once(folder: Path, overrides: list[str], number: int, moment: str, chance: random.Random) -> str:
    before, job = saved_step(folder), start(folder, [*overrides, f"checkpoint.every_n_steps={SAVE_EVERY}"])
    if moment == "start":
        time.sleep(chance.uniform(0.2, 3))
    else:
        step = before + chance.randrange(1, STEPS_PER_KILL // 2)
        wait_until(lambda: saved_step(folder) >= step, job, folder)
        if moment == "save":
            wait_until(lambda: is_saving(folder), job, folder)
        else:
            time.sleep(chance.uniform(0, 0.03))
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


def finish(folder: Path, overrides: list[str]) -> dict[str, object]:
    """Every tensor of the last and the best checkpoint and of the model, and the metrics that are not times."""
    from safetensors.numpy import load_file

    if start(folder, overrides).wait(TIMEOUT_SECONDS):
        raise failure(folder, "the run did not finish")
    metrics = json.loads((folder / "metrics.json").read_text())
    return {key: value for key, value in metrics.items() if not key.endswith(("seconds", "_ms"))} | {
        f"{path.relative_to(folder)}:{name}": array.tobytes()
        for path in folder.rglob("*.safetensors")
        for name, array in load_file(path).items()
    }


def check(ranks: int, kills: int, overrides: list[str], chance: random.Random, root: Path) -> None:
    overrides = [f"trainer.devices={ranks}", f"trainer.max_steps={STEPS_PER_KILL * (kills + 1)}", *overrides]
    moments = ["save", "step", "step", "save"] * 2 + ["start"]
    plan = zip(range(kills), itertools.cycle([signal.SIGKILL, signal.SIGTERM]), itertools.cycle(moments), strict=False)
    for index, number, moment in plan:
        outcome = kill_once(root / f"broken{ranks}", overrides, number, moment, chance)
        print(f"{ranks} rank(s), kill {index + 1:2}: {outcome}", flush=True)
    broken, unbroken = (finish(root / f"{name}{ranks}", overrides) for name in ("broken", "unbroken"))
    if differing := sorted(key for key in broken | unbroken if broken.get(key) != unbroken.get(key)):
        raise SystemExit(f"FAILED: on {ranks} rank(s), these differ from the unbroken run: {', '.join(differing)}")
    print(f"{ranks} rank(s): after {kills} kills, all {len(broken)} tensors and metrics equal the unbroken run's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments, overrides = parser.parse_known_args()
    chance = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as root:
        for ranks in arguments.ranks:
            check(ranks, -(-arguments.kills // len(arguments.ranks)), overrides, chance, Path(root))


if __name__ == "__main__":
    main()
