"""A peer's whole job, as its users write it: read raw files, make features, train, save, and answer the test rows.

It runs in the peers' environment, with their default settings. Text becomes scikit-learn's TF-IDF of words; a peer
named as in `pecos+pieces` also gets the character 5-grams of words. The answers and the true labels go to
FOLDER/answers.npz.

usage: run_peer.py omikuji|bonsai|pecos|napkinxc|linearsvc[+pieces] TRAIN TEST FOLDER THREADS
"""

import gzip
import io
import json
import lzma
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer, Normalizer

K = 5
PREFIX = "__label__"
Ranker = Callable[[Any], Sequence[Sequence[int]]]  # From a matrix of features to each row's best labels.


def read(path: str) -> tuple[Any, list[Any]]:
    """The texts or the sparse features of a file, and each row's labels."""
    with {".gz": gzip.open, ".xz": lzma.open}.get(Path(path).suffix, open)(path, "rt", encoding="utf-8") as file:
        lines = list(file)
    if ".jsonl" in path:
        rows = list(map(json.loads, lines))
        return [row["text"] for row in rows], [row["labels"] for row in rows]
    if lines[0].startswith(PREFIX):
        rows = [line.split() for line in lines]
        texts = [" ".join(word for word in row if not word.startswith(PREFIX)) for row in rows]
        return texts, [[word for word in row if word.startswith(PREFIX)] for row in rows]
    from sklearn.datasets import load_svmlight_file

    body = "".join(lines[".xmc" in path :])
    return load_svmlight_file(io.BytesIO(body.encode()), dtype=np.float32, multilabel=True, zero_based=True)


def vectorizer_for(inputs: Any, with_pieces: bool = False) -> Any:
    if sparse.issparse(inputs):
        return Normalizer()
    words = TfidfVectorizer(sublinear_tf=True, dtype=np.float32)
    pieces = TfidfVectorizer(sublinear_tf=True, dtype=np.float32, analyzer="char_wb", ngram_range=(5, 5), min_df=2)
    return make_pipeline(make_union(words, pieces), Normalizer()) if with_pieces else words


def omikuji(x: Any, y: Any, folder: Path, threads: int, **changes: Any) -> tuple[float, Ranker]:
    """It trains only from a file. Its clock includes reading that, and not writing it."""
    import omikuji
    from sklearn.datasets import dump_svmlight_file

    with (folder / "train.txt").open("wb") as file:
        file.write(f"{x.shape[0]} {x.shape[1]} {y.shape[1]}\n".encode())
        dump_svmlight_file(x, y, file, multilabel=True)
    settings = omikuji.Model.default_hyper_param()
    for name, value in changes.items():
        setattr(settings, name, value)
    start = time.perf_counter()
    model = omikuji.Model.train_on_data(str(folder / "train.txt"), settings, n_threads=threads)
    seconds = time.perf_counter() - start
    model.save(str(folder / "model"))
    model.densify_weights(0.05, n_threads=threads)
    model.init_prediction_thread_pool(threads)

    def rank(test: Any) -> list[list[int]]:
        ids, values, spans = test.indices.tolist(), test.data.tolist(), zip(test.indptr, test.indptr[1:], strict=False)
        rows = (list(zip(ids[start:stop], values[start:stop], strict=True)) for start, stop in spans)
        return [[label for label, _ in model.predict(row, top_k=K)] for row in rows]

    return seconds, rank


def pecos(x: Any, y: Any, folder: Path, threads: int) -> tuple[float, Ranker]:
    """It answers in its predict-only mode, which is by far its faster one."""
    from pecos.xmc import Indexer, LabelEmbeddingFactory
    from pecos.xmc.xlinear.model import XLinearModel

    start = time.perf_counter()
    tree = Indexer.gen(LabelEmbeddingFactory.create(y, x, method="pifa", threads=threads), threads=threads)
    trained = XLinearModel.train(x, y, C=tree, threads=threads)
    seconds = time.perf_counter() - start
    trained.save(str(folder / "model"))
    model = XLinearModel.load(str(folder / "model"), is_predict_only=True)

    def rank(test: Any) -> list[np.ndarray]:
        found = model.predict(test, only_topk=K, threads=threads)
        spans = zip(found.indptr, found.indptr[1:], strict=False)
        return [found.indices[start:stop][np.argsort(-found.data[start:stop])] for start, stop in spans]

    return seconds, rank


def napkinxc(x: Any, y: Any, folder: Path, threads: int) -> tuple[float, Ranker]:
    from napkinxc.models import PLT

    model, start = PLT(str(folder / "model"), threads=threads), time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - start, partial(model.predict, top_k=K)


def linearsvc(x: Any, y: Any, folder: Path, threads: int) -> tuple[float, Ranker]:
    """One classifier for each label, so it suits a few thousand labels at most."""
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.svm import LinearSVC

    start = time.perf_counter()
    model = OneVsRestClassifier(LinearSVC(random_state=0), n_jobs=threads).fit(x, y)
    return time.perf_counter() - start, lambda test: np.argsort(-model.decision_function(test), axis=1)[:, :K]


bonsai = partial(omikuji, cluster_k=100, cluster_balanced=False, max_depth=3)
PEERS = {"omikuji": omikuji, "bonsai": bonsai, "pecos": pecos, "napkinxc": napkinxc, "linearsvc": linearsvc}


def train(method: str, path: str, folder: Path, threads: int) -> tuple[float, Callable[[Any], Any], list[Any]]:
    """The seconds of training alone, a function from raw inputs to each row's best label ids, and the labels by id."""
    inputs, labels = read(path)
    vectorizer, binarizer = vectorizer_for(inputs, method.endswith("+pieces")), MultiLabelBinarizer(sparse_output=True)
    x, y = vectorizer.fit_transform(inputs).sorted_indices(), binarizer.fit_transform(labels).astype(np.float32)
    seconds, rank = PEERS[method.removesuffix("+pieces")](x, y.sorted_indices(), folder, threads)

    def answer(rows: Any) -> Any:
        if sparse.issparse(rows):
            rows.resize(rows.shape[0], x.shape[1])
        return rank(vectorizer.transform(rows).sorted_indices())

    return seconds, answer, binarizer.classes_.tolist()


def main() -> None:
    method, train_path, test_path, folder, threads = sys.argv[1:]
    seconds, answer, known = train(method, train_path, Path(folder), int(threads))
    inputs, labels = read(test_path)
    ids = [[*ranking, *[-1] * (K - len(ranking))] for ranking in answer(inputs)]
    id_of = {label: number for number, label in enumerate(known)}
    true = [id_of.setdefault(label, len(id_of)) for row in labels for label in row]
    np.savez(Path(folder, "answers.npz"), seconds=seconds, ids=ids, true=true, lengths=list(map(len, labels)))


if __name__ == "__main__":
    main()
