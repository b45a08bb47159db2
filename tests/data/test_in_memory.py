import copy
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse

from tests.data.written import lists, matrix, named_labels, write
from topk_train.data.files import ModelStart, load_files
from topk_train.data.in_memory import from_arrays, model_inputs, read_labels
from topk_train.data.reading.streams import ReadOptions, read_chunks
from topk_train.errors import UserError

TEXTS = ["green tea ", None, "blue ink", "Thé noir", "red ink pen", "oak table"]
LABELS = [["tea", "hot"], ["ink"], ["ink"], ["tea"], [], ["oak"]]
NUMBERS = np.random.default_rng(0).normal(size=(6, 3)).round(2) * (np.arange(18).reshape(6, 3) % 4 > 0)


def from_file(folder, records, **options):
    path = write(folder, "\n".join(map(json.dumps, records)), "rows.jsonl")
    return load_files(path, cache=False, **options)


def labelled(column, values):
    return [{column: value, "labels": labels} for value, labels in zip(values, LABELS, strict=True)]


def answer(featurizer, inputs):
    features = featurizer.transform(model_inputs(featurizer, inputs))
    return features.dense if features.bags is None else matrix(features.bags, featurizer.num_features)


TEXT_FORMS = [
    list,
    tuple,
    pd.Series,
    pl.Series,
    pa.array,
    lambda texts: [np.nan if text is None else text for text in texts],
    lambda texts: np.array([text or "" for text in texts]),
    lambda texts: np.array(texts, object)[:, None],
    lambda texts: pd.Series(texts, dtype="string", index=range(9, 3, -1)),
    lambda texts: pd.Series(texts, dtype="string").tolist(),
    lambda texts: pd.DataFrame({"anything": texts}),
    lambda texts: pl.DataFrame({"text": texts}),
    lambda texts: pa.table({"text": texts}),
    lambda texts: [{"text": text} for text in texts],
]
DENSE_FORMS = [
    np.array,
    np.asfortranarray,
    np.ndarray.tolist,
    list,
    torch.tensor,
    pd.DataFrame,
    pl.DataFrame,
    lambda numbers: numbers.astype(object),
    lambda numbers: pd.DataFrame({"embedding": list(numbers)}),
]
SPARSE_FORMS = [
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.coo_array,
    sparse.lil_matrix,
    sparse.dok_array,
    lambda numbers: [{column: value for column, value in enumerate(row) if value} for row in numbers.tolist()],
]


@pytest.mark.parametrize(
    ("column", "values", "in_file", "forms"),
    [
        ("text", TEXTS, TEXTS, TEXT_FORMS),
        ("features", NUMBERS, NUMBERS.tolist(), DENSE_FORMS),
        ("features", NUMBERS, SPARSE_FORMS[-1](NUMBERS), SPARSE_FORMS),
    ],
    ids=["text", "dense", "sparse"],
)
def test_every_form_gives_the_dataset_and_the_answers_of_a_file(tmp_path, column, values, in_file, forms):
    expected = from_file(tmp_path, labelled(column, in_file))
    for form in forms:
        dataset = from_arrays(form(values), LABELS)
        assert (dataset.kind, dataset.fingerprint) == (expected.kind, expected.fingerprint)
        for featurizer in (dataset.featurizer, expected.featurizer):
            np.testing.assert_array_equal(answer(featurizer, form(values)), answer(expected.featurizer, in_file))


def test_validation_test_label_texts_and_options_act_as_for_files(tmp_path):
    texts = {"tea": "a hot drink", "ink": "for pens", "hot": "warm", "oak": "a tree", "elm": "another tree"}
    texts_path = write(tmp_path, "".join(f"{name}\t{text}\n" for name, text in texts.items()), "texts.tsv")
    other = write(tmp_path, "text,labels\nblack tea,tea\npine,pine\n", "other.csv")
    pair = (["black tea", "pine"], ["tea", "pine"])
    expected = from_file(
        tmp_path, labelled("text", TEXTS), val=other, test=other, label_texts=str(texts_path), min_count=2
    )
    for given in (texts, pd.Series(texts)):
        dataset = from_arrays(TEXTS, LABELS, validation=pair, test=pair, label_texts=given, min_count=2)
        assert dataset.fingerprint == expected.fingerprint


