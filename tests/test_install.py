"""The choice of torch's build in scripts/environment.sh, against a mock index; and the install for inference."""

import json
import os
import socket
import subprocess
import sys
import threading
import tomllib
import urllib.request
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.distributed.commands import ROOT, finished, started, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the choice of a build is made on Linux only")


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def cpu_index(tmp_path):
    for name in ("torch", "torchvision"):
        (tmp_path / "index" / name).mkdir(parents=True)
        with zipfile.ZipFile(tmp_path / "index" / name / f"{name}-2.9.1+cpu-py3-none-any.whl", "w") as wheel:
            about = f"{name}-2.9.1+cpu.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.9.1+cpu\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def install_torch(tmp_path):
    """Runs that step of the install. Returns its outcome, and the packages that it put into a folder of the test's."""
    if Path("/dev/nvidiactl").exists() or Path("/usr/bin/nvidia-smi").exists():
        pytest.skip("this machine has a GPU")
    write_program(tmp_path / "bin" / "python", f'exec "{sys.executable}" "$@"')
    write_program(tmp_path / "bin" / "sinfo", 'echo "${GRES:-(null)}"')

    def run(index, **variables):
        script = f'source "{ROOT}/scripts/environment.sh"; venv="{tmp_path}"; install_cpu_torch'
        pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_TARGET": tmp_path / "site", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "HOME": tmp_path, "TORCH_CPU_INDEX": index, **pip, **variables}
        outcome = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, capture_output=True, text=True)
        return outcome, sorted(path.stem for path in tmp_path.glob("site/*.dist-info"))

    return run


def test_without_a_gpu_the_cpu_build_is_taken(install_torch, cpu_index):
    outcome, installed = install_torch(cpu_index)
    assert outcome.returncode == 0 and installed == ["torch-2.9.1+cpu", "torchvision-2.9.1+cpu"], outcome.stderr


@pytest.mark.parametrize("variables", [{"TORCH_BUILD": "default"}, {"GRES": "gpu:a100:4"}])
def test_on_request_and_on_a_cluster_with_gpus_the_default_build_stays(variables, install_torch, cpu_index):
    outcome, installed = install_torch(cpu_index, **variables)
    assert (outcome.returncode, outcome.stderr, installed) == (0, "", [])


@pytest.mark.parametrize("build, is_silent, code", [("auto", False, 0), ("auto", True, 0), ("cpu", False, 1)])
def test_an_index_that_refuses_or_never_answers_is_given_up(build, is_silent, code, install_torch):
    with socket.socket() as index:
        index.bind(("127.0.0.1", 0))
        if is_silent:
            index.listen()
        outcome, _ = install_torch(f"http://127.0.0.1:{index.getsockname()[1]}", TORCH_BUILD=build)
    assert outcome.returncode == code and "annot get torch" in outcome.stderr and outcome.stderr.count("\n") == 1


def test_the_inference_install_is_the_same_package_with_fewer_dependencies():
    full, small = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "packaging/inference")
    )
    assert set(small["dependencies"]) < set(full["dependencies"]) and small["version"] == f"{full['version']}+inference"
    assert all(small[key] == full[key] for key in ("name", "requires-python", "scripts"))


@pytest.mark.skipif(not os.environ.get("TOPK_TEST_INSTALL"), reason="set TOPK_TEST_INSTALL=1 to download some 200 MB")
def test_the_inference_install_answers_in_a_fresh_environment_and_is_under_600_mb(tmp_path):
    from tests.training.test_second_stage import rows

    lines = (json.dumps({"text": text, "labels": [label]}) for text, label in zip(*rows(400, seed=0), strict=True))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    train = ["data=files", "data.train=rows.jsonl", "rerank=always", "output_dir=run"]
    finished([sys.executable, "-m", "topk_train", *train], tmp_path)
    finished([sys.executable, "-m", "venv", "small"], tmp_path)
    finished(["small/bin/pip", "install", "--no-compile", ROOT / "packaging" / "inference"], tmp_path, PYTHONPATH="")

    def run(*arguments, code=0):
        return finished(["small/bin/topk_train", *arguments], tmp_path, code, PYTHONPATH="")

    for command in ("predict", "evaluate"):
        options = [command, "model_dir=run/model", "input=rows.jsonl"]
        run(*options, f"output=small-{command}.json")
        finished([sys.executable, "-m", "topk_train", *options, f"output=full-{command}.json"], tmp_path)
    assert (tmp_path / "small-predict.json").read_text() == (tmp_path / "full-predict.json").read_text()
    small, full = (json.loads((tmp_path / f"{name}-evaluate.json").read_text()) for name in ("small", "full"))
    assert small["test/r@5"] == full["test/r@5"]
    refusal = run(*train, code=1)
    assert "pip install ." in refusal and "Traceback" not in refusal

    with started(["small/bin/topk_train", "serve", "model_dir=run/model", "port=0"], tmp_path, PYTHONPATH="") as server:
        wait_for(lambda: "Serving on" in (tmp_path / "log").read_text() or server.poll() is not None)
        assert server.poll() is None, (tmp_path / "log").read_text()
        opener, url = (
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
            (tmp_path / "log").read_text().split()[-1],
        )
        (answer,) = json.load(opener.open(f"{url}/v1/predict", b'{"inputs": ["a"], "explain": true}'))["predictions"]
        assert len(answer["reasons"]) == 5
        server.terminate()
        assert server.wait(60) == 0
    size = int(subprocess.check_output(["du", "-s", "--block-size=1", tmp_path / "small"]).split()[0])
    print(f"The environment takes {size / 1e6:.0f} MB after use.")
    assert size < 600e6 and not list(tmp_path.glob("small/lib/*/site-packages/torch"))
