import json
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from scipy import sparse

from tests.data.written import SAMPLES, lists, matrix, named_labels, rows_of, write
from topk_train.data.assembly import FeatureOptions
from topk_train.data.files import ModelStart, load_files
from topk_train.data.reading.streams import ReadOptions, numbered_names, read_chunks, read_filter_pairs
from topk_train.data.splitting import SplitOptions
from topk_train.errors import UserError

NAMES = SAMPLES / "kitchen.labels.txt"


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_text_gives_the_same_dataset_in_any_format(tmp_path):
    rows, names = rows_of(SAMPLES / "kitchen.csv"), NAMES.read_text().split()
    numbered = [(text, [names.index(label) for label in labels]) for text, labels in rows]
    pq.write_table(pa.Table.from_pylist([{"body": text, "tags": labels} for text, labels in rows]), tmp_path / "p")
    tsv = write(tmp_path, "labels\ttext\n" + "".join(f"{','.join(labels)}\t{text}\n" for text, labels in rows), "t")
    titled = write(
        tmp_path, json_lines({"title": text, "content": "", "target_ind": ids} for text, ids in numbered), "j"
    )
    pecos = write(tmp_path, "".join(f"{','.join(map(str, ids))}\t{text}\n" for text, ids in numbered), "x")
    plain = write(tmp_path, "".join(text + "\n" for text, _ in rows), "q")
    plain_labels = write(tmp_path, "".join("|".join(labels) + "\n" for _, labels in rows), "l")
    named = [SAMPLES / "kitchen.csv", SAMPLES / "kitchen.jsonl", SAMPLES / "kitchen.fasttext.txt", tmp_path / "p", tsv]
    datasets = [load_files(path) for path in named] + [load_files(path, label_names=NAMES) for path in (titled, pecos)]
    datasets.append(load_files(plain, train_labels=plain_labels))
    assert datasets[0].label_names == names
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    assert load_files(tsv, split_seed=1).fingerprint != datasets[0].fingerprint


def test_sparse_features_give_the_same_dataset_in_any_format(tmp_path):
    rows = rows_of(SAMPLES / "kitchen.xmc.txt")
    expected = load_files(SAMPLES / "kitchen.xmc.txt")

    def pairs(row, base=0):
        return " ".join(f"{int(number) + base}:{value}" for number, value in reversed(row.items()))

    libsvm = write(tmp_path, "".join(f"{','.join(labels)} {pairs(row, 1)}\n" for row, labels in rows))
    jsonl = write(tmp_path, json_lines({"features": row, "labels": labels} for row, labels in rows), "j")
    parts = {"X": ([row for row, _ in rows], expected.num_features), "Y": ([dict.fromkeys(y, 1) for _, y in rows], 10)}
    for name, (part, width) in parts.items():
        lines = [f"{len(rows)} {width}", *map(pairs, part)]
        write(tmp_path, "\n".join(lines), "trn_X_Xf.txt" if name == "X" else "trn_X_Y.txt")
        dense = [[row.get(column, row.get(str(column), 0)) for column in range(width)] for row in part]
        sparse.save_npz(tmp_path / f"{name}.trn.npz", sparse.csr_array(dense))
    others = [load_files(path) for path in (jsonl, tmp_path / "trn_X_Xf.txt", tmp_path / "X.trn.npz")]
    for dataset in [load_files(libsvm, index_base=1), *others]:
        assert (dataset.fingerprint, dataset.num_features) == (expected.fingerprint, expected.num_features)


def test_labels_outside_the_set_get_larger_ids_and_are_counted(tmp_path, caplog):
    caplog.set_level("INFO", "topk_train")
    train = write(tmp_path, "__label__tea __label__10 green\n__label__9 __label__9 pen\n")
    test = write(tmp_path, "__label__tea __label__new green\n__label__other unknown words\nno label pen\n", "test")
    dataset = load_files(train, train, test, word_pieces=False)
    assert (dataset.label_names, lists(dataset.train.labels)) == (["9", "10", "tea"], [[1, 2], [0]])
    assert lists(dataset.test.labels) == [[2, 3], [4], []]
    assert ["test", "3", "1.00", "1", "1", "2"] in map(str.split, caplog.text.splitlines())


