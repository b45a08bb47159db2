import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from topk_train.cli.main import CONF, main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loss=hinge"], "lk_ranked"),
        (["epochs=3"], "no such option"),
        (["data=files", "data.train=missing (1).csv"], "missing (1).csv"),
        (["--config-dir", "mine", "experiment=lk_cifar"], "name of a built-in config"),
    ],
)
def test_a_mistake_ends_in_one_message(arguments, message, tmp_path, monkeypatch):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    (tmp_path / "mine" / "experiment" / "lk_cifar.yaml").write_text("k: 2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["topk_train", *arguments])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code.startswith("error: ") and message in stopped.value.code


def test_the_wheel_trains_and_predicts_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, CONF.parent]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    shutil.copytree(CONF.parent / "data" / "samples", tmp_path / "work")

    def command(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path / "work", env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert command("-c", "from topk_train.cli.main import CONF; print(CONF)").startswith(str(tmp_path / "site"))
    printed = command("-m", "topk_train", "data=files", "data.train=kitchen.csv", "k=2", "output_dir=run")
    assert "top2_error" in printed and "Next, try: python -m topk_train predict" in printed
    answers = command("-m", "topk_train", "predict", "model_dir=run/model", "input=queries.txt")
    assert answers.count('"labels"') == len((tmp_path / "work" / "queries.txt").read_text().splitlines())