def test_the_inputs_are_left_unchanged_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOPK_TRAIN_DATA", str(tmp_path))
    # Unsorted and repeated ids, a stored zero and a negative value: scipy tidies the first three in place.
    X = sparse.csr_matrix(([1.0, -4.0, 2.0, 0.0, 5.0], [2, 0, 2, 1, 1], [0, 4, 5]), (2, 3))
    y = sparse.csr_matrix(([1, 0, 1], [1, 0, 0], [0, 2, 3]), (2, 2))
    before = copy.deepcopy((X, y))
    dataset = from_arrays(X, y, validation=(X, y))
    np.testing.assert_allclose(matrix(dataset.train.features.bags, 3), [[-0.8, 0, 0.6], [0, 1, 0]])
    assert lists(dataset.train.labels) == [[1], [0]]
    for now, then in zip((X, y), before, strict=True):
        assert (now.data.tolist(), now.indices.tolist()) == (then.data.tolist(), then.indices.tolist())
    assert list(tmp_path.iterdir()) == []


def test_neither_frame_library_is_imported():
    code = (
        "import sys; from topk_train.data.in_memory import from_arrays\n"
        "from_arrays([{'text': 'a b', 'n': 1}, {'text': 'c', 'n': None}], ['x', 'y'])\n"
        "assert not {'pandas', 'polars', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("y", "form", "rows", "classes"),
    [
        (["b", None, "a"], "single", [["b"], [], ["a"]], {"a": "a", "b": "b"}),
        (np.array([[1], [0]]), "single", [["1"], ["0"]], {"0": 0, "1": 1}),
        (torch.tensor([2, 5]), "single", [["2"], ["5"]], {"2": 2, "5": 5}),
        (pd.Series([2.0, np.nan]), "single", [["2"], []], {"2": 2.0}),
        (pd.DataFrame({"y": [True, False]}), "single", [["true"], ["false"]], {"true": True, "false": False}),
        (pd.Categorical(["a", None], ["z", "a"]), "single", [["a"], []], {"a": "a"}),
        (pl.Series(["a", "a"], dtype=pl.Categorical), "single", [["a"], ["a"]], {"a": "a"}),
        ([[0, 1], [1, 1]], "lists", [["0", "1"], ["1"]], {"0": 0, "1": 1}),
        ([{"a"}, ("b",), np.array(["a"]), None], "lists", [["a"], ["b"], ["a"], []], {"a": "a", "b": "b"}),
        (pl.Series([[3], []]), "lists", [["3"], []], {"3": 3}),
        (np.array([[0, 1, 0], [1, 1, 0]]), "matrix", [["1"], ["0", "1"]], {"0": 0, "1": 1, "2": 2}),
        (sparse.csc_array([[0, 1], [0, 0]]), "matrix", [["1"], []], {"0": 0, "1": 1}),
        (pd.DataFrame({"z": [True, False], 7: [1.0, 1.0]}), "matrix", [["z", "7"], ["7"]], {"z": "z", "7": 7}),
        (pl.DataFrame({"z": [True, False], "a": [0, 1]}), "matrix", [["z"], ["a"]], {"z": "z", "a": "a"}),
    ],
)
def test_labels_are_read_in_every_form(y, form, rows, classes):
    labels = read_labels(y)
    assert (labels.form, list(labels.rows), labels.classes) == (form, rows, classes)
    assert all(type(labels.classes[name]) is type(value) for name, value in classes.items())
    assert form != "matrix" or list(labels.classes) == list(classes)


