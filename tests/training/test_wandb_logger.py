import json
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import wandb
import yaml

from tests.distributed.commands import ROOT
from tests.distributed.jobs import dense_rows, placed, train, with_signal
from tests.distributed.wandb_mock import KEY, offline_runs, private_variables, wandb_service
from tests.runs import configure
from topk_train.cli.settings import typed_config
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.errors import UserError
from topk_train.parallel.signals import Preempted
from topk_train.training.defaults import Statistics
from topk_train.training.resolve import build_loss, resolve
from topk_train.training.wandb_logger import STEP, wandb_loggers


@pytest.fixture(autouse=True)
def service(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with wandb_service() as service:
        for name, value in private_variables(tmp_path, service.url).items():
            monkeypatch.setenv(name, value)
        yield service
        with suppress(
            SystemExit, ConnectionError
        ):  # If its helper process has crashed, which would take pytest down too.
            wandb.teardown()


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("topk_train"), "propagate", True)
    return caplog


def test_without_a_login_a_job_trains_offline_and_resumes_its_run(service, tmp_path, warnings):
    config = placed(dense_rows("loss=lk head=fused logger=wandb"), folder := tmp_path / "run", resume="auto")
    with pytest.raises(Preempted):
        train(with_signal(config, 4))
    finish = train(config, save_model=True)
    wandb.teardown()
    assert "not logged in" in warnings.text and "wandb sync" in warnings.text and not service.requests

    stopped, resumed = offline_runs(folder)
    assert stopped.run.run_id == resumed.run.run_id and (stopped.exit_code, resumed.exit_code) == (1, 0)
    assert resumed.run.resume  # Or `wandb sync` would replace the first part with the second.
    assert resumed.config["optim.tables.lr"] == 0.5 and "optim" not in resumed.config
    *_, last, media = resumed.history
    assert (last[STEP], last["val/r@k"], last["test/r@3"]) == (10, *map(finish.metrics.get, ["val/r@3", "test/r@3"]))
    shown = {"metrics", "predictions", "error_by_k_table", "recall_by_k_table", "report"}
    assert {key.split(".")[0] for key in media} >= {f"results/{name}" for name in shown}
    (table,) = folder.rglob("files/media/table/results/predictions*.json")
    assert sum(row[-1] for row in json.loads(table.read_text())["data"]) == round(7 * finish.metrics["test/r@3"])
    (model,) = [artifact for artifact in resumed.artifacts if artifact.type == "model"]
    assert "model.json" in [entry.path for entry in model.manifest.contents]
    assert all(Path(entry.local_path).is_relative_to(folder / "model") for entry in model.manifest.contents)  # No copy.
    assert json.loads(model.metadata).keys() == {"metrics"}
    assert "test/r@3" in (folder / "metrics.csv").read_text()


def test_without_a_network_a_job_goes_offline(tmp_path, monkeypatch, warnings):
    with socket.socket() as deaf:  # Bound and not listening, so it refuses.
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1")
        _, logger = wandb_loggers(tmp_path, {"k": 5}, False)
        assert logger.run.offline and "Training goes on offline" in warnings.text
        assert "WANDB_MODE" not in os.environ
        logger.finalize("failed")


def test_online_a_resumed_job_continues_its_run(service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    ids = []
    for step, is_resumed in [(7, False), (5, True), (1, False)]:  # The killed job had got past its checkpoint.
        _, logger = wandb_loggers(tmp_path, {"k": 5}, is_resumed, project="tea", finish_minutes=1)
        assert not logger.run.offline
        logger.log_metrics({"val/r@5": step / 10}, step)
        ids.append(logger.run.id)
        logger.finalize("failed")
    assert ids[0] == ids[1] != ids[2]
    assert {body["name"] for name, body in service.requests if name == "UpsertBucket"} == set(ids)
    streamed = "".join(body for name, body in service.requests if name.endswith(f"tea/{ids[0]}/file_stream"))
    assert r"val/r@k\":0.7" in streamed and r"val/r@k\":0.5" in streamed


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mode": "online"}, "cannot log to wandb: not logged in"),
        ({"mode": "sometimes"}, "logger.mode must be one of"),
        ({"tags": "a"}, "logger.tags must be a list"),
        ({"project": "a/b"}, "wandb refuses"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        wandb_loggers(tmp_path, {"k": 5}, False, **options)


@pytest.mark.parametrize("name", ["loss_k", "learning_rate", "smoothing"])
def test_every_value_of_a_sweep_is_a_valid_setting(name):
    sweep = yaml.safe_load((ROOT / "conf" / "sweeps" / f"{name}.yaml").read_text())
    ranges = {key: rule.get("values") or [rule["min"], rule["max"]] for key, rule in sweep["parameters"].items()}
    for place in range(max(map(len, ranges.values()))):
        trial = {key: values[place % len(values)] for key, values in ranges.items()}
        fixed = [word for word in sweep["command"] if "=" in word]
        config = configure(*fixed, *(f"{key}={value}" for key, value in trial.items()))
        config = resolve(typed_config(config), Statistics.of(load_synthetic(20, 5, 1, 1, 2)))
        assert build_loss(config.loss, config.k).name == trial.get("loss", "lk_ranked")
    assert ("early_terminate" in sweep) == (sweep["method"] == "bayes")
