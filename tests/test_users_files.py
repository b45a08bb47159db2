"""No command removes or replaces what it cannot tell is its own."""

import os
import shutil

import pytest

from tests.cli.in_process import run_command
from tests.inference.sample_models import SAMPLES, save_identity_model
from tests.runs import TINY, run
from topk_train import Predictor, atomic
from topk_train.errors import UserError

KITCHEN = ["data=files", f"data.train={SAMPLES / 'kitchen.jsonl'}", "k=2", "trainer.max_epochs=1"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder, *KITCHEN, "data.cache=false", save_model=True)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("model/net.py", "model/model.json", "model", "config.yaml", "metrics.json", "metrics.csv", "report.html"),
        *("checkpoints", "checkpoints/step-5/weights.pt", "checkpoints/step-000000005/state.json", "wandb/run.json"),
    ],
)
def test_training_is_refused_before_it_touches_a_file_of_the_users(name, tmp_path):
    put(tmp_path / name, '{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(UserError, match="topk_train.*Nothing there was changed"):
        run(tmp_path, *TINY, "resume=auto", save_model=True)
    assert contents(tmp_path) == before


def test_other_files_stay_beside_a_run(tmp_path):
    names = ["hparams.yaml", "notes.txt", ".model.old/net.py", "checkpoints/best.pt", "checkpoints/.step-1/a"]
    files = [put(tmp_path / name) for name in names]
    for _ in range(2):
        run(tmp_path, *TINY, "resume=auto", save_model=True)
    assert [path.read_text() for path in files] == ["mine"] * len(names)


def test_a_moved_run_is_still_ours_and_a_copy_of_its_config_is_not(finished, tmp_path):
    run(shutil.copytree(finished, tmp_path / "moved"), *KITCHEN, "resume=auto", save_model=True)
    put(tmp_path / "project" / "config.yaml", (finished / "config.yaml").read_text())
    with pytest.raises(UserError, match="config.yaml was not written"):
        run(tmp_path / "project", *KITCHEN)


def test_a_file_added_to_a_saved_model_keeps_it_from_being_replaced(tmp_path):
    note = put(save_identity_model(tmp_path / "model") / "featurizer" / "README.md")
    with pytest.raises(UserError, match="holds files that topk_train did not write"):
        save_identity_model(tmp_path / "model")
    assert note.read_text() == "mine"


def test_a_link_to_a_model_stays_a_link(tmp_path):
    (tmp_path / "latest").symlink_to(save_identity_model(tmp_path / "model", labels=3, k=1))
    save_identity_model(tmp_path / "latest", labels=5, k=1)
    assert (tmp_path / "latest").is_symlink() and Predictor.load(tmp_path / "model").num_labels == 5


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_rename_leaves_the_old_model_or_the_new(can_exchange, tmp_path, monkeypatch):
    folder, seen, replace = save_identity_model(tmp_path / "model", labels=3, k=1), [], os.replace

    def replace_and_look(source, target):
        replace(source, target)
        seen.append(Predictor.load(folder).num_labels)

    monkeypatch.setattr(os, "replace", replace_and_look)
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    save_identity_model(folder, labels=5, k=1)
    assert seen == ([] if can_exchange else [3, 5])
    assert Predictor.load(folder).num_labels == 5 and os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("command", "key", "name"),
    [
        *(("predict", "output", name) for name in ("out.jsonl", "out.csv", "out.csv.gz")),
        *(("evaluate", key, "out.txt") for key in ("output", "per_label_file")),
    ],
)
def test_an_output_replaces_our_own_file_and_another_only_when_told(command, key, name, finished, tmp_path):
    output = put(tmp_path / name)
    options = {"model_dir": finished / "model", "input": SAMPLES / "kitchen.jsonl", key: output}
    with pytest.raises(SystemExit, match="overwrite=true"):
        run_command(command, **options)
    assert output.read_text() == "mine"
    run_command(command, **options, overwrite=True)
    first = output.read_bytes()
    run_command(command, **options, k=1)
    assert output.read_bytes() != first


@pytest.mark.parametrize("name", ["table1.csv", "table1_corners.csv", "table1.png", "table1.json"])
def test_paper_spares_files_of_the_same_names(name, tmp_path):
    put(tmp_path / name)
    with pytest.raises(SystemExit, match=f"{name} was not written"):
        run_command("paper", output_dir=tmp_path, parts="[table1]")
    assert os.listdir(tmp_path) == [name]


def test_a_multirun_spares_a_file_of_the_name_that_hydra_writes(tmp_path):
    mine = put(tmp_path / "multirun.yaml")
    with pytest.raises(SystemExit, match="multirun.yaml was not written"):
        run_command("--multirun", output_dir=tmp_path, seed="1,2")
    assert mine.read_text() == "mine"
