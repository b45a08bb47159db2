"""No engine runs here: Compose validates its file, and each service's command runs as a plain process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import urllib.request

import pytest
import yaml

from tests.distributed.commands import QUICK, ROOT, TIMEOUT_SECONDS, finished, free_port, shard_files, started, wait_for
from tests.distributed.wandb_mock import KEY, offline_runs, private_variables, wandb_service

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def command_of(service, **variables):
    text = f"{SERVICES[service]['entrypoint']} {SERVICES[service]['command']}"
    return shlex.split(re.sub(r"\$\{(\w+):-(.*?)}", lambda match: variables.get(match[1], match[2]), text))


def test_compose_accepts_the_file_and_reads_the_commands_as_these_tests_do():
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not on PATH")
    variables = {"TRAIN_ARGS": "k=3 'data.train=a b.csv'", "SWEEP_ID": "team/tea/abc"}
    command = [compose, "--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=variables))["services"]
    assert set(services) == {"trainer", "trainer-gpu", "node0", "node1", "agent", "server"}
    for name, service in services.items():
        assert service["entrypoint"] + service["command"] == command_of(name, **variables)
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"]


def test_the_image_is_not_root_and_gets_the_files_that_it_copies():
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines() if line]
    assert [line[1] for line in lines if line[0] == "USER"] == ["1000:1000"]
    copied = {name for line in lines if line[0] == "COPY" and not line[1].startswith("--") for name in line[1:-1]}
    assert copied == {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert all((ROOT / name).exists() for name in copied)


def test_the_trainer_then_the_gpu_trainer_then_the_server(tmp_path):
    finished(command_of("trainer", TRAIN_ARGS=shlex.join(QUICK)), tmp_path)
    # QUICK sets device=cpu.
    output = finished(command_of("trainer-gpu", TRAIN_ARGS=shlex.join([*QUICK, "trainer.max_epochs=3"])), tmp_path)
    assert "Resuming from outputs/run/checkpoints/step-000000014" in output

    port, opener = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started(command_of("server", SERVE_ARGS=f"host=127.0.0.1 port={port}"), tmp_path) as server:

        def health():
            assert server.poll() is None, (tmp_path / "log").read_text()
            try:
                return opener.open(f"http://127.0.0.1:{port}/healthz").status
            except OSError:
                return None

        assert wait_for(health) == 200


def test_the_two_nodes(tmp_path):
    arguments = shlex.join([*QUICK, "output_dir=auto", "resume=null"])  # They must agree on a folder by themselves.
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TRAIN_ARGS": arguments}
    with started(command_of("node0", **variables), tmp_path, "first", GLOO_SOCKET_IFNAME="lo") as first:
        finished(command_of("node1", **variables), tmp_path, GLOO_SOCKET_IFNAME="lo")
        assert first.wait(TIMEOUT_SECONDS) == 0, (tmp_path / "first").read_text()
    (run,) = (tmp_path / "outputs").iterdir()
    assert shard_files(run) == ["labels-0-25.safetensors", "labels-25-50.safetensors"]
    assert json.loads((run / "metrics.json").read_text())["test/rows"] == 23


def test_the_sweep_agent_makes_one_run_of_a_trial_on_two_ranks(tmp_path):
    sweep = yaml.safe_load((ROOT / "conf" / "sweeps" / "smoothing.yaml").read_text())
    sweep["command"] += [*QUICK, "trainer.devices=2", "strategy=ddp"]
    trial = {"loss": "lk_sparse", "loss.smoothing": 0.25, "optim.tables.lr": 1e-05, "checkpoint.patience": None}
    with wandb_service(sweep, trial) as service:
        variables = private_variables(tmp_path, service.url) | {"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}
        output = finished([*command_of("agent", SWEEP_ID="team/tea/abc"), "--count=1"], tmp_path, **variables)
    assert "Trained in" in output, output
    (logged,) = offline_runs(tmp_path / "outputs" / "sweep-abc" / "trial1")
    assert (logged.run.run_id, logged.run.sweep_id, logged.run.project) == ("trial1", "abc", "tea")
    assert [logged.config[key] for key in ("loss.name", "loss.smoothing", "trainer.devices")] == ["lk_sparse", 0.25, 2]
    assert sum(sweep["metric"]["name"] in entry for entry in logged.history) == 3  # Two validations, and the best.
