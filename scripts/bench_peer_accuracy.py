"""Test accuracy of the peers on the sets of bench_accuracy.py, with their default settings and no label names.

Text becomes scikit-learn's TF-IDF of words; a peer named as in `pecos+pieces` also gets the character 5-grams of words.
Each result is added to OUTPUT/results.json as it comes, so an interrupted run continues.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from bench_accuracy import SETS
from bench_peers import run_peer
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MultiLabelBinarizer, Normalizer

from topk_train.atomic import write_text
from topk_train.data.assembly import gather
from topk_train.data.chunk import SparseRows
from topk_train.data.reading.streams import read_chunks


def matrices(train: Any, test: Any, with_pieces: bool) -> list[Any]:
    """The features of the training and the test inputs. Given features stay as they are."""
    if isinstance(train, SparseRows):
        shapes = [(len(part), max(train.width, test.width)) for part in (train, test)]
        arrays = [(part.rows.values, part.rows.ids, part.rows.offsets) for part in (train, test)]
        return [sparse.csr_matrix(parts, shape) for parts, shape in zip(arrays, shapes, strict=True)]
    words = TfidfVectorizer(sublinear_tf=True)
    pieces = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(5, 5), min_df=2)
    vectorizer = make_pipeline(make_union(words, pieces), Normalizer()) if with_pieces else words
    return [vectorizer.fit_transform(list(train)), vectorizer.transform(list(test))]


def write_files(folder: Path, with_pieces: bool, scratch: Path) -> list[Path]:
    """The training and the test rows in the Extreme Classification Repository's format."""
    sources = [folder / SETS[folder.name][part] for part in ("train", "test")]
    train, test = (gather((path, chunk) for chunk in read_chunks(path)) for path in sources)
    binarizer = MultiLabelBinarizer(sparse_output=True).fit([*train.labels, *test.labels])
    paths = [scratch / f"{part}-{with_pieces}.txt" for part in ("train", "test")]
    for path, x, rows in zip(paths, matrices(train.inputs, test.inputs, with_pieces), (train, test), strict=True):
        y = binarizer.transform(rows.labels)
        with path.open("wb") as file:
            file.write(f"{x.shape[0]} {x.shape[1]} {y.shape[1]}\n".encode())
            dump_svmlight_file(x.sorted_indices(), y, file, multilabel=True)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--peers", nargs="+", default=["omikuji", "bonsai", "pecos", "pecos+pieces"])
    parser.add_argument("--output", type=Path, default=Path("outputs/bench_peer_accuracy"))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    ledger = options.output / "results.json"
    results = json.loads(ledger.read_text()) if ledger.exists() else {}
    print("| set | peer | test P@1 / R@5, % |\n|---|---|---:|")
    for name in options.sets:
        with tempfile.TemporaryDirectory() as scratch:
            files: dict[bool, list[Path]] = {}
            for method in options.peers:
                if (key := f"{name} {method}") not in results:
                    with_pieces = method.endswith("+pieces")
                    if with_pieces not in files:
                        files[with_pieces] = write_files(options.data / name, with_pieces, Path(scratch))
                    peer = method.removesuffix("+pieces")
                    results[key] = run_peer(peer, files[with_pieces], options.threads, Path(scratch))
                    write_text(ledger, json.dumps(results, indent=1) + "\n")
                figures = " / ".join(f"{100 * results[key][metric]:.1f}" for metric in ("p@1", "r@5"))
                print(f"| {name} | {method} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