def test_a_matrix_keeps_the_order_of_its_columns_and_those_without_a_row():
    y = pd.DataFrame({"z": [1, 0], "unused": [0, 0], "a": [0, 1]})
    dataset = from_arrays(["x", "y"], y, validation=(["x"], np.array([[0, 0, 1]])), label_texts=["zed", None, "ay"])
    assert (dataset.label_names, list(dataset.label_texts)) == (["z", "unused", "a"], ["zed", "unused", "ay"])
    assert named_labels(dataset, dataset.val) == [["a"]]
    numbered = from_arrays(["x", "y"], y.to_numpy(), label_texts={2: "ay", 0: "zed"})
    assert (numbered.label_names, list(numbered.label_texts)) == (None, ["zed", "1", "ay"])


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (["a", "b"], [1, "1"], {}, "1 and '1' would both be called"),
        (["a", "b"], [0.5, 1], {}, "0.5 is continuous"),
        (["a", "b"], np.array([[0, 1], [2, 0]]), {}, "0/1 matrix.*row 1, column 0 holds 2"),
        (["a", "b"], sparse.csr_array([[0, 1], [0, 3]]), {}, "row 1, column 1 holds 3"),
        (["a", "b"], pd.DataFrame({"p": ["x", "y"], "q": [0, 1]}), {}, "row 0, column 'p' holds 'x'"),
        (["a", "b"], [[["x"]], []], {}, "flat list of labels"),
        (["a", "b"], None, {}, "y must be a list"),
        (["a", "b"], [None, None], {}, "no row has a label"),
        (["a", "b"], ["x"], {}, "X has 2 rows, but y has 1"),
        ([], [], {}, "there are no rows"),
        ("ab", ["x", "y"], {}, "put a single row in a list"),
        (["a", 3], ["x", "y"], {}, "row 1: expected text"),
        ([1.0, 2.0], ["x", "y"], {}, "Reshape your data"),
        ([[1, 2], [3]], ["x", "y"], {}, "row 1: expected 2 numbers"),
        (np.array([[1, 2], [3, np.nan]]), ["x", "y"], {}, "row 1: number 1 is nan"),
        (sparse.csr_array([[1, 0], [0, np.inf]]), ["x", "y"], {}, "row 1: it holds inf"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a "]), ["x", "y"], {}, "2 columns are called 'a'"),
        ([{"embedding": [1], "n": 1}] * 2, ["x", "y"], {}, "cannot be mixed with n"),
        (["a", "b"], ["x", "y"], {"encoding": "utf-8"}, "no option encoding"),
        (["a", "b"], ["x", "y"], {"group_column": "g"}, "needs X as a DataFrame"),
        (["a", "b"], ["x", "y"], {"label_texts": ["one", "two"]}, "pass a dict"),
        (["a", "b"], ["x", "y"], {"label_texts": {"z": "zed"}}, "none of the training labels"),
        (["a", "b"], ["x", "y"], {"test": ["a"]}, "test must be a pair"),
        (np.eye(2), ["x", "y"], {"validation": (np.eye(3), list("xyx"))}, "validation: .*expected 2 numbers"),
    ],
)
def test_bad_input_gets_one_clear_message(X, y, options, message):
    with pytest.raises(UserError, match=message):
        from_arrays(X, y, **options)


@pytest.mark.parametrize("option", ["group_column", "time_column"])
def test_a_frame_is_split_by_a_column_as_a_file_is(tmp_path, option):
    records = [{"text": f"word{row}", "day": f"2024-01-{row % 7 + 1:02}", "labels": [row % 3]} for row in range(30)]
    frame = pd.DataFrame(records)
    expected = from_file(tmp_path, records, **{option: "day"}, val_fraction=0.2)
    X = frame[["text"]].assign(day=pd.to_datetime(frame.day))
    assert from_arrays(X, frame.labels, **{option: "day"}, val_fraction=0.2).fingerprint == expected.fingerprint


