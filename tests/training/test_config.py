"""The typed config, and the choice of every `auto`."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.runs import configure
from topk_train import TrainConfig
from topk_train.cli.settings import typed_config
from topk_train.errors import UserError
from topk_train.training.defaults import Statistics
from topk_train.training.presets import CONF, GROUPS, flatten
from topk_train.training.resolve import resolve

TEXT = Statistics("text", 50_000, 20_000, 80_000, 2.0, 12.0, knows_p=False)
CHOICES = [(group, path.stem) for group in GROUPS for path in sorted((CONF / group).glob("*.yaml"))]


def chosen(options, data=TEXT, **more):
    return resolve(TrainConfig.from_options(options), data, **more)


def test_the_defaults_are_those_of_the_command_line():
    assert TrainConfig.from_options({"data": "synthetic"}) == typed_config(configure())


@pytest.mark.parametrize(("group", "name"), [choice for choice in CHOICES if choice != ("data", "images")])
def test_a_group_means_the_same_as_on_the_command_line(group, name):
    from_python = chosen({"data": "synthetic", "k": 3, group: name})
    assert from_python.to_tree() == resolve(typed_config(configure("k=3", f"{group}={name}")), TEXT).to_tree()


def test_options_may_be_dotted_nested_or_numpys_and_groups_come_first():
    dotted = TrainConfig.from_options({"model.width": np.int64(8), "model": "mlp", "optim.tables.lr": np.float64(0.5)})
    nested = TrainConfig.from_options({"model": "mlp", "optim": {"tables": {"lr": 0.5}}}).with_options(
        {"model.width": 8}
    )
    assert dotted == nested == pickle.loads(pickle.dumps(dotted)) == TrainConfig.from_tree(dotted.to_tree())
    assert dotted.model.options["width"] == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": True}, "k must be a whole number of at least 1; got True"),
        ({"k": "auto"}, "k must be a whole number"),
        ({"k": 30_000}, "k must be less than the number of labels"),
        ({"k.size": 3}, "no option k.size"),
        ({"optim.warmup": 1}, "optim.warmup must be a number of at least 0 and below 1"),
        ({"optim.tables.lr": float("nan")}, "optim.tables.lr must be a number above 0"),
        ({"optim.schedule": "step"}, "optim.schedule must be 'linear', 'cosine' or 'constant'"),
        ({"model.rectify": "no"}, "model.rectify must be true or false; got 'no'"),
        ({"trainer.enable_progress_bar": "off"}, "must be true or false"),
        ({"trainer.epochs": 3}, "no option trainer.epochs"),
        ({"loss": "hinge"}, "loss must be one of auto, bce"),
        ({"model": "../loss/lk"}, "model must be one of"),
        ({"head": "dense", "head.probes": 4}, "head.probes is an option of head=shortlist"),
        ({"callbacks.ranking": None}, "cannot be switched off"),
        ({"callbacks.mine.size": 1}, "callbacks.mine needs a _target_"),
        ({"strategy": "single", "trainer.devices": 2}, "uses one device"),
        ({"output_dir": ""}, "output_dir must be a path"),
        ({"experiment": "lk_cifar"}, "for the command line"),
        ({"head.init": "text"}, "needs label texts"),
        ({"loss": "lk", "loss.smoothing": 2}, "no option loss.smoothing"),
        ({"loss": "bce", "loss.offset": "low"}, "loss.offset must be a number"),
        ({"loss._target_": "nowhere.Loss"}, "cannot import loss._target_=nowhere.Loss"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(UserError, match=message):
        chosen(options)


def test_the_loss_follows_a_changed_k_unless_it_has_its_own():
    assert resolve(chosen({"k": 3}).with_options({"k": 7}), TEXT).loss.k == 7
    assert resolve(chosen({"k": 3, "loss.k": 2}).with_options({"k": 7}), TEXT).loss.k == 2


def test_a_sweeps_none_is_null():
    assert TrainConfig.from_options({"checkpoint.patience": "None"}).checkpoint.patience is None


@pytest.mark.parametrize("seed", range(30))
def test_resolving_leaves_no_auto_keeps_what_was_given_and_is_idempotent(seed):
    draw = random.Random(seed)
    sizes = [round(10 ** draw.uniform(1.1, 6.5)) for _ in range(3)]
    data = Statistics(
        draw.choice(["text", "sparse", "dense", "image"]), *sizes, draw.uniform(1, 12), 9.0, seed % 2 == 0
    )
    pool = {"k": 3, "trainer.max_epochs": 1.5, "optim.tables.lr": 0.2, "data.batch_size": 7, "optim.dense.name": "sgd"}
    given = dict(draw.sample(sorted(pool.items()), 2))
    config = TrainConfig.from_options(given | {"loss": draw.choice(["auto", "bce", "lk_sparse", "cross_entropy"])})
    before = config.to_tree()
    resolved = resolve(config, data)
    settings = dict(flatten(resolved.to_tree()))
    of_the_machine = {"output_dir", "device", "trainer.threads", "callbacks.retrieval.kind", "table_bits"}
    of_the_machine.add("trainer.kernels")
    left_to_training = {"rerank"} if data.kind in ("text", "sparse") and not data.knows_p else set()
    assert {key for key, value in settings.items() if value == "auto"} == of_the_machine | left_to_training
    assert given.items() <= settings.items() and config.to_tree() == before
    assert resolve(resolved, data).to_tree() == resolved.to_tree()


def test_an_automatic_rate_follows_the_optimiser():
    tables = [chosen({"optim.tables.name": name}).optim.tables.lr for name in ("adam", "auto", "adagrad", "sgd")]
    assert tables[0] < tables[1] == tables[2] < tables[3]
    images = replace(TEXT, kind="image", labels=100)
    assert chosen({}, images).optim.dense.name == "muon"
    assert chosen({"optim.dense.name": "adamw"}, images).optim.dense.lr < chosen({}, images).optim.dense.lr / 10


def test_earlier_choices_take_the_place_of_the_rules():
    short = chosen({"trainer.max_epochs": 1})
    assert chosen({"trainer.max_epochs": 6}).model.dropout != short.model.dropout
    assert chosen({"trainer.max_epochs": 6}, earlier=dict(flatten(short.to_tree()))).model == short.model
