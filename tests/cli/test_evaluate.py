import csv
import json

import numpy as np
import pandas as pd
import pytest

from tests.cli.in_process import run_command
from tests.inference.sample_models import (
    SAMPLES,
    random_texts,
    save_identity_model,
    save_indexed_model,
    save_kitchen_model,
)
from topk_train import Predictor


def evaluate(capsys, **options):
    run_command("evaluate", **options)
    return json.loads(capsys.readouterr().out)


def write_rows(path, key, inputs, labels):
    path.write_text("".join(json.dumps({key: x, "labels": y}) + "\n" for x, y in zip(inputs, labels, strict=True)))
    return path


@pytest.mark.parametrize("exact", [True, False])
def test_agrees_with_napkinxc_on_the_librarys_predictions(tmp_path, capsys, exact):
    reference = pytest.importorskip("napkinxc.metrics")
    rng, texts = np.random.default_rng(0), random_texts(1100, seed=3)
    predictor = Predictor.load(save_indexed_model(tmp_path / "model"))
    best = [found.labels for found in predictor.predict(texts, k=6, exact=True)]
    truths = [rng.permutation(labels)[: rng.integers(4)].tolist() + ["new"] * rng.integers(2) for labels in best]
    path = write_rows(tmp_path / "test.jsonl", "text", texts, truths)
    results = evaluate(capsys, model_dir=tmp_path / "model", input=path, exact=exact, ks="[1]")

    indexed = [found.labels for found in predictor.predict(texts)]
    shown = best if exact else indexed
    for name, metric in [("p", reference.precision_at_k), ("r", reference.recall_at_k), ("ndcg", reference.ndcg_at_k)]:
        assert [results[f"test/{name}@{k}"] for k in (1, 3)] == pytest.approx(metric(truths, shown, k=3)[[0, 2]])
    recall = np.mean([len(set(found) & set(labels[:3])) / 3 for found, labels in zip(indexed, best, strict=True)])
    assert results["test/faiss_recall"] == pytest.approx(recall)
    assert (results["test/rows"], results["test/unlabelled_rows"]) == (1100, truths.count([]))
    assert results["test/bucket/unknown/true"] == sum("new" in labels for labels in truths)


def test_files_have_the_format_that_their_names_promise(tmp_path):
    options = {
        "model_dir": save_identity_model(tmp_path / "model", k=1, label_names=list("abcd")),
        "input": write_rows(tmp_path / "test.jsonl", "embedding", [[4, 3, 2, 1]], [["b"]]),
        "output": tmp_path / "results.jsonl",
    }
    for name in ["labels.parquet", "labels.tsv"] * 2:  # The second time, each file is known as ours.
        run_command("evaluate", **options, per_label_file=tmp_path / name)
    (line,) = options["output"].read_text().splitlines()
    assert json.loads(line)["test/p@3"] == pytest.approx(1 / 3)
    table = pd.read_parquet(tmp_path / "labels.parquet")
    assert table["label"].tolist() == ["a", "b"]
    pd.testing.assert_frame_equal(table, pd.read_csv(tmp_path / "labels.tsv", sep="\t"), check_dtype=False)
    for key, name in [("output", "results.csv"), ("per_label_file", "labels.json"), ("output", "results.json.xz")]:
        with pytest.raises(SystemExit, match=f"cannot write .*{name}"):
            run_command("evaluate", **options | {key: tmp_path / name})
        assert not (tmp_path / name).exists()


def test_a_filter_removes_pairs_before_the_cut(tmp_path, capsys):
    options = {
        "model_dir": save_identity_model(tmp_path / "model", k=1),
        "input": write_rows(tmp_path / "test.jsonl", "embedding", [[-1, -2, -3, -4]], [[1]]),
        "filter_file": tmp_path / "filter.txt",
        "ks": 1,
    }
    for pairs, precision in [("0 0\n", 1), ("", 0)]:
        options["filter_file"].write_text(pairs)
        assert evaluate(capsys, **options)["test/p@1"] == precision
    for pairs, message in [("5 0\n", "names row 5"), ("0 77\n", "knows none of them")]:
        options["filter_file"].write_text(pairs)
        with pytest.raises(SystemExit, match=message):
            evaluate(capsys, **options)


def test_numbered_labels_get_the_names_that_they_had_in_training(tmp_path, capsys):
    model_dir = save_kitchen_model(tmp_path / "m", "kitchen.xmc.txt", label_names=SAMPLES / "kitchen.labels.txt")
    files = {"output": tmp_path / "results.json", "per_label_file": tmp_path / "labels.csv"}
    run_command("evaluate", model_dir=model_dir, input=SAMPLES / "kitchen.xmc.txt", **files)
    printed, results = capsys.readouterr(), json.loads(files["output"].read_text())
    assert printed.out == "" and "a=0.55, b=1.5" in printed.err
    assert results["test/r@5"] > 0.8 and results["test/coverage@3"] > 0.8
    with files["per_label_file"].open() as file:
        rows = {row["label"]: row for row in csv.DictReader(file)}
    assert rows["tea"]["true"] == rows["tea"]["train_rows"] != "0"
    assert np.mean([float(row["recall"]) for row in rows.values()]) == pytest.approx(results["test/macro_r@3"])


def test_propensity_constants_are_explicit(tmp_path, capsys):
    options = {
        "model_dir": save_identity_model(tmp_path / "amazon_x", label_counts=np.array([10, 0, 0, 0]), train_rows=1000),
        "input": write_rows(tmp_path / "test.jsonl", "embedding", [[1, 0, 0, 0]], [[0, 1]]),
    }
    assert evaluate(capsys, **options)["test/psp@1"] == pytest.approx(3.5521 / 8.8242, abs=1e-4)
    flat = evaluate(capsys, **options, propensity_a=0)
    assert (flat["test/psp@1"], flat["test/propensity_a"]) == (1, 0)


def test_a_file_without_labels_is_refused_and_foreign_labels_are_pointed_out(tmp_path, capsys):
    model_dir = save_kitchen_model(tmp_path / "model", "kitchen.fasttext.txt")
    with pytest.raises(SystemExit, match="no labels were found.*__label__"):
        evaluate(capsys, model_dir=model_dir, input=SAMPLES / "queries.txt")
    run_command("evaluate", model_dir=model_dir, input=write_rows(tmp_path / "a.jsonl", "text", ["tea"], [["TEA"]]))
    assert "knows none of the input's labels" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["kitchen.csv", "kitchen.xmc.txt"])
def test_reproduces_the_test_metrics_of_the_run(tmp_path, capsys, file):
    from tests.runs import run

    path = SAMPLES / file
    overrides = ["data=files", f"data.train='{path}'", f"data.test='{path}'", "data.val_fraction=0.4"]
    run(tmp_path / "run", *overrides, "trainer.max_epochs=2", save_model=True)
    capsys.readouterr()
    trained = json.loads((tmp_path / "run" / "metrics.json").read_text())
    evaluated = evaluate(capsys, model_dir=tmp_path / "run" / "model", input=path)
    shared = trained.keys() & evaluated.keys()
    assert {"test/top5_error", "test/p@1", "test/ndcg@10", "test/psp@5", "test/faiss_recall", "test/rows"} <= shared
    assert {key: evaluated[key] for key in shared} == pytest.approx({key: trained[key] for key in shared}, abs=1e-12)
