import bz2
import gzip
import io
import lzma
import sys
import tracemalloc

import pytest

from tests.data.written import SAMPLES, rows_of, write
from topk_train.data.reading import source
from topk_train.data.reading.streams import read_chunks
from topk_train.errors import UserError

SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
    "windows": lambda text: text.replace("\n", "\r\n").encode() + b"\x1a",
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines at the end": lambda text: (text + "\n \n").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", ["kitchen.csv", "kitchen.jsonl", "kitchen.fasttext.txt", "kitchen.xmc.txt"])
def test_how_a_file_is_saved_does_not_change_its_rows(tmp_path, monkeypatch, name, way):
    expected = rows_of(SAMPLES / name)
    monkeypatch.setattr(source, "HEAD_BYTES", 333)  # Blocks then end inside lines, characters and \r\n.
    monkeypatch.setattr(source, "BLOCK_BYTES", 37)
    path = write(tmp_path, SAVED_AS[way]((SAMPLES / name).read_text(encoding="utf-8")), "no-extension")
    assert len(expected) == 24
    assert rows_of(path) == expected


def test_another_encoding_is_named_and_never_guessed(tmp_path):
    path = write(tmp_path, "__label__a tea\n__label__b café\n".encode("cp1252"))
    with pytest.raises(UserError, match="line 2: byte 0xe9 is not UTF-8.*encoding=cp1252"):
        rows_of(path)
    assert rows_of(path, encoding="cp1252")[1] == ("café", ["b"])


def test_queries_keep_their_lines(tmp_path):
    path = write(tmp_path, "title, author and year\n\nstray\rreturn and\u2028separator\nlast")
    texts = [text for text, _ in rows_of(path, need_labels=False)]
    assert texts == ["title, author and year", "", "stray\rreturn and\u2028separator", "last"]


def test_standard_input_is_read_without_seeking(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"__label__a tea\n"))))
    assert rows_of("-") == [("tea", ["a"])]


def test_globs_and_lists_are_read_in_order(tmp_path):
    for name in ("b", "a", "[c]"):
        write(tmp_path, f"__label__x {name}\n", f"{name}.txt")
    rows = rows_of([tmp_path / "[c].txt", f"{tmp_path}/?.txt"])
    assert [text for text, _ in rows] == ["[c]", "a", "b"]
    with pytest.raises(UserError, match="no such file"):
        rows_of(f"{tmp_path}/*.csv")
    with pytest.raises(UserError, match="is a folder"):
        rows_of(tmp_path)


def test_an_endless_line_is_refused_at_the_limit(tmp_path):
    path = write(tmp_path, gzip.compress(b"__label__a tea\n" + b"x" * (source.MAX_LINE_BYTES + 1), 1))
    with pytest.raises(UserError, match="line 2: the line is over the limit of 16,777,216 bytes"):
        rows_of(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"__label__a tea\n" * 99)[:-9], "cut short"),
        (b"", "there are no rows"),
        (b"text,labels\n", "there are no rows"),
        (b"\x80\x04\x95", "a pickle"),
        (b"PK\x03\x04xl/workbook.xml", "save the sheet as CSV"),
        (b"PAR1\x15 and no more", "cannot read it as Parquet"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x7fELF\0\0\0\0", "binary"),
    ],
)
def test_a_file_that_holds_no_rows_says_why(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path, content))


@pytest.mark.parametrize(
    ("header", "row"),
    [("text,label\n", '"TEXT",a\n'), ("label\ttext\n", "a\tTEXT\n"), ("", '{"text": "TEXT"}\n'), ("", "TEXT\n")],
)
def test_streaming_holds_a_small_part_of_the_file(tmp_path, monkeypatch, header, row):
    monkeypatch.setattr(source, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("topk_train.data.reading.formats.records._BATCH_CHARACTERS", 1 << 16)
    path = write(tmp_path, header + row.replace("TEXT", "green leaf " * 400) * 2000)
    tracemalloc.start()
    try:
        num_rows = sum(map(len, read_chunks(path, need_labels=False)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert num_rows == 2000
    assert peak < path.stat().st_size / 4
