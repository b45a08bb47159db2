"""Runs the commands of docs/guides/in-service.md, and kills a worker and damages a model on the way."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.distributed.commands import ROOT, free_port, started, wait_for
from tests.inference.sample_models import save_kitchen_model
from topk_train import Predictor


def workers_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return {int(child) for child in children if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()}


def expected_answer(folder, dim):
    predictor = Predictor.load(save_kitchen_model(folder, dim=dim))
    return {"predictions": [predictor.predict(["green tea"], 2)[0].to_json()], "model": predictor.model.identity}


@pytest.mark.skipif(not (shutil.which("curl") and Path("/proc").is_dir()), reason="needs curl, and Linux's /proc")
def test_the_guide(tmp_path):
    port, log = free_port(), tmp_path / "log"
    guide = (ROOT / "docs" / "guides" / "in-service.md").read_text().replace("8000", str(port))
    start, ask, swap_by_route, swap_by_signal, stop = re.findall(
        r"^```bash\n(.*?)^```", guide, re.DOTALL | re.MULTILINE
    )
    first, second = expected_answer(tmp_path / "RUN" / "model", 16), expected_answer(tmp_path / "NEXT" / "model", 8)
    (temporary := tmp_path / "tmp").mkdir()
    script = ["bash", "-ec", f"{start}echo $SERVER > pid; wait $SERVER"]
    with started(script, tmp_path, TMPDIR=str(temporary)) as shell:
        wait_for(lambda: "Serving on" in log.read_text() or shell.poll() is not None)
        assert shell.poll() is None, log.read_text()
        pid, answers = int((tmp_path / "pid").read_text()), []

        def run(commands):
            variables = {"PATH": os.environ["PATH"], "SERVER": str(pid)}
            return json.loads(subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, env=variables) or "0")

        def assert_answers_are(expected):
            answers.extend(run(ask) for _ in range(6))
            assert answers[-6:] == [expected] * 6

        assert_answers_are(first)
        assert run(swap_by_route) == {"model": second["model"], "previous": first["model"]}
        assert_answers_are(second)

        (tmp_path / "NEXT" / "model" / "labels.safetensors").write_bytes(b"")
        assert "is damaged" in run(swap_by_route)["detail"]
        os.kill(victim := min(workers_of(pid)), signal.SIGKILL)
        wait_for(lambda: "starting another" in log.read_text())
        assert_answers_are(second)

        run(swap_by_signal)
        wait_for(lambda: log.read_text().count("Swapped") == 2)
        assert_answers_are(first)
        assert len(workers_of(pid) - {victim}) == 2
        assert not any("libtorch" in Path(f"/proc/{each}/maps").read_text() for each in {pid, *workers_of(pid)})
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert f'topk_requests_total{{status="200"}} {len(answers)}.0' in metrics
        run(stop)
        assert shell.wait(60) == 0
    assert "Traceback" not in log.read_text() and "worker(s) answer" not in log.read_text()
    assert (tmp_path / "access.jsonl").read_text().count('"/v1/predict","status":200') == len(answers)
    assert os.listdir(temporary) == []