def test_a_start_keeps_the_ids_of_its_labels_and_words():
    first = from_arrays(TEXTS, LABELS)
    start = ModelStart(first.featurizer, first.label_names)
    pair = (pd.DataFrame({"text": ["ash tea", "ink"]}), ["ash", "ink"])
    second = from_arrays(*pair, validation=pair, start=start)
    assert second.label_names == [*first.label_names, "ash"]
    np.testing.assert_array_equal(
        answer(second.featurizer, ["ink"])[:, : first.num_features], answer(first.featurizer, ["ink"])
    )
    with pytest.raises(UserError, match="takes text"):
        from_arrays(NUMBERS, LABELS, start=start)


@pytest.mark.parametrize("stated", [None, "Body,title", "note"])
def test_frames_and_records_get_the_answers_of_the_file(tmp_path, stated):
    content = "id,Body,note,title,labels\n1,green leaf,hot,tea,a\n2,,blue,ink,b\n3,hard wood,,oak,c\n"
    path = write(tmp_path, content, "rows.csv")
    featurizer = load_files(path, path, text_columns=stated, word_pairs=True, cache=False).featurizer
    (chunk,) = read_chunks(path, ReadOptions().for_model(featurizer), need_labels=False)
    frame = pd.read_csv(path)
    for table in (frame, frame[frame.columns[::-1]], frame.to_dict("records"), pl.read_csv(path)):
        assert model_inputs(featurizer, table) == chunk.inputs


def test_a_missing_column_is_named():
    featurizer = from_arrays(TEXTS, LABELS).featurizer
    with pytest.raises(UserError, match="no text was found; the columns are 'a', 'b'"):
        model_inputs(featurizer, [{"a": "tea", "b": "ink"}])
    with pytest.raises(UserError, match="no column 'body'"):
        model_inputs(replace(featurizer, read_options={"text_columns": ["title", "body"]}), [{"title": "tea"}])


def test_a_dense_model_finds_its_columns_by_name_and_takes_plain_matrices():
    frame = pd.DataFrame(NUMBERS, columns=["c", "a", "b"])
    featurizer = from_arrays(frame, LABELS).featurizer
    for X in (frame[["a", "b", "c"]].assign(extra="x"), frame.to_dict("records"), NUMBERS, sparse.coo_array(NUMBERS)):
        np.testing.assert_array_equal(answer(featurizer, X), NUMBERS.astype(np.float32))
    with pytest.raises(UserError, match="no column 'c'"):
        model_inputs(featurizer, frame[["a", "b"]])
    with pytest.raises(UserError, match="expected 3 numbers, but got 2"):
        model_inputs(featurizer, NUMBERS[:, :2])
    with pytest.raises(UserError, match=r"row 0, 'a': the number is missing.*number_columns"):
        model_inputs(featurizer, [{"a": None, "b": 1, "c": 2}])


def test_records_are_never_matched_to_unnamed_features_or_taken_for_empty():
    for X in (NUMBERS, sparse.csr_array(NUMBERS)):
        with pytest.raises(UserError, match="row 0"):
            answer(from_arrays(X, LABELS).featurizer, [{"c": 1, "a": 2, "b": 3}])
    with pytest.raises(UserError, match="row 1: the record has no text"):
        answer(from_arrays(TEXTS, LABELS).featurizer, [{"text": "tea"}, {"txet": "ink"}])


def test_plain_lists_and_the_chunks_of_readers_pass_through(tmp_path):
    text_model, sparse_model = (from_arrays(X, LABELS).featurizer for X in (TEXTS, sparse.csr_array(NUMBERS)))
    (chunk,) = read_chunks(write(tmp_path, "1 0:1 2:3\n"))
    for featurizer, inputs in ((text_model, ["tea"]), (sparse_model, [{"0": 1}]), (sparse_model, chunk.inputs)):
        assert model_inputs(featurizer, inputs) is inputs
    np.testing.assert_array_equal(answer(sparse_model, NUMBERS), answer(sparse_model, sparse.csr_array(NUMBERS)))
