"""`prepare`: read and cache the data, so that a job does not spend its allocation on it."""

from omegaconf import DictConfig

from topk_train.cli.settings import typed_config
from topk_train.training.sources import load_dataset


def run(config: DictConfig) -> None:
    """Load the data that the training options name, which fills the cache."""
    dataset = load_dataset(typed_config(config))
    rows = len(dataset.train) + len(dataset.val) + (0 if dataset.test is None else len(dataset.test))
    print(f"Ready: {rows:,} rows and {dataset.num_labels:,} labels. To train, run the same line without `prepare`.")
