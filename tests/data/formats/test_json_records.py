import json

import pytest

from tests.data.written import rows_of, write
from topk_train.data.reading.streams import read_chunks
from topk_train.errors import UserError

RECORDS = [{"text": "green", "labels": ["tea", 7]}, {"Text": "pen", "LABELS": "ink"}, {"text": None}]
ROWS = [("green", ["tea", "7"]), ("pen", ["ink"]), ("", [])]


@pytest.mark.parametrize(
    "content",
    [
        "\n\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=1),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        "```json\n// exported\n" + "\n".join(map(json.dumps, RECORDS)) + "\n```",
    ],
)
def test_lines_and_arrays_give_the_same_rows(tmp_path, content):
    assert rows_of(write(tmp_path, content)) == ROWS


def test_what_python_writes_beyond_json_is_read(tmp_path):
    record = {"text": float("nan"), "labels": [3.0, float("nan"), " cafe\u0301 ", "\ud83d", True]}
    assert rows_of(write(tmp_path, json.dumps(record))) == [("", ["3", "café", "?", "true"])]


def test_records_may_hold_features(tmp_path):
    assert rows_of(write(tmp_path, '{"features": {"3": 0.5}, "label": "a"}')) == [({3: 0.5}, ["a"])]
    assert rows_of(write(tmp_path, '{"embedding": [1, 0.5], "label": "a"}')) == [([1, 0.5], ["a"])]
    assert rows_of(write(tmp_path, "[1, 0.5]\n[2, 0]\n"), need_labels=False) == [([1, 0.5], []), ([2, 0], [])]
    assert rows_of(write(tmp_path, '{"3": 0.5}\n'), need_labels=False) == [({3: 0.5}, [])]


def test_chunks_keep_order_and_ids(tmp_path):
    content = "".join(json.dumps({"id": row, "text": str(row), "labels": [row]}) + "\n" for row in range(2100))
    chunks = list(read_chunks(write(tmp_path, content), chunk_rows=1000))
    assert max(map(len, chunks)) == 1000
    rows = [row for chunk in chunks for row in zip(chunk.ids, chunk.inputs, chunk.labels, strict=True)]
    assert rows == [(row, str(row), [str(row)]) for row in range(2100)]


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"text": "b", "labels": ["y"]', "line 2: not valid JSON"),
        ("[" * 100_000, "line 2: not valid JSON"),
        ("17", "line 2: expected an object"),
        ('{"txt": "b", "labels": ["y"]}', "line 2: the record has no 'text'"),
        ('{"text": "b", "labels": [["y"]]}', "line 2, 'labels': a label must be a string, a number"),
        ('{"text": [1, 2], "labels": ["y"]}', "line 2, 'text': expected text"),
    ],
    ids=range(6),
)
def test_a_faulty_record_names_its_line(tmp_path, second_line, message):
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path, '{"text": "a", "labels": ["x"]}\n' + second_line))
