"""Data that goes through the disk in many small blocks gives the dataset that it gives in memory."""

import errno
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.data.written import lists
from topk_train.data import gathering, machine, mapped, spool, tally
from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.featurizers import columns, corpus, split_texts, text
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.sparse import SparseFeaturizer
from topk_train.data.files import load_files
from topk_train.data.in_memory import from_arrays
from topk_train.data.root import data_root
from topk_train.data.splitting import sample
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.ragged import Ragged


def shrink_all_bounds(monkeypatch):
    for module in (mapped, spool, columns):
        monkeypatch.setattr(module, "BLOCK_BYTES", 512)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 256)
    monkeypatch.setattr(split_texts, "BATCH_BYTES", 1000)
    monkeypatch.setattr(split_texts, "ARROW_BYTES", 900)
    monkeypatch.setattr(text, "_FEW_CHARACTERS", 0)
    monkeypatch.setattr(corpus, "KEPT_BYTES", 0)
    monkeypatch.setattr(tally, "ENTRIES_PER_MERGE", 200)
    monkeypatch.setattr(machine, "_thread_count", lambda: 3)


def record(kind, row, rng):
    words = " ".join("".join(rng.choices("abcé茶", k=rng.randrange(1, 7))) for _ in range(rng.randrange(2, 9)))
    inputs = {
        "text": {"text": words, "id": f"row {row}"},
        "sparse": {"features": {str(rng.randrange(40)): rng.randrange(3) for _ in range(5)}},
        "hashed": {"features": {str(rng.randrange(40) * 9973): rng.random() for _ in range(5)}},
        "dense": {"vector": [rng.random() for _ in range(3)]},
        "columns": {"text": words, "shop": rng.choice("xyz"), "price": rng.random()},
    }[kind]
    return inputs | {"labels": rng.sample(["tea", "ink", "oak", "elm"], rng.randrange(3))}


def everything(dataset):
    parts = [dataset.fingerprint, dataset.num_features, dataset.label_names, dataset.label_counts.tolist()]
    return parts + [list(split.ids) for split in (dataset.train, dataset.val)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("text", {"word_pairs": True}),
        ("text", {"max_features": 100, "group_column": "id"}),
        ("sparse", {}),
        ("hashed", {}),
        ("dense", {}),
        ("columns", {"category_columns": "shop", "number_columns": "price"}),
    ],
)
def test_small_blocks_on_disk_change_nothing(tmp_path, monkeypatch, kind, options):
    rng = random.Random(0)
    paths = [tmp_path / f"{number}.jsonl" for number in range(3)]
    for number, path in enumerate(paths):
        path.write_text("".join(json.dumps(record(kind, 70 * number + row, rng)) + "\n" for row in range(70)))
    expected = load_files(paths, cache=False, **options)
    shrink_all_bounds(monkeypatch)
    streamed, cached = (load_files(paths, cache=use, **options) for use in (False, True))
    assert spool.is_on_disk(streamed.train.features.bags or streamed.train.features.dense)
    assert everything(streamed) == everything(cached) == everything(expected)  # The fingerprint covers every array.
    np.testing.assert_array_equal(cached.train.features.views(0, 999)[-1], expected.train.features.views(0, 999)[-1])
    assert sorted(path.suffix for path in (data_root() / "cache").iterdir()) in ([""], ["", ".lock"])


def test_data_in_memory_is_never_written(monkeypatch):
    shrink_all_bounds(monkeypatch)
    monkeypatch.delattr(spool, "_unnamed_file")
    dataset = from_arrays([f"green tea {row}" for row in range(300)], ["tea", "ink"] * 150)
    assert [f"green tea {row}" for row in dataset.train.ids] == list(dataset.train.texts)


def test_labels_and_ids_that_start_in_a_later_chunk_are_kept():
    numbered = Chunk(["a", "b"], LabelRows(Ragged.from_lists([[7], [2, 7]])))
    named = Chunk(["c"], LabelRows.of([["tea", "7"]]), ids=["third"])
    rows = gathering.gather((Path("rows"), chunk) for chunk in (numbered, named, numbered))
    assert list(rows.labels) == [["7"], ["2", "7"], ["tea", "7"], ["7"], ["2", "7"]]
    assert list(rows.ids) == [None, None, "third", None, None]


