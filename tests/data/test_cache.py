import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.data.written import SAMPLES, lists, write
from topk_train.data import cache, files
from topk_train.data.files import load_files
from topk_train.data.root import data_root
from topk_train.ragged import Ragged

ROWS = "__label__tea green\n__label__ink black\n"


@pytest.fixture
def builds(monkeypatch):
    """Grows by one whenever files are parsed."""
    calls, assemble = [], files.assemble
    monkeypatch.setattr(files, "assemble", lambda *rows, **options: calls.append(1) or assemble(*rows, **options))
    return calls


def contents(dataset):
    parts = [dataset.kind, dataset.num_labels, dataset.num_features, dataset.fingerprint, dataset.label_names]
    parts += [list(dataset.label_texts or ()), dataset.featurizer.read_options]
    for split in (dataset.train, dataset.val, dataset.test):
        parts += [lists(split.labels), list(split.texts or ())]
    for features in (dataset.train.features, dataset.val.features, dataset.test.features, dataset.label_features):
        if features is not None:
            parts.append(
                features.dense.tolist() if features.bags is None else [a.tolist() for a in vars(features.bags).values()]
            )
    return parts


@pytest.mark.parametrize("kind", ["text", "sparse", "dense"])
def test_a_cached_dataset_equals_a_fresh_one_and_is_mapped(tmp_path, builds, kind):
    dense = write(tmp_path, '{"vector": [1, 2], "label": 0}\n{"vector": [3, 4], "label": 1}\n')
    path = {"text": SAMPLES / "kitchen.csv", "sparse": SAMPLES / "kitchen.xmc.txt", "dense": dense}[kind]
    names = SAMPLES / "kitchen.labels.txt"
    options = {"test": path, "label_names": names, "label_texts": names}
    fresh, _, again = (load_files(path, cache=use, **options) for use in (False, True, True))
    assert len(builds) == 2
    assert contents(again) == contents(fresh)
    assert isinstance(again.train.labels.ids.base, np.memmap)


def test_a_change_is_noticed_even_at_the_same_size_and_time(tmp_path):
    path = write(tmp_path, ROWS)
    before, stat = load_files(path), path.stat()
    write(tmp_path, ROWS.replace("tea", "pot"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_files(path).label_names == ["ink", "pot"]
    assert before.train.texts[0] in ("green", "black")  # A running job keeps its arrays.
    assert len(list((data_root() / "cache").glob("*/manifest.json"))) == 1


def test_a_changed_option_labels_file_or_version_is_noticed(tmp_path, builds, monkeypatch):
    np.save(tmp_path / "X.npy", np.eye(2))
    np.save(tmp_path / "y.npy", ["a", "b"])
    load_files(tmp_path / "X.npy")
    np.save(tmp_path / "y.npy", ["a", "c"])
    assert load_files(tmp_path / "X.npy").label_names == ["a", "c"]
    load_files(tmp_path / "X.npy", split_seed=1)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    load_files(tmp_path / "X.npy")
    assert len(builds) == 4


@pytest.mark.parametrize("name", ["manifest.json", "train_bags.ids.npy", "featurizer/words.txt"])
def test_a_damaged_entry_is_built_again(tmp_path, builds, name):
    path = write(tmp_path, ROWS)
    expected = load_files(path).fingerprint
    (damaged,) = (data_root() / "cache").glob(f"*/{name}")
    os.truncate(damaged, 0)
    assert load_files(path).fingerprint == load_files(path).fingerprint == expected
    assert len(builds) == 2


def test_an_unwritable_root_gets_a_note(tmp_path, monkeypatch, caplog):
    path = write(tmp_path, ROWS)
    monkeypatch.setenv("TOPK_TRAIN_DATA", str(path / "under-a-file"))
    assert load_files(path).label_names == ["ink", "tea"]
    assert "Going on without a cache" in caplog.text


def test_of_several_that_start_at_once_one_parses(builds):
    together = threading.Barrier(3)

    def rank(_):
        together.wait()
        return load_files(SAMPLES / "kitchen.csv").fingerprint

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(rank, range(3)))) == 1
    assert len(builds) == 1


def test_ids_exclusions_and_the_reading_are_kept(tmp_path):
    path = write(tmp_path, '{"id": 7, "text": "green", "label": "tea"}\n{"id": "7", "text": "blue", "label": "ink"}\n')
    fresh = load_files(path, val=path, cache=False)
    train = replace(fresh.train, excluded=Ragged.from_lists([[0], []]))
    again = cache.cached(lambda: replace(fresh, train=train), [path], "own")
    swapped = again.train.take(np.array([1, 0]))
    assert (again.reading, swapped.ids, lists(swapped.excluded)) == (fresh.reading, ["7", 7], [[], [0]])


def test_what_the_build_logged_is_logged_once_by_each_load(tmp_path, caplog):
    path = write(tmp_path, "__label__tea green\n")
    for loads in (1, 2):
        load_files(path)
        assert caplog.text.count("Only one row has labels") == loads
