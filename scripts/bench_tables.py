"""Compares how fast, and in how much memory, two checkouts read text files.

    python scripts/bench_tables.py OTHER_CHECKOUT [--megabytes 20 100]

Each file is read once by each checkout, in a process of its own, with `read_chunks`. Times are CPU seconds after the
imports, and include every pass over the file. Files beyond `KEPT_BYTES` are parsed twice, so try sizes on both sides.
"""

import argparse
import csv
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

READ = """
import resource, sys, time
import pyarrow.csv, pyarrow.json
from topk_train.data.reading import read_chunks
start = time.process_time()
rows = sum(map(len, read_chunks(sys.argv[1])))
print(rows, time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def samples(words_per_row: int) -> dict[str, tuple[str, str, str]]:
    """For each format, a start, about a megabyte of rows that may be repeated, and an end."""
    rng = random.Random(0)
    words = [f"word{number}{rng.choice(['', '', '', ',', 'é'])}" for number in range(5000)]
    rows = [
        (" ".join(rng.choices(words, k=words_per_row)), [f"tag{rng.randrange(9999)}" for _ in range(3)])
        for _ in range(100_000 // (words_per_row + 3))
    ]
    csv.writer(table := io.StringIO(), lineterminator="\n").writerows((text, "|".join(tags)) for text, tags in rows)
    records = [json.dumps({"text": text, "labels": tags}, ensure_ascii=False) for text, tags in rows]
    return {
        "csv": ("text,labels\n", table.getvalue(), ""),
        "tsv": ("text\tlabels\n", "".join(f"{text}\t{','.join(tags)}\n" for text, tags in rows), ""),
        "jsonl": ("", "\n".join(records) + "\n", ""),
        "json": ("[", ",\n".join(records) + ",\n", records[0] + "]"),
        "fasttext": ("", "".join(f"__label__{' __label__'.join(tags)} {text}\n" for text, tags in rows), ""),
    }


def measure(checkout: Path, path: Path) -> list[float]:
    """Rows, CPU seconds and peak MiB."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.check_output([sys.executable, "-c", READ, path], cwd=checkout, env=environment)
    return list(map(float, output.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 100])
    parser.add_argument("--formats", nargs="+", default=["csv", "tsv", "jsonl", "json", "fasttext"])
    arguments = parser.parse_args()

    print("| format | words a row | MB | here, s | other, s | speed-up | here, MiB | other, MiB |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for words in (10, 500):
            for name, (start, body, end) in samples(words).items():
                for size in arguments.megabytes if name in arguments.formats else ():
                    with (path := Path(folder, "rows")).open("w", encoding="utf-8") as file:
                        file.writelines([start, *[body] * round(size * 1e6 / len(body)), end])
                    here, other = measure(Path(__file__).parents[1], path), measure(arguments.other.resolve(), path)
                    assert here[0] == other[0], "the checkouts read different numbers of rows"
                    times = f"{here[1]:.2f} | {other[1]:.2f} | {other[1] / here[1]:.1f}×"
                    print(f"| {name} | {words} | {size} | {times} | {here[2]:.0f} | {other[2]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
