"""The same settings and seed still give the results of release 3a47c21, which wrote recorded_runs.npz."""

from pathlib import Path

import numpy as np
import pytest

from tests.distributed.conftest import workers  # noqa: F401
from tests.released.recorded import RUNS, make_run


@pytest.mark.parametrize("name", RUNS)
def test_the_loss_curve_and_the_weights_are_as_recorded(name, tmp_path, workers):  # noqa: F811
    ranks = RUNS[name][0]
    found = make_run(name, tmp_path) if ranks == 1 else workers.run(ranks, make_run, name, tmp_path)[0]
    with np.load(Path(__file__).with_name("recorded_runs.npz")) as file:
        recorded = {key.partition("|")[2]: file[key] for key in file if key.startswith(f"{name}|")}
    assert found.keys() == recorded.keys()
    for key, array in recorded.items():
        # The weights start as float32 draws, whose last bits may differ between processors.
        np.testing.assert_allclose(found[key], array, rtol=1e-4, atol=1e-5, err_msg=key)
