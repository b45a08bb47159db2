"""Small training runs for tests, in this process."""

from hydra import compose, initialize_config_dir

from topk_train.cli.main import CONF
from topk_train.cli.settings import typed_config
from topk_train.reports.html import write_report
from topk_train.training.fit import fit

TINY = [
    "data.num_labels=200",
    "data.train_rows=1000",
    "data.val_rows=101",
    "data.test_rows=103",
    "data.dim=16",
    "data.batch_size=64",
    "trainer.max_epochs=2",
]


def configure(*overrides, root="config"):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose(root, list(overrides))


def run(folder, *overrides, save_model=False):
    return train(configure(*overrides, f"output_dir='{folder}'"), overrides, save_model)


def train(config, overrides=(), save_model=False):
    report = write_report if save_model else None
    return fit(typed_config(config, overrides), build_model=save_model, write_report=report).result
