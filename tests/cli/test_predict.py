import csv
import gzip
import io
import json
import os
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.cli.in_process import run_command
from tests.inference.sample_models import (
    SAMPLES,
    random_texts,
    save_colour_model,
    save_identity_model,
    save_indexed_model,
    save_kitchen_model,
)
from topk_train import Predictor


@pytest.fixture(scope="module")
def kitchen_dir(tmp_path_factory):
    return save_kitchen_model(tmp_path_factory.mktemp("kitchen") / "model")


def predict(capsys, **options):
    run_command("predict", **options)
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def test_lines_follow_the_input_and_match_the_library(tmp_path, capsys):
    model_dir, texts = save_indexed_model(tmp_path / "model"), random_texts(1500, seed=1)
    texts[7] = ""
    (tmp_path / "queries (1).txt").write_text("\n".join(texts) + "\n")
    lines = predict(capsys, model_dir=model_dir, input=tmp_path / "queries (1).txt", k=5)
    expected = Predictor.load(model_dir).predict(texts, k=5)
    assert lines == [{"row": row, "labels": one.labels, "scores": one.scores} for row, one in enumerate(expected)]


def test_every_format_gives_the_same_answers_with_ids_where_there_are_some(kitchen_dir, capsys):
    jsonl, table, fasttext = (
        predict(capsys, model_dir=kitchen_dir, input=SAMPLES / f"kitchen.{ending}")
        for ending in ("jsonl", "csv", "fasttext.txt")
    )
    assert jsonl == table and [line.pop("id") for line in jsonl][:2] == ["q1", "q2"] and jsonl == fasttext


def test_standard_input_and_options(kitchen_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"green tea\n")))
    (tmp_path / "only.txt").write_bytes(b"\xef\xbb\xbftea\r\n\r\nbread\r\ntiming\r\n")
    options = {"only_file": tmp_path / "only.txt", "exclude_labels": "[tea,coffee]", "threshold": 0}
    (line,) = predict(capsys, model_dir=kitchen_dir, input="-", **options)
    assert line["labels"] == ["timing", "bread"] and len(line["probabilities"]) == 2


def test_csv_keeps_formulas_as_text_and_pads_short_answers(tmp_path):
    model_dir = save_identity_model(tmp_path / "model", label_names=["=1+1", "@a", "-5", 'x,"y"\n'])
    np.save(tmp_path / "rows.npy", np.array([[4, 3, -2, -9], [0, 0, 1, 9]]))
    output = tmp_path / "new" / "out.csv.gz"
    run_command("predict", model_dir=model_dir, input=tmp_path / "rows.npy", output=output, threshold=0.003)
    with gzip.open(output, "rt", newline="") as file:
        first, second = csv.DictReader(file)
    assert [first[key] for key in ("label_1", "label_2", "label_3", "score_3")] == ["'=1+1", "'@a", "-5", "-2.0"]
    assert (second["row"], second["label_1"]) == ("1", 'x,"y"\n')

    run_command("predict", model_dir=model_dir, input=tmp_path / "rows.npy", output=tmp_path / "a.csv", threshold=1)
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == "0" + "," * 10


@pytest.mark.parametrize("name", ["o.parquet", "o.tsv", "o.tsv.gz", "o.json", "o.txt"])
def test_the_name_gives_the_format_and_the_file_is_known_as_ours(kitchen_dir, tmp_path, capsys, name):
    options = {"model_dir": kitchen_dir, "input": SAMPLES / "kitchen.jsonl", "probabilities": True}
    expected, output = predict(capsys, **options), tmp_path / name
    for _ in range(2):
        run_command("predict", **options, output=output)
    if name == "o.parquet":
        assert pq.read_table(output).to_pylist() == expected
    elif "tsv" in name:
        assert pd.read_csv(output, sep="\t")["label_2"].tolist() == [line["labels"][1] for line in expected]
    else:
        assert list(map(json.loads, output.read_text().splitlines())) == expected


