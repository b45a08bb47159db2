"""Runs the commands of docs/guides/subject-indexing.md on generated documents, and checks what they wrote."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.cli.in_process import run_command
from topk_train import Predictor
from topk_train.errors import UserError

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "subject-indexing.md"
SUBJECTS = {f"gnd:{number}": f"subject{number}x" for number in range(40)}
PHYSICS = list(SUBJECTS)[:7]


def documents(part, count, rng):
    """A document hints at each of its two subjects by a typical word or by its name, and mentions others in passing."""
    for row in range(count):
        subjects = rng.choice(40, 2, replace=False)
        hints = [rng.choice([f"word{number}x", f"subject{number}x", "vague"]) for number in subjects]
        text = " ".join([*hints, f"word{rng.integers(40)}x", *(f"filler{n}" for n in rng.integers(300, size=4))])
        yield {"id": f"{part}{row}", "text": text, "labels": [f"gnd:{number}" for number in subjects]}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("indexing"), np.random.default_rng(0)
    for part, count in {"train": 1000, "val": 400, "test": 400, "new": 20}.items():
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in documents(part, count, rng)))
    (folder / "vocabulary.tsv").write_text("".join(f"{label}\t{name}\n" for label, name in SUBJECTS.items()))
    (folder / "physics.txt").write_text("\n".join(PHYSICS))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command, options in re.findall(r"^    python -m topk_train (\w+ )?(.*)", GUIDE.read_text(), re.MULTILINE):
            quick = {} if command else {"rerank": "always", "model.dim": 32, "table_bits": 8, "data.cache": False}
            run_command(command.strip() or "train", **dict(option.split("=") for option in options.split()), **quick)
    return folder


def test_the_kept_threshold_gives_the_named_precision_and_about_that_on_other_rows(folder):
    predictor, results = Predictor.load(folder / "subjects/model"), json.loads((folder / "test.json").read_text())

    def precision(part):
        rows = lines_of(folder / f"{part}.jsonl")
        found = predictor.predict([row["text"] for row in rows])
        return np.mean([label in row["labels"] for row, one in zip(rows, found, strict=True) for label in one.labels])

    assert 0.6 <= precision("val") < 0.62
    assert results["test/threshold"] == predictor.model.threshold > 0
    assert results["test/threshold_precision"] == pytest.approx(precision("test")) == pytest.approx(0.6, abs=0.08)
    assert results["test/f1@5"] < results["test/threshold_f1"] <= results["test/best_f1"]
    assert results["test/calibration_error"] < 0.06
    assert len(ElementTree.parse(folder / "curve.svg").find("{*}polyline").get("points").split()) > 50


def test_names_stand_beside_ids_and_reasons_point_at_the_evidence(folder):
    labels_of = {row["id"]: row["labels"] for row in lines_of(folder / "train.jsonl")}
    kinds = set()
    for row, found in zip(lines_of(folder / "new.jsonl"), lines_of(folder / "suggestions.jsonl"), strict=True):
        assert found["names"] == [SUBJECTS[label] for label in found["labels"]]
        for label, reasons in zip(found["labels"], found["reasons"], strict=True):
            kinds |= {kind for kind, reason in reasons.items() if reason}
            assert all(label in labels_of[similar["id"]] for similar in reasons.get("similar_rows", ()))
            if SUBJECTS[label] in row["text"].split():
                assert reasons["name_match"]["name"] == SUBJECTS[label]
                assert SUBJECTS[label] in [part["word"] for part in reasons["words"]]
    assert kinds == {"words", "name_match", "similar_rows"}
    table = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    assert {row["label"]: row["name"] for row in table} == SUBJECTS


def test_a_subset_limits_predictions_and_metrics(folder, tmp_path):
    for row in csv.DictReader((folder / "physics.csv").read_text().splitlines()):
        assert all(row[f"label_{place}"] in PHYSICS for place in range(1, 6))
        assert row["name_5"] == SUBJECTS[row["label_5"]]
    model = {"model_dir": folder / "subjects/model", "input": folder / "test.jsonl", "only": "physics"}
    for _ in range(2):  # The second run knows the first one's files as its own.
        run_command("evaluate", **model, k=7, output=tmp_path / "out.json", curve_file=tmp_path / "curve.csv")
    assert float(next(csv.DictReader((tmp_path / "curve.csv").read_text().splitlines()))["recall"]) == 1
    run_command("predict", **model, explain=True, threshold=0, output=tmp_path / "out.parquet")
    first = pq.read_table(tmp_path / "out.parquet").to_pylist()[0]
    assert first["names"][0] == SUBJECTS[first["labels"][0]] and "words" in json.loads(first["reasons"][0])


def test_edit_can_write_elsewhere_and_take_its_changes_back(folder, tmp_path):
    source = folder / "subjects/model"
    run_command("edit", model_dir=source, output_dir=tmp_path / "plain", remove_subset="physics", threshold=0)
    plain, kept = Predictor.load(tmp_path / "plain"), Predictor.load(source)
    assert (plain.model.threshold, plain.model.subsets) == (None, {})
    assert (
        plain.with_subset("physics", PHYSICS).with_threshold(kept.model.threshold).model.identity == kept.model.identity
    )
    with pytest.raises(UserError, match=r"no subset 'fysics' \(it has physics\)"):
        kept.predict(["vague"], only="fysics")


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("edit", {}, "nothing to change"),
        ("edit", {"subset": "a"}, "both a name and labels"),
        ("edit", {"subset": "a", "subset_labels": "[gnd:1,nope]"}, "no label 'nope'"),
        ("edit", {"threshold": 2}, "between 0 and 1"),
        ("evaluate", {"precision": 60}, "as in precision=0.6"),
        ("evaluate", {"keep_threshold": True, "k": 2}, "leave k out"),
        ("evaluate", {"curve_file": "curve.png"}, "no .png form"),
        ("predict", {"allow_repeats": True}, "data=interactions"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_the_model(folder, command, options, message):
    manifest = folder / "subjects/model/model.json"
    before, rows = manifest.read_bytes(), {} if command == "edit" else {"input": folder / "val.jsonl"}
    with pytest.raises(SystemExit, match=message):
        run_command(command, model_dir=manifest.parent, **rows, **options)
    assert manifest.read_bytes() == before