def test_the_separator_of_the_training_file_holds_for_later_files(tmp_path):
    train = write(tmp_path, 'text,labels\nrake,"Home, Garden|Tools"\n', "train.csv")
    test = write(tmp_path, 'text,labels\nrake,"Home, Garden"\n', "test.csv")
    dataset = load_files(train, val=test)
    (chunk,) = read_chunks(test, ReadOptions().for_model(dataset.featurizer))
    assert named_labels(dataset, dataset.val) == list(chunk.labels) == [["Home, Garden"]]


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        ("ink\tblack fluid\ntea\tgreen leaf\npot\ta vessel\n", None),
        ("black fluid\ngreen leaf\na vessel\n", "ink\ntea\npot\n"),
        ("pot\ta vessel\nink\tblack fluid\ntea\tgreen leaf\n", "0\tink\n1\ttea\n2\tpot\n"),
    ],
)
def test_labels_with_only_a_text_belong_to_the_set(tmp_path, texts, names):
    train = write(tmp_path, "__label__tea green\n__label__ink pen\n__label__cup mug\n")
    names = names and write(tmp_path, names, "names")
    texts = write(tmp_path, texts, "texts")
    dataset = load_files(train, train, label_texts=texts, label_names=names, word_pieces=False)
    assert dataset.label_names == ["ink", "tea", "pot", "cup"]
    assert list(dataset.label_texts) == ["black fluid", "green leaf", "a vessel", "cup"]
    assert lists(dataset.label_features.bags) == lists(dataset.featurizer.transform(dataset.label_texts).bags)
    assert dataset.label_features.bags.lengths.tolist() == [2, 2, 2, 1]
    assert dataset.train.texts[-1] == "mug"


def test_a_set_of_titles_with_its_label_and_filter_files(tmp_path):
    labels = [{"uid": uid, "title": title, "content": "sold here"} for uid, title in (("1", "Pot"), ("0", "Tea"))]
    rows = [{"uid": "r", "title": "Green", "content": "leaf", "target_ind": [1], "target_rel": [1.0]}]
    train = write(tmp_path, json_lines(rows), "trn.json")
    dataset = load_files(train, train, label_texts=write(tmp_path, json_lines(labels), "lbl.json"))
    assert (dataset.label_names, list(dataset.label_texts)) == (["1", "0"], ["Pot sold here", "Tea sold here"])
    assert (list(dataset.train.texts), lists(dataset.train.labels)) == (["Green leaf"], [[1]])

    names = numbered_names(dataset.featurizer, dataset.label_names)
    assert next(read_chunks(train, label_names=names)).labels == [["0"]]
    assert read_filter_pairs(write(tmp_path, "0 1\n0 0\n\n7 1\n"), names) == {0: ["0", "1"], 7: ["0"]}
    assert read_filter_pairs(write(tmp_path, "")) == {}
    with pytest.raises(UserError, match="line 2: expected a row number and a label number"):
        read_filter_pairs(write(tmp_path, "0 1\n0 tea\n"))


def test_repeated_label_names_stay_apart(tmp_path):
    train = write(tmp_path, "0,1 0:1\n2 1:1\n")
    assert load_files(train, label_names=write(tmp_path, "tea\ntea\nink\n", "n")).label_names == [
        "tea",
        "tea #1",
        "ink",
    ]
    with pytest.raises(UserError, match="uses label 2, but the list of labels has 2 entries"):
        load_files(train, label_names=write(tmp_path, "tea\nink\n", "n"))


