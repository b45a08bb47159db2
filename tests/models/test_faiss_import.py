"""The rule for macOS, on a stand-in for FAISS. Only a Mac can show that it prevents the crash."""

import os
import sys

import pytest
import torch  # noqa: F401

from topk_train.models.faiss_import import import_faiss

STAND_IN = """
import os
def omp_get_max_threads():
    global settings
    settings = os.environ.get("OMP_NUM_THREADS"), os.environ.get("KMP_DUPLICATE_LIB_OK")
"""


@pytest.mark.parametrize("has_torch, threads_after", [(True, "8"), (False, "1")])
def test_on_macos_the_runtime_that_starts_second_has_one_thread(has_torch, threads_after, tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "8"})
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ["faiss"] if has_torch else ["faiss", "torch"]:
        monkeypatch.setitem(sys.modules, name, None)  # So that the module is put back, or stays absent.
        del sys.modules[name]
    assert import_faiss().settings == ("1", "TRUE")
    assert os.environ["OMP_NUM_THREADS"] == threads_after
