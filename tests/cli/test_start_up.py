"""The process that parses the data while the command imports Lightning."""

import os
import sys
import time

import pytest

from topk_train.cli import start_up
from topk_train.data import files
from topk_train.training.config import TrainConfig
from topk_train.training.sources import load_dataset


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPK_TRAIN_DATA", str(tmp_path))
    monkeypatch.setattr(start_up, "usable_cores", lambda: 2)
    monkeypatch.setattr(start_up, "BYTES_TO_READ_AHEAD", range(1, 1000))
    monkeypatch.delitem(sys.modules, "pytorch_lightning")
    (tmp_path / "rows.csv").write_text("text,label\n" + "green tea,tea\nblue ink,ink\n" * 5)
    return TrainConfig.from_options({"data": "files", "data.train": str(tmp_path / "rows.csv")})


def test_the_run_finds_what_was_read_ahead(config, tmp_path, monkeypatch):
    with start_up.reading_ahead(config):
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("cache/[!.]*/manifest.json")) and time.monotonic() < deadline:
            time.sleep(0.02)
    monkeypatch.setattr(files, "assemble", lambda *rows, **options: pytest.fail("the files were parsed again"))
    assert load_dataset(config).label_names == ["ink", "tea"]


def test_a_pipe_and_an_unwanted_cache_are_left_alone(config, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert start_up._repays_reading_ahead(config)
    for change in ({"data.test": str(tmp_path / "pipe")}, {"data.cache": False}, {"resume": "auto"}):
        assert not start_up._repays_reading_ahead(config.with_options(change))
