"""The options with which commands name labels. A config of an earlier release may lack any of them."""

from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.model_input import listed, switch
from topk_train.data.reading.source import open_source
from topk_train.errors import UserError


def named_labels(config: DictConfig, option: str) -> list[str] | None:
    """The labels that `OPTION_labels` and `OPTION_file` name together, or None if neither is set."""
    given, path = config.get(f"{option}_labels"), config.get(f"{option}_file")
    if given is None and path is None:
        return None
    names = list(map(str, listed(given)))
    if path is not None:
        with open_source(Path(path).expanduser(), config.encoding) as source:
            names += filter(None, (line.strip() for _, line in source.lines()))
    return names


def allowed_labels(config: DictConfig) -> list[str] | str | None:
    """The subset that `only` names, or the labels of `only_labels` and `only_file`, or None."""
    subset, labels = config.get("only"), named_labels(config, "only")
    if subset is not None and labels is not None:
        raise UserError("only names a subset of the model's, so leave only_labels and only_file out")
    return labels if subset is None else str(subset)


def allow_repeats(config: DictConfig) -> bool | None:
    """That option, which may be null."""
    return None if config.get("allow_repeats") is None else switch(config, "allow_repeats")
