"""Random datasets, written in every format and spelling, are read back; and damaged files get a message."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.written import SAMPLES, rows_of, write
from topk_train.data.reading import source
from topk_train.data.reading.formats import json_records, records
from topk_train.data.reading.label_files import read_label_names, read_label_texts
from topk_train.data.reading.tally import Tally
from topk_train.errors import UserError

NAMES = ["tea", "hot", "café", "c++", "茶", "a-b", "x.y", "R&D", "9x", "cup"]
WORDS = [
    "green",
    "leaf,",
    "thé",
    '"so"',
    '5"',
    "a;b",
    "it's",
    "x|y",
    "日本",
    "back\\slash",
    "[1]",
    "tab\tbed",
    "new\nline",
]
STRING_CELLS = {
    "bar": "|".join,
    "comma": ", ".join,
    "semicolon": ";".join,
    "lines": "\n".join,
    "json": json.dumps,
    "python": repr,
    "tuple": lambda names: repr(tuple(names)),
    "numpy": lambda names: str(np.array(names)),
    "bare": lambda names: f"[{', '.join(names)}]",
    "postgres": lambda names: "{" + ",".join(names) + "}",
    "angles": lambda names: "".join(f"<{name}>" for name in names),
}
TYPED_CELLS = {"list": list, "objects": lambda names: [{"uri": name} for name in names]}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
COMPRESSORS = [bytes, bytes, gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]


def as_table(records, rng):
    content = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.DictWriter(
        content, list(records[0]), delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(records)
    return content.getvalue()


def as_parquet(records, rng):
    pq.write_table(pa.Table.from_pylist(records), content := io.BytesIO(), row_group_size=rng.randrange(1, 30))
    return content.getvalue()


def as_xlsx(records, rng):
    book = openpyxl.Workbook()
    for row in [records[0], *(record.values() for record in records)]:
        book.active.append(list(row))
    book.save(content := io.BytesIO())
    return content.getvalue()


WRITERS = {
    "table": as_table,
    "jsonl": lambda records, rng: "".join(json.dumps(one, ensure_ascii=rng.random() < 0.5) + "\n" for one in records),
    "json": lambda records, rng: json.dumps(records, indent=rng.choice([None, 1])),
    "parquet": as_parquet,
    "xlsx": as_xlsx,
}


def random_rows(rng, words=WORDS):
    rows = [
        (" ".join(rng.choices(words, k=rng.randrange(1, 6))), rng.sample(NAMES, rng.randrange(4))) for _ in range(25)
    ]
    return rng.sample([*rows, (" ".join(words), NAMES[:2])], 26)


def saved(folder, content, rng):
    if isinstance(content, str):
        content = content.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS))
    return write(folder, rng.choice(COMPRESSORS)(content), "rows")


@pytest.fixture
def small_blocks(monkeypatch):
    def choose(rng):
        monkeypatch.setattr(source, "BLOCK_BYTES", rng.choice([40, 300, 1 << 20]))
        monkeypatch.setattr(records, "KEPT_BYTES", rng.choice([0, 1 << 20]))

    return choose


@pytest.mark.parametrize("format", WRITERS)
def test_tables_are_read_back_in_every_spelling(tmp_path, small_blocks, format):
    spellings = STRING_CELLS | ({} if format in ("table", "xlsx") else TYPED_CELLS)
    for seed, (spelling, cell) in enumerate([*spellings.items()] * (1 if format == "xlsx" else 4)):
        small_blocks(rng := random.Random(seed))
        rows, columns = random_rows(rng), rng.sample(["id", rng.choice(["text", "Body"]), "tags"], 3)
        cells = [{"id": row, "tags": cell(labels)} for row, (_, labels) in enumerate(rows)]
        table = [{name: own.get(name, text) for name in columns} for own, (text, _) in zip(cells, rows, strict=True)]
        assert rows_of(saved(tmp_path, WRITERS[format](table, rng), rng)) == rows, (seed, spelling)


@pytest.mark.parametrize("seed", range(6))
def test_numbered_labels_are_read_back_from_lines_vectors_and_columns(tmp_path, small_blocks, seed):
    small_blocks(rng := random.Random(seed))
    rows = [
        (text, sorted(labels, key=NAMES.index))
        for text, labels in random_rows(rng, [word for word in WORDS[:-2] if word != '"so"'])
    ]
    marks = [(text, {name: int(name in labels) for name in NAMES}) for text, labels in rows]
    names = {"label_names": write(tmp_path, "\n".join(NAMES), "names")}
    numbered = [(text, list(map(NAMES.index, labels))) for text, labels in rows]
    for content, options in [
        ("".join(f"{' '.join('__label__' + name for name in labels)} {text}\n" for text, labels in rows), {}),
        ("".join(f"{','.join(map(str, numbers))}\t{text}\n" for text, numbers in numbered), names),
        ("labels\ttext\n" + "".join(f"{np.array(numbers, int)}\t{text}\n" for text, numbers in numbered), names),
        (json.dumps([{"text": text, "label": list(row.values())} for text, row in marks]), names),
        (as_table([{"text": text} | row for text, row in marks], rng), {"label_columns": NAMES}),
    ]:
        assert rows_of(saved(tmp_path, content, rng), **options) == rows, content


def test_arrow_and_python_read_json_lines_alike(tmp_path, monkeypatch):
    rng, values = random.Random(0), ["a", "2024-01-01", 7, 2**63, 2.5, True, None, ["a"], [1], []]
    monkeypatch.setattr(source, "BLOCK_BYTES", 100)

    def line():
        return json.dumps({"id": rng.choice(values[:5]), "text": rng.choice(values[:2]), "labels": rng.choice(values)})

    path = write(tmp_path, "".join(f"{line()}\n" * rng.randrange(1, 5) for _ in range(200)))
    quick = rows_of(path)
    monkeypatch.setattr(json_records, "_arrow_frame", lambda *_: None)
    assert rows_of(path) == quick


def test_a_tally_keeps_the_same_exact_counts_in_any_order():
    batches, tallies = [{str(number % 700): 1} for number in range(1400)], [Tally(100), Tally(100)]
    for tally, order in zip(tallies, (batches, random.Random(0).sample(batches, 1400)), strict=True):
        for batch in order:
            tally.add(batch)
    assert tallies[0].counts == tallies[1].counts and set(tallies[0].counts.values()) == {2}
    assert 25 < len(tallies[0].counts) <= 100


def fuzz(folder, trials, seed):
    """Reads damaged files, and counts those that gave rows. Any error but a `UserError` is passed on."""
    rng, rows = random.Random(seed), random_rows(random.Random(0))[:6]
    tables = [[{"text": text, "tags": cell(labels)} for text, labels in rows] for cell in STRING_CELLS.values()]
    samples = [WRITERS[name](table, rng).encode() for table in tables for name in ("table", "json", "jsonl")]
    samples += [path.read_bytes()[:400] for path in sorted(SAMPLES.iterdir())] + [as_parquet(tables[0], rng)]
    samples += [
        b"@relation 'r: -C 1'\n@attribute a {0,1}\n@attribute b real\n@data\n" + row for row in (b"1,2", b"{0 1}")
    ]
    pieces = [bytes([byte]) for byte in b"\"',;|\t\n\r\0\\[]{}()<>:# 01e-\xff\xc3"] + [
        b"null",
        b"\xef\xbb\xbf",
        b"[" * 999,
    ]
    succeeded = 0
    for _ in range(trials):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 0, 1, 9, 999])] = rng.choice([b"", *pieces])
        path = write(folder, bytes(data), rng.choice(["rows", "rows.csv", "rows.json"]))
        with suppress(UserError):
            rng.choice([read_label_names, read_label_texts, lambda path: rows_of(path, need_labels=False)])(path)
        try:
            succeeded += bool(rows_of(path))
        except UserError as error:
            assert str(path) in str(error), data
    return succeeded


def test_damaged_files_are_read_or_refused_with_their_name(tmp_path):
    assert 60 < fuzz(tmp_path, trials=600, seed=0) < 540


def test_reading_imports_no_large_library(tmp_path):
    rows = [{"text": "a", "price": 1.5, "labels": "b"}]
    paths = [write(tmp_path, WRITERS[name](rows, random.Random(0)), name) for name in WRITERS]
    code = (
        "import sys; from topk_train.data.reading.streams import *\n"
        "for path in sys.argv[1:]: list(read_chunks(path, ReadOptions(text_columns='text', number_columns='price')))\n"
        "assert not {'torch', 'pandas', 'sklearn', 'pytorch_lightning', 'scipy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
