"""scripts/check_gpu.py, at tiny sizes on the CPU."""

import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("check_gpu")


def test_every_check_passes_without_hydra_faiss_or_wandb(script, monkeypatch, capsys):
    for name in ("hydra", "omegaconf", "faiss", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now fails.
    code, printed = script.main(["--device", "cpu"]), capsys.readouterr()
    assert code == 0, printed.out + printed.err
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in printed.out.splitlines() if line.startswith("|")]
    passed = {row[0] for row in rows if row[2].startswith("ok")}
    assert passed == {"kernel", "loss", "train, resume, predict", "ranks", "500 × 16"}
    assert printed.out.count("resumed bit for bit") == 3


def test_a_wrong_kernel_fails_the_script_and_hides_no_later_row(script, monkeypatch, capsys):
    from topk_train.kernels import cpu_rows

    all_checks = script.all_checks
    monkeypatch.setattr(
        script, "all_checks", lambda *a, **k: [row for row in all_checks(*a, **k) if row[0] == "kernel"]
    )
    monkeypatch.setattr(cpu_rows, "descend", lambda *arguments: None)
    assert script.main(["--device", "cpu", "--sizes"]) == 1
    rows = capsys.readouterr().out.splitlines()
    assert ["row update" in row for row in rows if "FAILED" in row] == [True, True]
    assert "ok" in next(row for row in rows if "ties and overflow" in row)
