"""Real exports are read rightly, or refused with their cause, whatever the order of their rows."""

import csv
import io
import json
import logging
import sys

import openpyxl
import pytest

from tests.data.written import named_labels, rows_of, write
from topk_train.data.files import load_files
from topk_train.data.in_memory import from_arrays, model_inputs
from topk_train.data.reading import source
from topk_train.data.reading.formats import records
from topk_train.data.reading.streams import ReadOptions, read_chunks, read_frames
from topk_train.errors import UserError

STRAY_QUOTES = 'labels\ttext\ntea\t"Green leaf.\nink\tA pen.\noak\tA 12"\nelm\tA tree.\nash\tGrey.\n'
TAGS = ["tea", "hot", "ink", "pen", "oak", "elm"]
PAIRS = [(first, second) for first in TAGS for second in TAGS if first != second]


def table(cells, column="labels"):
    content = io.StringIO()
    csv.writer(content).writerows([("text", column), *((f"word{row}", cell) for row, cell in enumerate(cells))])
    return content.getvalue()


def labels_of(folder, cells, column="labels", **options):
    return [labels for _, labels in rows_of(write(folder, table(cells, column), "rows.csv"), **options)]


def queries(dataset, path):
    chunks = list(read_chunks(path, ReadOptions().for_model(dataset.featurizer), need_labels=False))
    return [text for chunk in chunks for text in chunk.inputs]


@pytest.mark.parametrize("delimiter", "\t,")
def test_quotes_that_may_swallow_rows_stop_with_both_readings(tmp_path, delimiter):
    path = write(tmp_path, STRAY_QUOTES.replace("\t", delimiter))
    with pytest.raises(UserError, match="line 2: a quote opens(.|\n)*quoting=csv(.|\n)*quoting=none reads 3 rows"):
        rows_of(path, need_labels=False)
    assert [len(rows_of(path, quoting=quoting)) for quoting in ("csv", "none")] == [3, 5]
    assert len(queries(load_files(path, quoting="none"), path)) == 5


def test_a_late_row_decides_the_quoting_of_an_early_one(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 16)
    rows = ['a\t"Hi"\n', *["b\tplain\n"] * 300, 'c\t"Hi" she said\n']
    for order in (rows, rows[::-1]):
        assert ('"Hi"', ["a"]) in rows_of(write(tmp_path, "label\ttext\n" + "".join(order)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[ 6 22]", "[7]", "[]"], [["6", "22"], ["7"], []]),
        (["[green tea, hot]", "[ink]"], [["green tea", "hot"], ["ink"]]),
        (["('tea', 'hot')", "('ink',)", "()"], [["tea", "hot"], ["ink"], []]),
        (["{'tea', 'hot'}", "set()"], [["tea", "hot"], []]),
        (['{tea,"hot, very"}', "{ink}"], [["tea", "hot, very"], ["ink"]]),
        (['c("tea", "hot")', "ink"], [["tea", "hot"], ["ink"]]),
        (["<tea><hot>", "<c++>"], [["tea", "hot"], ["c++"]]),
        (["<http://x/a> <http://x/b>", "<http://x/c>"], [["http://x/a", "http://x/b"], ["http://x/c"]]),
        (["[{'id': 18, 'name': 'Drama'}]", "{'tea': 1, 'ink': 0}"], [["Drama"], ["tea"]]),
        (["[0 1 0]", "[1. 0. 1.]", ""], [["1"], ["0", "2"], []]),
        (["[deleted]", "tea", "<unk>", "ink", "oak"], [["[deleted]"], ["tea"], ["<unk>"], ["ink"], ["oak"]]),
    ],
)
@pytest.mark.parametrize("column", ["label", "tags"])
def test_lists_are_read_in_any_spelling(tmp_path, cells, expected, column):
    assert labels_of(tmp_path, cells, column) == expected


@pytest.mark.parametrize("stray", ["salt &amp; pepper", "tl;dr", "a|b"])
def test_a_stray_character_does_not_become_the_separator(tmp_path, stray):
    read = labels_of(tmp_path, [*map(",".join, PAIRS), f"tea,{stray}"])
    assert read == [*map(list, PAIRS), ["tea", stray]]


