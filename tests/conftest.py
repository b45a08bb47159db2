import os
from contextlib import nullcontext
from pathlib import Path

import pytest

# Test workers share the cores; set before torch and numba start their pools.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real datasets."""
    folder = os.environ.get("TOPK_TEST_DATA")
    if not folder:
        pytest.skip("TOPK_TEST_DATA does not name a folder of real datasets")
    return Path(folder)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPK_TRAIN_DATA", str(tmp_path / "data-root"))


@pytest.fixture(params=["compiled", "torch"])
def kernels(request):
    """Runs a test on the compiled CPU kernels, and again on the twins that GPUs use."""
    from topk_train.kernels.runtime import torch_twins

    with torch_twins() if request.param == "torch" else nullcontext():
        yield


def pytest_make_parametrize_id(val, argname):
    """A compressed file holds the time at which it was made, and the workers must agree on the tests' names."""
    return argname if isinstance(val, bytes) else None
