import random

import numpy as np
import pytest

from tests.data.written import lists, rows_of, write
from topk_train.data.files import load_files
from topk_train.data.reading.formats import sparse_lines
from topk_train.data.reading.formats.sparse_lines import Shape, parse_plainly, parse_quickly
from topk_train.data.reading.source import open_source
from topk_train.errors import UserError


@pytest.fixture(params=["plain", "kernel"])
def either_parser(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(sparse_lines, "_KERNEL_BYTES", 0)


def test_the_index_base_is_never_guessed(tmp_path):
    train, test = write(tmp_path, "2 4 2\n0 0:1 2:1\n1 3:1\n"), write(tmp_path, "1 4 2\n1 3:1\n", "test.txt")
    assert lists(load_files(train, test=test).test.features.bags) == [[3]]


def test_rows_without_labels_keep_their_features_and_are_counted(tmp_path, caplog, either_parser):
    path = write(tmp_path, "3 3 2\n0 0:1\n 1:0.5\n2:0.25\n")
    assert rows_of(path) == [({0: 1}, ["0"]), ({1: 0.5}, []), ({2: 0.25}, [])]
    caplog.set_level("INFO", "topk_train")
    assert lists(load_files(path).train.features.bags) == [[0], [1], [2]]
    assert ["train", "3", "0.33", "2", "0", "0"] in map(str.split, caplog.text.splitlines())


def test_an_empty_line_is_a_row_only_under_a_header(tmp_path, either_parser):
    assert rows_of(write(tmp_path, "3 3 2\n0 0:1\n\n1\n\n")) == [({0: 1}, ["0"]), ({}, []), ({}, ["1"])]
    assert rows_of(write(tmp_path, "0 0:1\n\n1\n")) == [({0: 1}, ["0"]), ({}, ["1"])]


def test_libsvm_dialects(tmp_path, either_parser):
    path = write(tmp_path, "# by sklearn\n+1 qid:4 1:1e-1 # note\n-1.0\t2:.5\n3, 4 1:2\n")
    assert [labels for _, labels in rows_of(path)] == [["1"], ["-1"], ["3", "4"]]
    dataset = load_files(path, val=path, index_base=1)
    assert (dataset.label_names, dataset.num_features) == (["1", "3", "4", "-1"], 2)
    assert lists(dataset.train.features.bags) == [[0], [1], [0]]
    assert lists(dataset.featurizer.transform([{2: 1.0}]).bags) == [[1]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1 0:2 3:1\n", {"index_base": 1}, "line 1: feature id 0, but index_base=1"),
        ("0 5000000000:1\n", {}, "line 1: feature id 5000000000 is beyond the limit of 100,000,000"),
        ("0 99999999999999999999:1\n", {}, "line 1: feature id 99999999999999999999 is beyond the limit"),
        ("0 200000000:1\n", {}, "line 1: feature id 200000000 is beyond the limit"),
        ("1 5000000000 2\n0 1:1\n", {}, "line 1: the header declares 5,000,000,000 features; the limit is"),
        ("1 2 5000000000\n0 1:1\n", {}, "line 1: the header declares 5,000,000,000 labels; the limit is"),
        ("1 2 2\n0 2:1\n", {}, "line 2: feature id 2 is beyond the header's 2 features.*index_base=1"),
        ("1 2 2\n2 1:1\n", {}, "line 2: label 2 is not among the header's 2 labels"),
        ("2 2 2\n0 1:1\n", {}, "declares 2 rows, but there are 1"),
        ("1 2 2\n0 1:1\n1 1:1\n", {}, "line 3: the header declares 1 rows, but there are more"),
        ("0 1:1\n0 1:nan\n", {}, "line 2: the value 'nan' is not a finite"),
        ("0 1:1e39\n", {}, "line 1: the value '1e39' is not a finite"),
        ("0 1:0,5\n", {}, "line 1: the value '0,5'"),
        ("0.5 1:1\n", {}, "line 1: expected label numbers"),
        ("0 -1:1\n", {}, "line 1: '-1' is not a feature id"),
    ],
)
def test_a_faulty_line_names_the_cause(tmp_path, either_parser, content, options, message):
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path, content), **options)


def tidy_line(rng):
    labels = ",".join(str(rng.randrange(-3, 999)) for _ in range(rng.randrange(3)))
    values = (rng.gauss() * 10 ** rng.randrange(-20, 20) for _ in range(rng.randrange(4)))
    pairs = [f"{rng.randrange(999)}:{value:{rng.choice(['', '.6f', '.3E', '.0f', '+.25g'])}}" for value in values]
    return rng.choice([" ", "\t", "  "]).join([labels, *pairs])


def test_the_kernel_agrees_with_the_plain_parser_or_leaves_the_block_to_it(tmp_path):
    rng, taken = random.Random(0), 0
    with open_source(write(tmp_path, "")) as source:
        for trial in range(3000):
            text = list(tidy_line(rng) + "\n" + tidy_line(rng))
            for _ in range(trial % 3):
                text.insert(rng.randrange(len(text)), rng.choice(" ,:.-+e9\n#x\0"))
            data, shape = "".join([*text, "\n"]).encode(), Shape(rows=rng.choice([None, 2]))
            quick = parse_quickly(data, shape)
            assert quick or trial % 3, data
            if quick:
                taken += 1
                plain = parse_plainly(source, 1, data, shape)
                assert list(map(lists, quick)) == list(map(lists, plain)), data
                np.testing.assert_allclose(quick[1].values, plain[1].values, rtol=2e-7)
    assert 1000 < taken < 3000


def test_a_real_file_is_read_as_scikit_learn_reads_it(tmp_path, real_data):
    import gzip

    from sklearn.datasets import load_svmlight_file

    path = real_data / "wordnet-hypernym" / "test.xmc.txt.gz"
    with gzip.open(path) as file:
        file.readline()
        features, labels = load_svmlight_file(file, multilabel=True, zero_based=True, dtype=np.float32)
    split = load_files(path, val=path, normalize=False, cache=False).train
    assert lists(split.labels) == [list(row) for row in labels]
    bags = split.features.bags
    for ours, theirs in ((bags.offsets, features.indptr), (bags.ids, features.indices), (bags.values, features.data)):
        np.testing.assert_array_equal(ours, theirs)