def test_two_plausible_separators_stop_with_a_line_under_each(tmp_path):
    with pytest.raises(UserError, match=r"separator=';' reads .*line 32 as \['tea', 'hot'\]\n.*',' reads .*line 2 as"):
        labels_of(tmp_path, [*map(",".join, PAIRS), "tea;hot", "tea", "hot"])


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_what_comes_late_counts_for_every_row_and_file(tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(source, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(records, "KEPT_BYTES", kept_bytes)
    early = write(tmp_path, '{"text": "a", "tags": "Home, Garden"}\n' * 2100, "a.jsonl")
    late = write(tmp_path, '{"text": "b", "title": "T", "tags": "Books|Music"}\n', "b.jsonl")
    joined = write(tmp_path, early.read_text() + late.read_text(), "c.jsonl")
    expected = [("a", ["Home, Garden"])] * 2100 + [("T b", ["Books", "Music"])]
    assert rows_of(joined) == rows_of([early, late]) == expected


def test_vectors_of_0_and_1_mark_labels_by_position(tmp_path):
    marks = [[int(place == row % 6) for place in range(6)] for row in range(12)]
    path = write(tmp_path, "".join(json.dumps({"text": "wave", "label": row}) + "\n" for row in marks))
    assert load_files(path).num_labels == from_arrays(["wave"] * 12, marks).num_labels == 6
    assert rows_of(path, label_names=write(tmp_path, "\n".join(TAGS), "names"))[3] == ("wave", ["pen"])
    with pytest.raises(UserError, match="line 3.*of 3 to 4 entries"):
        labels_of(tmp_path, ["[0,1,0]", "[0,1,0,0]"])


def test_columns_of_0_and_1_are_read_when_listed(tmp_path):
    path = write(tmp_path, "id,comment_text,toxic,threat\na,rude,1,0\nb,worse,1,1\nc,kind,0,0\n", "train.csv")
    with pytest.raises(UserError, match="label_columns=A,B,C"):
        rows_of(path)
    expected = [("rude", ["toxic"]), ("worse", ["toxic", "threat"]), ("kind", [])]
    assert rows_of(path, label_columns="toxic,threat") == expected
    assert queries(load_files(path, label_columns="toxic,threat"), path) == ["rude", "worse", "kind"]
    with pytest.raises(UserError, match="line 2, 'toxic': expected 0 or 1, but got '-1'"):
        rows_of(write(tmp_path, "text,toxic\nrude,-1\n"), label_columns="toxic")


@pytest.mark.parametrize(
    ("cells", "column", "message"),
    [
        (list(map(" ".join, PAIRS)), "labels", r"line \d+: 2\d of 2\d labels seem(.|\n)*label_separator=space"),
        (list(map("|".join, PAIRS)), "label", r"label_separator='\|'"),
        ([f'["[{a}, {b}]"]' for a, b in PAIRS], "labels", "lists or parts of lists"),
        ([f"case{row}" for row in range(80)], "label", "a label of their own"),
        (["tea|hot"] * 20, "labels", "every row has the same labels"),
        (list(map(";#".join, PAIRS)), "labels", "start with '#'.*set label_separator"),
    ],
    ids=range(6),
)
def test_labels_that_cannot_be_meant_are_refused_unless_allowed(tmp_path, caplog, cells, column, message):
    path = write(tmp_path, table(cells, column), "rows.csv")
    with pytest.raises(UserError, match=message):
        load_files(path)
    caplog.clear()
    assert load_files(path, check_labels=False).num_labels > 1 and "WARNING" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ["very good", "good", "neutral", "bad", "very bad"],
        ["-3", "-2", "-1", "0", "1", "2", "3"],
        ["<=50K", ">50K", "[0, 10)", "(10, 20]", ":)", ":(", "a) yes"],
        ["Home, Garden", "New York", "York", "Sci/Tech", "C++", "Python (language)"],
    ],
)
def test_ordinary_names_raise_no_doubt(tmp_path, caplog, names):
    lines = [json.dumps({"text": "word", "labels": [name]}) for name in names * 20]
    assert sorted(load_files(write(tmp_path, "\n".join(lines))).label_names) == sorted(names)
    assert "WARNING" not in caplog.text


def test_the_log_shows_rows_as_understood_and_the_commonest_labels(tmp_path, caplog):
    caplog.set_level(logging.INFO, "topk_train")
    path = write(tmp_path, table(["<tea><hot>", "<tea>", "<ink>"]))
    load_files(path, path)
    assert "'word0' -> ['hot', 'tea']" in caplog.text and "labels: 'tea' (2), 'hot' (1), 'ink' (1)" in caplog.text


