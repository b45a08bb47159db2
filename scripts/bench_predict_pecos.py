"""PECOS's side of bench_predict.py, which runs it in the peers' environment.

Each line of input lists some rows, and is answered with the seconds that each row's prediction took.
"""

import json
import sys
import time
from pathlib import Path

import scipy.sparse
from pecos.xmc import Indexer, LabelEmbeddingFactory
from pecos.xmc.xlinear.model import XLinearModel


def train(folder: Path, model_dir: str) -> None:
    features, labels = (scipy.sparse.load_npz(folder / name) for name in ("X.npz", "Y.npz"))
    tree = Indexer.gen(LabelEmbeddingFactory.create(labels, features, method="pifa", threads=1), threads=1)
    XLinearModel.train(features, labels, C=tree, threads=1).save(model_dir)


def main() -> None:
    folder, model_dir, k = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    if not Path(model_dir).exists():
        train(folder, model_dir)
    model = XLinearModel.load(model_dir, is_predict_only=True)
    queries = list(scipy.sparse.load_npz(folder / "queries.npz"))
    for line in sys.stdin:
        seconds = []
        for row in json.loads(line):
            start = time.perf_counter()
            model.predict(queries[row], only_topk=k, threads=1)
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
