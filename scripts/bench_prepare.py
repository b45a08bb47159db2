"""Peak memory of `prepare` as a text file grows, and a run on a file that is larger than its memory cap. Linux only.

    python scripts/bench_prepare.py                # 46 MB and 460 MB
    python scripts/bench_prepare.py --large 5000   # 5 GB under a cap of 3 GiB; needs 25 GB of disk

The rows are generated, and sorted by label, which is the worst order for a shuffle. Words follow Zipf's law, so that
new ones keep coming. The cap is RLIMIT_DATA: it counts all private writable memory, touched or not, and no mapped file.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

LABELS, PHRASES, WORDS_PER_PHRASE = 2000, 2**18, 10
LETTERS = str.maketrans("0123456789abcdef", "etaoinsrhldcumfp")


def spell(numbers: np.ndarray) -> list[str]:
    """A word for each number. Lower numbers, which are commoner, get shorter words."""
    return " ".join(map("{:x}".format, (numbers * 4099).tolist())).translate(LETTERS).split()


def write_rows(path: Path, megabytes: int, words: int) -> None:
    """JSON Lines of about `words` words a row: phrases from a stock, one freshly drawn, and a word of the label."""
    rng = np.random.default_rng(0)

    def new_phrases(count: int) -> list[str]:
        drawn = iter(spell(rng.zipf(1.3, count * WORDS_PER_PHRASE) % 2**32))
        return list(map(" ".join, zip(*[drawn] * WORDS_PER_PHRASE, strict=True)))

    stock, label_words = np.array(new_phrases(PHRASES), object), spell(np.arange(LABELS) + 5000)
    with path.open("w") as file:
        while (label := file.tell() * LABELS // (megabytes * 10**6)) < LABELS:
            rows = max(1, megabytes * 10**6 // LABELS // (words * 6) // 4)
            picks = stock[rng.integers(PHRASES, size=(rows, words // WORDS_PER_PHRASE - 1))].tolist()
            for phrases, fresh in zip(picks, new_phrases(rows), strict=True):
                text = f"{label_words[label]} {fresh} {' '.join(phrases)}"
                file.write(f'{{"text": "{text}", "labels": ["topic {label}", "area {label // 50}"]}}\n')


def measure(name: str, arguments: list[str], folder: Path, cap_gib: float | None = None) -> float:
    """Run a command, print what it took, and return its peak resident memory in MiB."""

    def set_cap() -> None:
        if cap_gib is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (int(cap_gib * 2**30),) * 2)

    log, started, anonymous = folder / "log.txt", time.perf_counter(), 0
    with log.open("w") as output:
        environment = os.environ | {"TOPK_TRAIN_DATA": str(folder / "data")}
        command = [sys.executable, "-m", "topk_train", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, preexec_fn=set_cap)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            anonymous = max([anonymous, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.05)
    _, status, usage = ended
    if status:
        sys.exit(f"{name} failed:\n{log.read_text()[-4000:]}")
    print(
        f"{name:22} peak resident {usage.ru_maxrss / 1024:6,.0f} MiB, anonymous {anonymous / 1024:6,.0f} MiB; "
        f"{time.perf_counter() - started:4.0f} s, CPU {usage.ru_utime + usage.ru_stime:4.0f} s",
        flush=True,
    )
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("options", nargs="*", help="further settings, such as data.max_features=100000")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[46, 460])
    parser.add_argument("--words", type=int, default=200, help="of a row; at least 10")
    parser.add_argument("--large", type=int, metavar="MEGABYTES", help="prepare and train on one file under the cap")
    parser.add_argument("--cap", type=float, default=3.0, metavar="GIB")
    parser.add_argument("--steps", type=int, default=500, help="of training, with --large")
    parser.add_argument("--folder", help="for the files; by default the system's temporary folder")
    arguments = parser.parse_args()

    peaks = []
    for megabytes in [arguments.large] if arguments.large else arguments.megabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder, cap = Path(name), arguments.cap if arguments.large else None
            write_rows(folder / "rows.jsonl", megabytes, arguments.words)
            data = ["data=files", f"data.train={folder / 'rows.jsonl'}", *arguments.options]
            peaks.append(measure(f"prepare {megabytes:,} MB", ["prepare", *data], folder, cap))
            if arguments.large:
                run = [*data, f"trainer.max_steps={arguments.steps}", f"output_dir={folder / 'run'}"]
                measure(f"train {arguments.steps} steps", run, folder, cap)
                metrics = json.loads((folder / "run" / "metrics.json").read_text())
                print({key: round(value, 3) for key, value in metrics.items() if key.endswith(("p@1", "r@5"))})
    if len(peaks) > 1:
        print(f"The peak grows by {peaks[-1] / peaks[0] - 1:.0%}.")


if __name__ == "__main__":
    main()
