import csv
import json

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from PIL import Image

from tests.theory.oracles import Program
from topk_train import theory
from topk_train.cli import paper
from topk_train.cli.main import CONF
from topk_train.errors import UserError
from topk_train.theory.paper.tables import mean_with_interval, select

SMALL = [
    "protocol={train_rows:2000,epochs:30}",
    "figure1.draws=20000",
    "figure2={alphas:[1,64],seeds:3}",
    "weak_spot={seeds:2,losses:[lk,l4]}",
    "sample_size={alphas:[64],losses:[l4,lk],seeds:2,train_rows:[100,16000],held_out_rows:300,steps:200}",
]
# Bayes risk, then the regrets of L2, L3 and L4, computed independently from 200,000 draws.
FIGURE_1 = {
    0.125: (0.0339, 0.0233, 0.0177, 0.0014),
    0.25: (0.0600, 0.0382, 0.0307, 0.0042),
    0.5: (0.0961, 0.0506, 0.0438, 0.0096),
    1: (0.1299, 0.0492, 0.0462, 0.0142),
    2: (0.1367, 0.0366, 0.0354, 0.0118),
    4: (0.1034, 0.0327, 0.0279, 0.0071),
    8: (0.0614, 0.0273, 0.0234, 0.0044),
}


def run(folder, *overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        paper.run(compose("paper", [f"output_dir='{folder}'", *overrides]))


def read(path):
    text_columns = ("loss", "report", "variant", "model")
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [{key: cell if key in text_columns else float(cell) for key, cell in row.items()} for row in rows]


def only(table, **wanted):
    (row,) = select(table, **wanted)
    return row


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    run(folder, *SMALL)
    return folder


def test_pictures_and_records_are_written(output):
    for name in ("table1", "figure1", "figure2", "weak_spot", "sample_size", "surrogate_regret"):
        with Image.open(output / f"{name}.png") as picture:
            assert len(picture.getcolors(1 << 20)) > 100
    record = json.loads((output / "figure2.json").read_text())

    assert (record["format_version"], record["settings"]["figure2"]["seeds"]) == (1, 3)


def test_figure1_matches_the_reference_within_sampling_error(output):
    means, intervals = read(output / "figure1.csv"), read(output / "figure1_intervals.csv")

    assert list(means[0]) == ["alpha", "loss", "risk", "regret"]
    for alpha, reference in FIGURE_1.items():
        assert only(means, alpha=alpha, loss="lk")["regret"] == 0
        for loss, expected in zip(("lk", "l2", "l3", "l4"), reference, strict=True):
            measure, row = "risk" if loss == "lk" else "regret", only(intervals, alpha=alpha, loss=loss)
            four_standard_errors = row[f"{measure}_high"] - row[f"{measure}_low"]
            assert four_standard_errors < 0.003
            assert only(means, alpha=alpha, loss=loss)[measure] == pytest.approx(expected, abs=four_standard_errors)


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("loss", ["l2", "l3", "l4", "lk"])
def test_table1_cells_tile_the_slice_and_are_optimal_at_their_corners(output, loss, k):
    cells, program = select(read(output / "table1.csv"), k=k, loss=loss), Program(loss, 4, k)

    assert sum(cell["area_share"] for cell in cells) == pytest.approx(1, abs=1e-5)
    for corner in select(read(output / "table1_corners.csv"), k=k, loss=loss)[::3]:
        p, report = [corner[f"p{label}"] for label in (1, 2, 3, 4)], np.array(corner["report"].split(), dtype=int)
        assert theory.discrete_loss(loss, report, k) @ p == pytest.approx(program.least(p), abs=1e-5)
        assert only(cells, report=corner["report"])["consistent"] == (np.count_nonzero(report) == k)


def test_lk_has_its_weak_spot_and_exact_optimisation_does_not_mend_it(output):
    figure2, study = read(output / "figure2.csv"), select(read(output / "weak_spot.csv"), loss="lk")
    exact = only(study, variant="exact linear minimiser")
    linear = [row for row in study if row["variant"] != "one hidden layer"]

    assert only(figure2, alpha=1, loss="lk")["regret"] > only(figure2, alpha=1, loss="l4")["regret"]
    assert exact["train_loss"] <= min(row["train_loss"] for row in linear) + 1e-5
    assert exact["regret"] > 0.03
    assert only(study, variant="scores c·p, best c")["regret"] == 0


def test_lk_regret_falls_with_rows_and_keeps_its_bound(output):
    summary, runs = (select(read(output / name), loss="lk") for name in ("sample_size.csv", "sample_size_runs.csv"))
    few, many = (only(summary, model="mlp", train_rows=rows)["regret"] for rows in (100, 16000))

    assert many < few / 2
    assert all(0 < run["regret"] <= 4 * run["surrogate_regret"] for run in runs)


def test_interval_is_students():
    assert mean_with_interval("x", [1, 2, 3]) == pytest.approx({"x": 2, "x_low": -0.48414, "x_high": 4.48414}, abs=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parts=[figure3]", "parts may hold table1"),
        ("parts=figure1", "bad option"),
        ("figure2.losses=[hinge]", "figure2.losses may hold l2"),
        ("figure2.seeds=1", "at least 2"),
        ("figure2.alphas=[]", "at least one value"),
        ("figure2.alphas=[1,1]", "none twice"),
        ("figure1.alphas=[0]", "above 0"),
        ("protocol.epochs=many", "protocol.epochs"),
        ("seed=-1", "at least 0"),
    ],
)
def test_bad_option_is_refused_before_any_work(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "out", override)
    assert not (tmp_path / "out").exists()