def test_ids_labels_and_text_with_no_header_need_their_names_once(tmp_path):
    path = write(tmp_path, "1\ttea hot\tgreen leaf\n2\tink\tpen\n")
    with pytest.raises(UserError, match="line 1.*column_names=id,labels,text"):
        rows_of(path)
    dataset = load_files(path, path, column_names="id,labels,text", label_separator="space")
    assert named_labels(dataset, dataset.train) == [["hot", "tea"], ["ink"]]
    for content in (path.read_text(), "green leaf\npen\n", "id,text\n1,green leaf\n2,pen\n"):
        assert queries(dataset, write(tmp_path, content, "queries.txt")) == ["green leaf", "pen"]


@pytest.mark.parametrize("form", ["{}\n{}", "[{},{}]"])
def test_long_numbers_stay_exact(tmp_path, form):
    numbers = [89014103211118510720, 89014103211118510721]
    content = form.format(*(json.dumps({"id": number, "text": "a", "label": number}) for number in numbers))
    (chunk,) = read_chunks(write(tmp_path, content))
    assert chunk.ids == [labels[0] for labels in chunk.labels] == list(map(str, numbers))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.tsv", "<http://x/b>\tink\n<http://x/a>\ttea\n"),
        ("v.csv", "uri,label_en,label_fi\nhttp://x/b,ink,muste\nhttp://x/a,tea,tee\n"),
        ("v.csv", "id,name\nhttp://x/b,ink\nhttp://x/a,tea\n"),
    ],
)
def test_a_vocabulary_names_its_ids_also_for_later_files(tmp_path, name, content):
    rows = [{"text": "leaf", "subjects": [{"uri": "http://x/a"}]}, {"text": "pen", "subjects": [{"uri": "http://x/b"}]}]
    path, vocabulary = write(tmp_path, json.dumps(rows)), write(tmp_path, content, name)
    dataset = load_files(path, path, label_names=vocabulary)
    assert (dataset.label_names, named_labels(dataset, dataset.train)) == (["ink", "tea"], [["tea"], ["ink"]])
    assert next(read_chunks(path, ReadOptions().for_model(dataset.featurizer))).labels == [["tea"], ["ink"]]
    assert load_files(path, path, label_texts=vocabulary).num_labels == 2


@pytest.mark.parametrize("content", ["7\ttea\n1\tink\n", '{"7": "tea", "1": "ink"}'])
def test_numbered_ids_need_not_count_from_0(tmp_path, content):
    names = write(tmp_path, content, "names")
    for content in ("7\tleaf\n1\tpen\n", "text,label\nleaf,7\npen,1\n"):
        assert rows_of(write(tmp_path, content), label_names=names) == [("leaf", ["tea"]), ("pen", ["ink"])]


def test_a_list_of_names_may_have_numbers_after_them_but_must_fit_the_rows(tmp_path):
    path = write(tmp_path, "text,label\nleaf,tea\npen,ink\n")
    for content in ("ink\t0\ntea\t1\n", "ink\t812\ntea\t97\n", '{"ink": 0, "tea": 1}'):
        assert load_files(path, path, label_names=write(tmp_path, content, "names")).label_names == ["ink", "tea"]
    with pytest.raises(UserError, match="names, line 1: no training row has 'ink = black'"):
        load_files(path, label_names=write(tmp_path, "ink = black\ntea = green\n", "names"))


def test_a_list_that_numpy_shortened_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 2, 'labels': the list .* was shortened"):
        labels_of(tmp_path, ["[0 0 1 ... 0 0 0]"])


def test_a_model_remembers_the_columns_that_were_found(tmp_path):
    dataset = load_files(write(tmp_path, "product_name,label\nleaf,tea\npen,ink\n"))
    for name, content in [
        ("q.csv", "product_name,comment\nleaf,late\n"),
        ("q.txt", "comment,product_name\nlate,leaf\n"),
        ("q.csv", "product_name\nleaf\n"),
        ("q.csv", "query\nleaf\n"),
        ("q.jsonl", '{"product_name": "leaf", "comment": "late"}'),
    ]:
        assert queries(dataset, write(tmp_path, content, name)) == ["leaf"]
    assert model_inputs(dataset.featurizer, [{"product_name": "leaf", "comment": "late"}]) == ["leaf"]


def test_each_query_gets_one_row_or_a_message(tmp_path):
    dataset = load_files(write(tmp_path, table(["tea", "ink"])))
    assert queries(dataset, write(tmp_path, "query\ngreen tea\nquery\npen\n", "q.csv")) == ["green tea", "query", "pen"]
    assert queries(dataset, write(tmp_path, "10:30\n11:45\n")) == ["10:30", "11:45"]
    for content, message in [
        ("q1\tgreen tea\nq2\tpen\n", "column_names=id,text"),
        ("1\tgreen tea\n2\tpen\n", "column_names=id,text"),
        ('{"inputs": ["a", "b"]}', "one object, whose 'inputs' seems to hold the rows"),
        ('{"0": "a", "1": "b"}', 'orient="records"'),
    ]:
        with pytest.raises(UserError, match=message):
            queries(dataset, write(tmp_path, content))


