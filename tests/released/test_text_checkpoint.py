"""Release 3a47c21 wrote text_run/checkpoint at step 4 of `COMMAND`, and went on to `LOSSES`. Never write it anew."""

import shutil
from pathlib import Path

import pytest

from tests.runs import run
from topk_train.errors import UserError

SAVED = Path(__file__).with_name("text_run")
COMMAND = [
    *("data=files", f"data.train='{SAVED}/rows.txt'", "data.cache=false", "k=2", "model.dim=8", "device=cpu"),
    *("trainer.max_epochs=8", "trainer.check_val_every_n_epoch=4", "trainer.log_every_n_steps=1", "resume=auto"),
]
LOSSES = [0.507789, 0.184258, 0.121801, 0.056975, 0.076741, 0.035714, 0.061436, 0.058656]


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(SAVED / "checkpoint", tmp_path / "checkpoints" / "step-000000004")
    return tmp_path


def test_the_same_command_resumes_with_the_old_settings_and_can_resume_again(folder):
    history = run(folder, *COMMAND).history
    assert [entry["train/loss"] for entry in history if "train/loss" in entry] == pytest.approx(LOSSES, abs=1e-5)
    assert run(folder, *COMMAND, "trainer.max_epochs=9").metrics["train/steps"] == 9


@pytest.mark.parametrize("option", ["model.bias", "data.fold_marks"])
def test_a_newer_option_cannot_be_turned_on_midway(folder, option):
    with pytest.raises(UserError, match=f"{option} was False and is now True"):
        run(folder, *COMMAND, f"{option}=true")
