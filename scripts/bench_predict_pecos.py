"""PECOS's side of bench_predict.py, which runs it in the peers' environment.

usage: bench_predict_pecos.py TRAIN

Each line of input is a JSON list of texts. It is answered with the seconds that each took, from the text to its labels.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from run_peer import train


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _, answer, labels = train("pecos", sys.argv[1], Path(folder), threads=1)
        for line in sys.stdin:
            seconds = []
            for text in json.loads(line):
                start = time.perf_counter()
                [labels[label] for label in answer([text])[0]]
                seconds.append(time.perf_counter() - start)
            print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
