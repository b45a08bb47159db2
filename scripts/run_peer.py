"""Trains one peer with its default settings and saves its top 5 for each test row. Runs in the peers' environment.

usage: run_peer.py omikuji|bonsai|pecos|napkinxc|linearsvc TRAIN TEST OUTPUT.npz THREADS
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

K = 5


def read(path: str) -> tuple[Any, Any]:
    with open(path) as lines:
        rows, features, labels = map(int, next(lines).split())
        x_ids, x_values, x_offsets, y_ids, y_offsets = [], [], [0], [], [0]
        for line in lines:
            head, _, tail = line.rstrip("\n").partition(" ")
            y_ids += map(int, filter(None, head.split(",")))
            pairs = tail.replace(":", " ").split()
            x_ids += map(int, pairs[::2])
            x_values += map(float, pairs[1::2])
            x_offsets.append(len(x_ids))
            y_offsets.append(len(y_ids))
    x = sparse.csr_matrix((x_values, x_ids, x_offsets), (rows, features), np.float32)
    return x.sorted_indices(), sparse.csr_matrix((np.ones(len(y_ids)), y_ids, y_offsets), (rows, labels), np.float32)


def omikuji(train: str, test: Any, threads: int, **changes: Any) -> tuple[float, Sequence[Sequence[int]]]:
    """Its clock includes reading the file, which it offers no way to leave out."""
    import omikuji

    settings = omikuji.Model.default_hyper_param()
    for name, value in changes.items():
        setattr(settings, name, value)
    start = time.perf_counter()
    model = omikuji.Model.train_on_data(train, settings, n_threads=threads)
    seconds = time.perf_counter() - start
    model.densify_weights(0.05)
    pairs = (list(zip(row.indices.tolist(), row.data.tolist(), strict=True)) for row in test)
    return seconds, [[label for label, _ in model.predict(row, top_k=K)] for row in pairs]


def pecos(train: str, test: Any, threads: int) -> tuple[float, Sequence[Sequence[int]]]:
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel
    from sklearn.preprocessing import normalize

    x, y = read(train)
    x = normalize(x)
    start = time.perf_counter()
    tree = Indexer.gen(LabelEmbeddingFactory.create(y, x, method="pifa", threads=threads), threads=threads)
    model = XLinearModel.train(x, y, C=tree, threads=threads)
    seconds = time.perf_counter() - start
    scores = model.predict(normalize(test), only_topk=K, threads=threads)
    return seconds, [row.indices[np.argsort(-row.data)] for row in scores]


def napkinxc(train: str, test: Any, threads: int) -> tuple[float, Sequence[Sequence[int]]]:
    from napkinxc.models import PLT

    x, y = read(train)
    with tempfile.TemporaryDirectory() as folder:
        model = PLT(folder, threads=threads)
        start = time.perf_counter()
        model.fit(x, y)
        return time.perf_counter() - start, model.predict(test, top_k=K)


def linearsvc(train: str, test: Any, threads: int) -> tuple[float, Sequence[Sequence[int]]]:
    """One classifier for each label, so it suits a few thousand labels at most."""
    from sklearn.svm import LinearSVC

    x, y = read(train)
    y, scores, seconds = y.tocsc(), np.full((test.shape[0], y.shape[1]), -np.inf, np.float32), 0.0
    for label in np.flatnonzero(y.getnnz(axis=0)):
        start = time.perf_counter()
        model = LinearSVC(random_state=0).fit(x, y[:, label].toarray().ravel())
        seconds += time.perf_counter() - start
        scores[:, label] = model.decision_function(test)
    return seconds, np.argsort(-scores, axis=1)[:, :K].tolist()


def main() -> None:
    peer, train, test, output, threads = sys.argv[1:]
    bonsai = partial(omikuji, cluster_k=100, cluster_balanced=False, max_depth=3)
    trainer = {"omikuji": omikuji, "bonsai": bonsai, "pecos": pecos, "napkinxc": napkinxc, "linearsvc": linearsvc}[peer]
    seconds, rankings = trainer(train, read(test)[0], int(threads))
    np.savez(output, seconds=seconds, ids=[[*ranking, *[-1] * (K - len(ranking))] for ranking in rankings])


if __name__ == "__main__":
    main()
