import logging
import sys

import pytest

from tests.data.written import write
from topk_train.cli.main import main
from topk_train.data import files


@pytest.fixture
def prepare(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    # The command sets up logging for its process, which must not outlast the test.
    logger = logging.getLogger("topk_train")
    monkeypatch.setattr(logger, "handlers", [logging.NullHandler()])

    def run(*overrides):
        monkeypatch.setattr(sys, "argv", ["topk_train", "prepare", *overrides])
        main()

    return run


def test_prepare_takes_a_training_line_and_fills_the_cache(prepare, tmp_path, capsys, monkeypatch):
    path = write(tmp_path, "tea,hot;green leaf\nink;pen\n", "export (1).csv")
    reading = ["data.column_names=label,text", "data.label_separator=,", "data.delimiter=;"]
    prepare("experiment=lk_wordnet", "data=files", f"data.train={path.name}", *reading, "loss=l4", "trainer.devices=8")
    assert "Ready: 2 rows and 3 labels" in capsys.readouterr().out
    assert not (tmp_path / "outputs").exists()

    monkeypatch.setattr(files, "assemble", lambda *rows, **options: pytest.fail("the files were parsed again"))
    options = {"column_names": ["label", "text"], "label_separator": ",", "delimiter": ";"}
    dataset = files.load_files(path, seed=7, **options)
    assert dataset.label_names == ["hot", "ink", "tea"]


def test_a_missing_file_gets_one_message(prepare):
    with pytest.raises(SystemExit, match="^error: absent.csv: no such file"):
        prepare("data=files", "data.train=absent.csv")