def test_a_model_to_start_from_keeps_its_ids(tmp_path):
    first = write(tmp_path, "__label__tea green leaf\n__label__pot clay\n", "first")
    second = write(tmp_path, "__label__ink black\n__label__tea black leaf\n", "second")
    old = load_files(first, first, word_pieces=False)
    new = load_files(second, first, start=ModelStart(old.featurizer, old.label_names))
    assert (new.label_names, lists(new.train.labels)) == (["pot", "tea", "ink"], [[2], [1]])
    assert new.featurizer.vocabulary == old.featurizer.vocabulary | {"black": 3}
    np.testing.assert_array_equal(matrix(new.val.features.bags, 4), matrix(old.train.features.bags, 4))
    with pytest.raises(UserError, match="init_from takes text input, but the data holds sparse features"):
        load_files(SAMPLES / "kitchen.xmc.txt", start=ModelStart(old.featurizer, old.label_names))


def test_a_sparse_model_to_start_from_grows_and_keeps_its_numbering(tmp_path):
    first, second = write(tmp_path, "0 1:1 2:1\n1 2:1\n", "first"), write(tmp_path, "1 1:1 4:1\n", "second")
    old = load_files(first, first, index_base=1, label_names=write(tmp_path, "tea\nink\n"))
    new = load_files(second, second, start=ModelStart(old.featurizer, old.label_names))
    assert (named_labels(new, new.train), lists(new.train.features.bags)) == ([["ink"]], [[0, 3]])
    np.testing.assert_array_equal(new.featurizer.idf[:2], old.featurizer.idf)


def test_labels_that_look_alike_get_a_warning(tmp_path, caplog):
    load_files(write(tmp_path, "__label__Tea green\n__label__tea. leaf\n"))
    assert "'Tea' and 'tea.' count as two labels" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": None}, "set data.train=FILE"),
        ({"test": SAMPLES / "kitchen.xmc.txt"}, "holds sparse features, but the files before it hold text"),
        ({"label_texts": SAMPLES / "queries.txt"}, "has a text for none of the training labels"),
        ({"label_texts": SAMPLES / "queries.txt", "label_names": NAMES}, "has 3 texts, but .* has 10 names"),
        ({"min_count": 99}, "no training row has any word"),
        ({"text_columns": "labels"}, "cannot be both"),
        ({"format": "excel"}, "format must be auto or one of"),
        ({"val_fraction": 5}, "val_fraction must be"),
        ({"bigrams": True}, "unknown data option bigrams"),
    ],
)
def test_a_mistake_gets_a_message(options, message):
    with pytest.raises(UserError, match=message):
        load_files(**{"train": SAMPLES / "kitchen.csv"} | options)


def test_the_config_offers_every_option():
    config = yaml.safe_load((SAMPLES.parents[1] / "conf/data/files.yaml").read_text(encoding="utf-8"))
    options = {field.name for group in (ReadOptions, SplitOptions, FeatureOptions) for field in fields(group)}
    assert options - set(config) == {"labels_file", "found"}


def test_reading_does_not_import_torch():
    code = (
        "import sys; from topk_train.data import files, wordnet; import topk_train.kernels.sparse_text;"
        "[files.load_files(path) for path in sys.argv[1:]]; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, SAMPLES / "kitchen.csv", SAMPLES / "kitchen.xmc.txt"], check=True)


@pytest.mark.parametrize(
    ("train", "test", "sizes"),
    [
        ("cooking/cooking.train", "cooking/cooking.valid", (12_404, 3_000, 735)),
        ("bibtex/train.xmc.txt.gz", "bibtex/test.xmc.txt.gz", (4_880, 2_515, 159)),
        ("delicious/train.xmc.txt.gz", "delicious/test.xmc.txt.gz", (12_920, 3_185, 983)),
    ],
)
def test_real_sets_have_their_published_sizes(real_data, train, test, sizes):
    dataset = load_files(real_data / train, test=real_data / test, cache=False)
    assert (len(dataset.train) + len(dataset.val), len(dataset.test), dataset.num_labels) == sizes