def test_an_encoding_that_contradicts_the_mark_is_refused(tmp_path):
    path = write(tmp_path, "text,label\ncafé,a\n".encode("utf-8-sig"))
    with pytest.raises(UserError, match="byte-order mark says utf-8-sig, but encoding=cp1252"):
        rows_of(path, encoding="cp1252")
    assert rows_of(path, encoding="utf8") == [("café", ["a"])]


def test_a_json_array_on_one_line_may_pass_the_limit_of_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_BYTES", 100)
    monkeypatch.setattr(source, "BLOCK_BYTES", 50)
    content = json.dumps([{"text": f"é {row}", "label": row} for row in range(2000)], ensure_ascii=False)
    assert rows_of(write(tmp_path, content)) == [(f"é {row}", [str(row)]) for row in range(2000)]
    with pytest.raises(UserError, match="line 1: the JSON array is not closed"):
        rows_of(write(tmp_path, content[:-1]))


def test_a_pipe_is_surveyed_like_a_file(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 4096)
    content = table(["a, b"] * 5000 + ["c|d"]).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert [labels for _, labels in rows_of("-")] == [["a, b"]] * 5000 + [["c", "d"]]


def test_a_folder_of_documents(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    files = {"a.txt": "green\nleaf", "a.tsv": "<http://x/a>\ttea\n", "b.txt": "pen", "b.key": "ink\nblue"}
    for name, content in files.items():
        write(folder, content, name)
    assert rows_of(folder) == [("green\nleaf", ["http://x/a"]), ("pen", ["ink", "blue"])]
    assert load_files(folder, folder).num_labels == 3
    write(folder, "new", "c.txt")
    assert next(read_chunks(folder, need_labels=False)).ids == ["a.txt", "b.txt", "c.txt"]
    with pytest.raises(UserError, match="c.txt has no labels"):
        load_files(folder, folder)


def test_a_sheet_with_a_title_and_short_rows(tmp_path, caplog):
    book = openpyxl.Workbook()
    for row in (["Export"], [], ["id", "text", "labels"], [1, 'a "b"\nc', "tea|hot"], [2, "pen", 7], [3, "none"]):
        book.active.append(row)
    book.create_sheet("notes", 0).append(["read me"])
    book.save(tmp_path / "book")
    assert rows_of(tmp_path / "book") == [('a "b"\nc', ["tea", "hot"]), ("pen", ["7"]), ("none", [])]
    assert "and not ['notes']" in caplog.text


def test_arff_finds_its_labels_as_mulan_and_meka_declare_them(tmp_path):
    attributes = "".join(f"@attribute {one}\n" for one in ("a numeric", "b {0,1}", "tea {0,1}", "ink {0,1}"))
    head = f"% made up\n@relation NAME\n{attributes}@data\n"
    meka = write(tmp_path, head.replace("NAME", "'set: -C -2'") + "0.5,1,1,0\n2,0,1,1\n", "meka.arff")
    dataset = load_files(meka, meka)
    assert (dataset.num_features > 1, named_labels(dataset, dataset.train)) == (True, [["tea"], ["ink", "tea"]])
    mulan = write(tmp_path, head.replace("NAME", "set") + "{0 0.5,2 1}\n{1 1,3 1}\n", "set-train.arff")
    with pytest.raises(UserError, match="no labels were found.*label_columns"):
        rows_of(mulan)
    write(tmp_path, '<labels><label name="tea"/><label name="ink"></label></labels>', "set.xml")
    assert rows_of(mulan) == [({0: 0.5}, ["tea"]), ({1: 1}, ["ink"])]
    with pytest.raises(UserError, match="line 9: cannot read it as ARFF"):
        rows_of(write(tmp_path, mulan.read_text().replace("3 1", "9 1"), "set-test.arff"))


def test_any_table_can_be_read_as_frames(tmp_path):
    (frame,) = read_frames(write(tmp_path, "user;item\n\n007;a\n"), ReadOptions(text_columns=["user", "item"]))
    assert frame.to_records() == [{"user": "007", "item": "a"}] and frame.locate(0).endswith("line 3")