def test_parquet_is_streamed_and_a_users_copy_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("topk_train.inference.parquet_output.BYTES_PER_ROW_GROUP", 1)
    np.save(tmp_path / "rows.npy", np.ones((1500, 4)))
    output = tmp_path / "o.parquet"
    options = {"model_dir": save_identity_model(tmp_path / "m"), "input": tmp_path / "rows.npy", "output": output}
    run_command("predict", **options)
    table = pq.read_table(output)
    assert table["row"].to_pylist() == list(range(1500)) and pq.read_metadata(output).num_row_groups == 2
    pq.write_table(table.append_column("checked", table["row"]), output)
    with pytest.raises(SystemExit, match="not written by topk_train"):
        run_command("predict", **options)


def test_a_bad_row_is_located_and_the_old_output_kept(tmp_path):
    rows = np.ones((1500, 4))
    rows[1400] = 1e30
    np.save(tmp_path / "rows.npy", rows)
    output = tmp_path / "out.jsonl"
    output.write_text(old := '{"row":0,"labels":["0"],"scores":[1.0]}\n')
    with pytest.raises(SystemExit, match="rows.npy, row 1400 "):
        run_command(
            "predict", model_dir=save_identity_model(tmp_path / "m"), input=tmp_path / "rows.npy", output=output
        )
    assert output.read_text() == old


def test_memory_does_not_grow_with_the_input(tmp_path):
    model_dir, peaks = save_identity_model(tmp_path / "model", labels=2, k=1), []
    np.save(tmp_path / "rows.npy", np.ones((1024, 2)))
    for copies in (2, 2, 8):  # The first run also pays for imports.
        files = f"[{','.join([str(tmp_path / 'rows.npy')] * copies)}]"
        tracemalloc.start()
        run_command("predict", model_dir=model_dir, input=files, output=tmp_path / "out.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 8 * 1024
    assert peaks[2] < peaks[1] + 500_000  # Keeping the predictions would take three times that.


def test_a_pipe_is_written_and_not_replaced(kitchen_dir, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    run_command("predict", model_dir=kitchen_dir, input=SAMPLES / "queries.txt", output=tmp_path / "pipe")
    assert os.read(reader, 2**16).count(b"\n") == 3 and (tmp_path / "pipe").is_fifo()
    os.close(reader)


def test_a_folder_of_images(tmp_path, capsys):
    model_dir, images = save_colour_model(tmp_path / "model"), tmp_path / "images"
    for label, colour in [("blue", "blue"), ("green", "red")]:
        (images / label).mkdir(parents=True)
        Image.new("RGB", (9, 9), colour).save(images / label / "a.png")
    lines = predict(capsys, model_dir=model_dir, input=images)
    assert [(line["id"], line["labels"]) for line in lines] == [
        (str(images / "blue/a.png"), ["blue"]),
        (str(images / "green/a.png"), ["red"]),
    ]
    run_command("evaluate", model_dir=model_dir, input=images / "*/*.png")
    assert json.loads(capsys.readouterr().out)["test/top1_error"] == 0.5
    (images / "green/b.png").write_text("no picture")
    with pytest.raises(SystemExit, match="b.png.*not an image"):
        run_command("predict", model_dir=model_dir, input=images)


def test_mistakes_get_a_message(kitchen_dir, tmp_path):
    queries = tmp_path / "queries.txt"
    queries.write_text("tea\n")
    for options, message in [
        ({"model_dir": "null"}, "model_dir=RUN/model"),
        ({"input": "null"}, "input=FILE"),
        ({"input": tmp_path / "absent"}, "no such file"),
        ({"input": SAMPLES / "kitchen.xmc.txt"}, "this model takes text"),
        ({"input": tmp_path / "*.txt", "output": queries}, "would overwrite"),
        ({"output": kitchen_dir / "model.json"}, "inside the model's folder"),
        ({"output": tmp_path}, "is a folder"),
        ({"output_format": "xml"}, "jsonl or csv"),
        ({"output": tmp_path / "o.XLSX"}, "no .xlsx form"),
        ({"output": tmp_path / "o.jsonl.zst", "output_format": "jsonl"}, "end the name in .gz"),
        ({"output": tmp_path / "o.parquet.gz"}, "compressed already"),
        ({"exact": "no"}, "true or false"),
        ({"k": "five"}, "whole number"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_command("predict", **{"model_dir": kitchen_dir, "input": queries} | options)
    assert queries.read_text() == "tea\n"