@pytest.mark.parametrize("most", [1000, 40])
def test_a_tally_counts_as_a_counter_does(monkeypatch, most):
    shrink_all_bounds(monkeypatch)
    rng, counter, counts = np.random.default_rng(0), Counter(), tally.Tally(may_spill=True)
    for _ in range(30):
        keys = rng.zipf(1.3, 60) % 900
        counter.update(keys.tolist())
        counts.add(keys, [np.ones(60)], Texts.of(map(str, keys)))
    found, commonest = counts.commonest(most), dict(counter.most_common(most))
    expected = [(key, str(key), count) for key, count in counter.items() if key in commonest]
    assert list(zip(found.keys, found.strings, found.counts[:, 0], strict=True)) == expected
    assert (counts.total, counts.singles) == (1800, list(counter.values()).count(1))


def test_a_full_disk_stops_only_data_that_is_too_large_for_memory(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "BYTES_WITHOUT_A_DISK", 1000)
    write = spool._write

    def write_until_full(file, array):
        write(file, array[:3] if file.tell() > 400 else array)
        if file.tell() % 80 != 48:  # The header is 128 bytes, and a whole part 80.
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spool, "_write", write_until_full)
    numbers = np.arange(200).reshape(-1, 5, 2)
    np.testing.assert_array_equal(spool.spooled(numbers[:12], may_spill=True), numbers[:12].reshape(-1, 2))
    with pytest.raises(UserError, match=r"No space left.*TOPK_TRAIN_DATA"):
        spool.spooled(numbers, may_spill=True)


def test_a_users_writable_mapping_keeps_its_changes(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros(5000))
    changed = np.load(tmp_path / "rows.npy", mmap_mode="c")
    changed[:] = 1
    mapped.unmap(changed)
    assert changed.all()


def test_validation_rows_are_those_that_the_release_chose():
    candidates = np.random.default_rng(0).random(1000) < 0.7
    expected = np.random.default_rng(5).permutation(np.flatnonzero(candidates))[:30]
    assert np.flatnonzero(sample(candidates, 30, 5)).tolist() == sorted(expected)


@pytest.mark.parametrize("largest", [2**20, 99_999_999])
def test_hashed_ids_cost_by_those_in_use(tmp_path, largest):
    rows = [{largest: 1, 5: 2}, {70_000: 3}, {5: 1}]
    dataset = from_arrays(rows, ["a", "b", "a"], validation=(rows, ["a", "b", "a"]))
    loaded = load_featurizer(tmp_path, save_featurizer(dataset.featurizer, tmp_path))
    assert dataset.num_features == 3 and list(map(loaded.raw_id, range(3))) == [5, 70_000, largest]
    compact = [{2: 1, 0: 2}, {1: 3}, {0: 1}]
    expected = from_arrays(compact, ["a", "b", "a"], validation=(compact, ["a", "b", "a"])).train.features.bags
    bags = loaded.transform([row | {6: 1} for row in rows]).bags
    assert (lists(bags), bags.values.tolist()) == (lists(expected), expected.values.tolist())


def test_a_later_hashed_id_leaves_the_old_ids_as_they_are():
    old = SparseFeaturizer(3)
    new = old.extend(old.parse([{900_000: 1, 1: 1}]), "auto")
    newer = new.extend(new.parse([{8: 1}]))
    assert lists(newer.transform([{2: 1}, {8: 1, 900_000: 1}]).bags) == [[2], [3, 4]]
    assert old.extend(old.parse([{900_000: 1}])).num_features == 900_001


@pytest.mark.parametrize("longest", [5, 400])
@pytest.mark.parametrize("values", [None, "plain", "strided"])
def test_short_and_long_rows_are_taken_alike(longest, values):
    rng = np.random.default_rng(0)
    listed = [rng.integers(99, size=rng.integers(longest)).tolist() for _ in range(30)] + [[]]
    rows, places = Ragged.from_lists(listed), np.append(rng.integers(30, size=50), 30)
    halves = rows.ids.astype(np.float32) / 2
    weights = {None: None, "plain": halves, "strided": halves.repeat(2)[::2]}[values]
    taken = Ragged(rows.offsets, rows.ids, weights).take(places)
    assert lists(taken) == [listed[place] for place in places] and taken.ids.flags.writeable
    assert taken.values is None if values is None else (2 * taken.values == taken.ids).all()


def test_a_pair_is_never_kept_without_its_words(monkeypatch):
    monkeypatch.setattr(corpus, "LEAST_CANDIDATES", 0)
    texts = ["oak", "elm"] * 4 + ["cafe tea"] * 3 + ["café tea", "cafè tea"]
    featurizer = text.TextFeaturizer.fit(texts, fold_marks=True, word_pairs=True, max_features=4)
    assert (featurizer.words, len(featurizer.pair_keys)) == (["oak", "elm", "cafe", "tea"], 0)
