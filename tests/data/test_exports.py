"""What other programs export is read as they meant it, or refused; and names that only look odd stay as they are."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest

from tests.data.test_reading_rules import PAIRS, TAGS, labels_of, queries, table
from tests.data.written import rows_of, write
from topk_train.data.files import load_files
from topk_train.data.reading.streams import ReadOptions, read_chunks
from topk_train.errors import UserError

ROWS = [("green leaf", ["tea", "hot"]), ("pen", ["ink"])]
FRAME = pd.DataFrame(ROWS, columns=["text", "labels"])


@pytest.mark.parametrize(
    "content",
    [
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table", "records")),
        FRAME.to_json(indent=2),
        json.dumps(FRAME.to_dict("list")),
        json.dumps({"version": "1", "data": FRAME.to_dict("records")}),
        "| text | labels |\n|---|:-:|\n| green leaf | tea, hot |\n| pen | ink |\n",
        "idx,sms,labels,label_text\n0,green leaf,tea|hot,Tea\n1,pen,ink,Ink\n",
    ],
    ids=range(10),
)
def test_exported_tables_give_the_same_rows(tmp_path, content):
    path = write(tmp_path, content)
    assert rows_of(path) == ROWS
    assert rows_of(path, need_labels=False) == [("green leaf", []), ("pen", [])]


@pytest.mark.parametrize(
    "cells",
    [
        ["[np.str_('tea'), np.str_('hot')]", "[np.str_('ink')]", "[]"],
        ["array(['tea', 'hot'], dtype=object)", "array(['ink'], dtype='<U3')", "array([], dtype=object)"],
        ["frozenset({'tea', 'hot'})", "frozenset({'ink'})", "frozenset()"],
        ['c("tea", "hot")', "ink", "character(0)"],
        ["['tea', nan, 'hot']", "['ink', None]", "[nan]"],
        ["&lt;tea&gt;&lt;hot&gt;", "&lt;ink&gt;", ""],
        ["[tea][hot]", "[ink]", ""],
        ["[[tea]] [[hot]]", "[[ink]]", ""],
        ["'tea', 'hot'", "'ink'", ""],
    ],
    ids=range(9),
)
def test_lists_as_programs_print_them(tmp_path, cells):
    assert labels_of(tmp_path, cells) == [["tea", "hot"], ["ink"], []]


def test_what_cannot_hold_a_space_is_split_there_and_remarks_are_not_split(tmp_path):
    assert labels_of(tmp_path, ["http://x/a gnd:40-5"]) == [["http://x/a", "gnd:40-5"]]
    assert labels_of(tmp_path, ["Mercury (planet, inner),sun"]) == [["Mercury (planet, inner)", "sun"]]


def test_marks_and_numbers_in_other_spellings(tmp_path):
    assert labels_of(tmp_path, [list(row) for row in np.eye(3, dtype=int)]) == [["0"], ["1"], ["2"]]
    path = write(tmp_path, "text,tea,ink\nleaf,Yes,0.00\npen,F,x\n")
    assert rows_of(path, label_columns="tea,ink") == [("leaf", ["tea"]), ("pen", ["ink"])]
    assert labels_of(tmp_path, ["1.0", ""], "label", label_names=write(tmp_path, "tea\nink")) == [["ink"], []]


@pytest.mark.parametrize(
    "names",
    [
        ["C++", "C#", "C", "C/C++", "Food & Drink", "Food", "Drink", "Washington, D.C.", "tea (drink)", "set()"],
        [f"{who}/{what}" for who in ("Men", "Women", "Kids", "Baby") for what in TAGS],
        [f"{who} {what}" for who in ("Men", "Women", "Kids", "Baby") for what in TAGS],
        ["[Bug]", "[Feature]", "[Docs]"],
        ["<positive>", "<negative>"],
        ["[0, 10)", "[10, 20)", "[20, 30]"],
    ],
    ids=range(6),
)
def test_names_that_only_look_odd_stay_whole(tmp_path, names):
    dataset = load_files(write(tmp_path, table(names * 5, "category")))
    assert sorted(dataset.label_names) == sorted(names)
    later = read_chunks(write(tmp_path, table(names[-1:], "category")), ReadOptions().for_model(dataset.featurizer))
    assert next(later).labels == [names[-1:]]


def test_a_plural_column_of_names_with_commas_gets_a_warning(tmp_path, caplog):
    labels_of(tmp_path, list(map(",".join, PAIRS)) * 5)
    assert not caplog.text
    labels_of(tmp_path, ["Paris, France", "Paris, Texas", "Austin, Texas", "London"] * 5)
    assert "line 2: 'Paris, France' is split at commas" in caplog.text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *(([*TAGS, *map(mark.join, PAIRS)], f"label_separator='{mark}'") for mark in ("::", "、", "_")),
        ([f"{tag}:0.{row}1,pen:0.5" for row, (tag, _) in enumerate(PAIRS)], "hold scores"),
        ([f"{row:06b}" for row in range(1, 30)], "strings of 0 and 1"),
    ],
    ids=range(5),
)
def test_other_misread_labels_are_refused(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        load_files(write(tmp_path, table(cells * 4)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"model_type": "bert", "id2label": {"1": "ink", "0": "tea"}}'),
        ("features.json", '{"names": ["tea", "ink"], "_type": "ClassLabel"}'),
        ("names.txt", "id\tname\n0\ttea\n1\tink\n"),
        ("names.txt", "0 tea\n1 ink\n"),
        ("names.txt", "1: ink\n0: tea\n"),
        ("names.csv", ',0\n0,"tea"\n1,ink\n'),
        ("names.csv", "label,label_text\n0,tea\n1,ink\n"),
        ("names.csv", "code,description\n1,ink\n0,tea\n"),
    ],
)
def test_exported_vocabularies_name_the_numbers(tmp_path, name, content):
    assert labels_of(tmp_path, [0, 1], label_names=write(tmp_path, content, name)) == [["tea"], ["ink"]]


@pytest.mark.parametrize("names", [["1 star", "2 stars"], ["1,000-5,000", "5,000+"], ["0 stars", "1 star", "2 stars"]])
def test_names_may_start_with_a_number(tmp_path, names):
    assert labels_of(tmp_path, [1], label_names=write(tmp_path, "\n".join(names), "names.csv")) == [[names[1]]]


def test_a_header_that_repeats_column_names_is_no_row(tmp_path):
    assert rows_of(write(tmp_path, "Text,Label\npen,ink\n"), column_names="text,label") == [("pen", ["ink"])]


class CountingPipe(io.BytesIO):
    """Hands over a little at a time, as a pipe does."""

    def read1(self, size=-1):
        return super().read1(min(size, 4096))


@pytest.mark.parametrize(
    ("start", "line", "end", "last"),
    [
        ("", '{"text": "green leaf"}\n', '{"title": "A", "text": "pen"}\n', "A pen"),
        ("id,text\n", "1,green leaf\n", '2,"a,\nb"\n', "a,\nb"),
        ("id,text\n", '1,"green leaf"\n', "2,pen,,\n", "pen"),
        ("id\ttext\n", "1\tgreen leaf\n", '2\t"Hi" she said\n', '"Hi" she said'),
    ],
)
def test_piped_queries_are_read_as_they_come(tmp_path, monkeypatch, start, line, end, last):
    content = (start + line * 9000 + end).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe := CountingPipe(content)))
    chunks = read_chunks("-", need_labels=False)
    texts = list(next(chunks).inputs)
    assert pipe.tell() < len(content) / 2
    texts += [text for chunk in chunks for text in chunk.inputs]
    assert texts == ["green leaf"] * 9000 + [last]


def test_a_late_quote_in_piped_queries_cannot_swallow_rows(tmp_path, monkeypatch):
    dataset = load_files(write(tmp_path, table(["tea", "ink"])))
    content = "id\ttext\n" + "1\tgreen leaf\n" * 9000 + '2\t"A pen\n3\tA 12"\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(CountingPipe(content.encode())))
    with pytest.raises(UserError, match="line 9002: a quote opens"):
        queries(dataset, "-")
