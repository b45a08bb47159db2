"""The train command on several ranks, as users start it."""

import shutil
import sys

import yaml

from tests.distributed.commands import QUICK, ROOT, TRAIN, finished, shard_files
from tests.training.test_second_stage import rows
from topk_train import Predictor


def test_a_multirun_makes_one_folder_for_each_trial(tmp_path):
    shutil.copy(ROOT / "data" / "samples" / "kitchen.csv", tmp_path / "my (1).csv")
    data = [
        "data=files",
        "data.train=my (1).csv",
        "model.dim=8",
        "seed=${hydra:job.num}",
        "trainer.max_epochs=2",
        "device=cpu",
    ]
    output = finished(
        [*TRAIN, *data, "-m", "k=1,2", "trainer.devices=2", "strategy=sharded", "output_dir=runs"], tmp_path
    )
    runs = sorted(path.parent for path in tmp_path.rglob("config.yaml"))
    assert runs == [tmp_path / "runs" / "0", tmp_path / "runs" / "1"]
    for k, run in enumerate(runs, 1):
        config = yaml.safe_load((run / "config.yaml").read_text())
        assert (config["k"], config["loss"]["k"], config["seed"]) == (k, k, k - 1)
        assert len(shard_files(run)) == 2 and (run / "model").is_dir()
    assert output.count("Trained in") == 2
    assert not {"multirun", "outputs"} & {path.name for path in tmp_path.iterdir()}


def test_submitit_with_a_task_for_each_rank(tmp_path):
    launcher = ["-m", "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    finished([*TRAIN, *launcher, *QUICK, "trainer.devices=2", "strategy=sharded"], tmp_path)
    (metrics,) = tmp_path.glob("outputs/*/0/metrics.json")
    assert shard_files(metrics.parent) == ["labels-0-25.safetensors", "labels-25-50.safetensors"]


def test_a_mistake_that_every_rank_meets_is_one_message(tmp_path):
    output = finished(
        [*TRAIN, "data=files", "data.train=absent.csv", "trainer.devices=2", "device=cpu"], tmp_path, code=1
    )
    device, message = output.splitlines()
    assert (
        device == "Device: cpu, for the first of 2 ranks." and message.startswith("error: ") and "absent.csv" in message
    )
    assert not list(tmp_path.glob("outputs/*"))


def test_a_wrong_world_size_is_an_error(tmp_path):
    output = finished([*TRAIN, "trainer.devices=3"], tmp_path, code=1, RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    assert output.startswith(
        "error: trainer.devices=3 × trainer.num_nodes=1 needs 3 process(es), but torchrun has started 2"
    )


def test_the_kill_check(tmp_path):
    output = finished([sys.executable, ROOT / "scripts" / "check_kills.py", "--kills=4"], tmp_path)
    assert "SIGKILL" in output and "SIGTERM" in output and output.count("equal the unbroken run's") == 2


def test_rank_0_fits_the_second_stage_alone_with_its_folds(tmp_path):
    lines = (f"__label__{label} {text}\n" for text, label in zip(*rows(200, seed=0), strict=True))
    (tmp_path / "rows.txt").write_text("".join(lines))
    settings = ["data=files", "data.train=rows.txt", "model.dim=8", "trainer.max_epochs=1", "device=cpu"]
    output = finished([*TRAIN, *settings, "trainer.devices=2", "strategy=sharded", "output_dir=run"], tmp_path)
    assert output.count("holds the features and labels of its training rows") == 1
    assert Predictor.load(tmp_path / "run" / "model").model.second_stage.calibration.rows == 200
