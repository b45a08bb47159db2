"""`fit` as a library: in memory, and a good guest in its caller's process."""

import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from topk_train import Predictor, TrainConfig, fit, from_arrays
from topk_train.data.sets.synthetic import load_synthetic
from topk_train.errors import UserError
from topk_train.training import defaults
from topk_train.training.continuation import data_start

DATA = load_synthetic(60, 400, 50, 50, 8)
LABELS = [f"label{row % 12}" for row in range(120)]
TEXTS = [f"about {label} number{row}" for row, label in enumerate(LABELS)]


def config(**options):
    named = {key.replace("__", "."): value for key, value in options.items()}
    return TrainConfig.from_options({"k": 2, "trainer.max_epochs": 2, "data.batch_size": 40, **named})


class NoSteps(pl.Callback):
    def figures(self, k, knows_p):
        return []

    def on_train_start(self, *_):
        pytest.fail("training has started")


def on_each_step(action):
    return pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: action())


def test_in_memory_gives_the_model_that_a_folder_gives_though_the_best_weights_are_not_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unsteady = config(optim__schedule="constant", optim__tables__lr=3, trainer__max_epochs=30, checkpoint__patience=2)
    unsteady = unsteady.with_options({"trainer.check_val_every_n_epoch": 0.5})
    in_memory = fit(unsteady, DATA)
    assert os.listdir() == [] and in_memory.metrics["train/best_step"] < in_memory.metrics["train/steps"]
    fit(unsteady.with_options({"output_dir": tmp_path / "run"}), DATA)
    in_memory.save(tmp_path / "saved")
    rows = DATA.test.features.dense
    for folder in ("run/model", "saved"):
        assert Predictor.load(folder).predict(rows, probabilities=True) == in_memory.predict(rows, probabilities=True)


def host_state():
    return (
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (torch.get_num_threads(), sys.float_info.min / 2, torch.is_grad_enabled()),
        [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
        [(log.level, list(log.handlers)) for log in map(logging.getLogger, ["", "topk_train", "pytorch_lightning"])],
        list(warnings.filters),
    )


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
def test_the_process_is_left_as_it_was_found(failure):
    def step():
        handlers.append(signal.getsignal(signal.SIGTERM))
        if failure:
            raise failure

    fit(config(), DATA)  # Libraries add warning filters when they are first imported.
    torch.set_flush_denormal(False)
    before, handlers = host_state(), []
    try:
        fit(config(trainer__threads=2), DATA, callbacks=[on_each_step(step)])
    except BaseException as error:
        assert type(error) is failure
    assert host_state() == before and set(handlers) == {signal.getsignal(signal.SIGTERM)}


def test_a_notebook_shows_progress(monkeypatch, capsys):
    fit(config(), DATA)
    assert "Training:" not in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    fit(config(), DATA)
    assert "Training: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint.monitor": "val/r@7"}, "val/r@7 is not measured; choose from val/top1_error"),
        ({"callbacks.ranking.ks": [0]}, "ks must list whole numbers"),
        ({"callbacks.retrieval.every_validation": "no"}, "every_validation must be true or false"),
        ({"model": "mlp", "model.bias": "no"}, "model.bias must be true or false"),
        ({"model": "small_cnn", "model.width": 1.5}, "model.width must be a whole number"),
        ({"model": "mlp", "model.layers": 2}, "no option model.layers"),
        ({"resume": "auto"}, "resume needs a folder"),
        ({"logger": "wandb"}, "logger needs a folder"),
    ],
)
def test_a_mistake_is_refused_before_any_data_is_read(options, message):
    with pytest.raises(UserError, match=message):
        fit(TrainConfig.from_options({"data": "files", "data.train": "no such file", **options}))


def test_options_for_making_a_dataset_are_refused_beside_one_that_is_made():
    with pytest.raises(UserError, match="data.min_count has no effect"):
        fit(config(data__min_count=2), DATA)


def test_a_caller_may_have_turned_gradients_off():
    with torch.inference_mode():
        inside = fit(config(), DATA, build_model=False)
    assert inside.metrics["val/regret"] == fit(config(), DATA, build_model=False).metrics["val/regret"]


def test_a_monitor_that_this_data_lacks_is_refused_before_the_first_step():
    with pytest.raises(UserError, match="val/regret is not measured"):
        fit(config(checkpoint__monitor="val/regret"), from_arrays(TEXTS, LABELS), callbacks=[NoSteps()])


@pytest.mark.parametrize("change", [{"label_reduction": "sum"}, {"rare_label_power": 0.5}])
def test_resuming_refuses_another_objective(change, tmp_path):
    fit(first := config(output_dir=tmp_path, resume="auto"), DATA, build_model=False)
    with pytest.raises(UserError, match=f"{next(iter(change))} was"):
        fit(first.with_options(change), DATA)


def test_a_short_run_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "SHORTLIST_FROM_LABELS", 10)  # From there on, the dropout follows the epochs.
    data, short = from_arrays(TEXTS, LABELS), config(output_dir=tmp_path, resume="auto", head="dense")
    first = fit(short, data, build_model=False)
    longer = fit(short.with_options({"trainer.max_epochs": 6}), data, build_model=False)
    assert (
        longer.metrics["train/steps"] == 3 * first.metrics["train/steps"] and longer.config.model == first.config.model
    )


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_another_optimiser_learns_at_its_automatic_rate(name):
    data, options = load_synthetic(200, 4000, 300, 5, 16), {"k": 5, "trainer__max_epochs": 3, "model": "linear"}
    usual = fit(config(**options), data, build_model=False).metrics["val/regret"]
    assert fit(config(**options, optim__tables__name=name), data, build_model=False).metrics["val/regret"] < 1.3 * usual


def test_init_from_continues_a_model_of_mixed_columns(tmp_path):
    records = [{"text": text, "size": row % 7} for row, text in enumerate(TEXTS)]
    fit(config(model__dim=16), from_arrays(records, LABELS)).save(tmp_path)
    again = config(init_from=tmp_path)
    continued = fit(again, from_arrays(records[::-1], LABELS[::-1], start=data_start(again)))
    assert continued.predict(records[:1])[0].labels[0] == LABELS[0]
    with pytest.raises(UserError, match="other inputs than the model"):
        fit(again, from_arrays([record | {"size": 9 * record["size"]} for record in records], LABELS))


def test_init_from_applies_or_refuses_each_model_option(tmp_path):
    fit(config(model__dim=16), from_arrays(TEXTS, LABELS)).save(tmp_path)
    again = config(init_from=tmp_path, model__dropout=0.05)
    data = from_arrays([*TEXTS, *["new words"] * 9], [*LABELS, *["new"] * 9], start=data_start(again))
    continued = fit(again, data)
    assert continued.predictor.model.encoder.dropout == 0.05 and continued.predict(["new words"])[0].labels[0] == "new"
    with pytest.raises(UserError, match="model.dim is 32, but the model in .* has 16"):
        fit(again.with_options({"model.dim": 32}), data)
    with pytest.raises(UserError, match="other inputs than the model.*data_start"):
        fit(again, from_arrays([f"other {text}" for text in TEXTS], LABELS))
