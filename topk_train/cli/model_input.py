"""What the commands that use a saved model share."""

import glob
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig
from tqdm import tqdm

from topk_train.data.reading.options import ReadOptions
from topk_train.errors import UserError
from topk_train.inference.input_files import EncodedRows, encode_files
from topk_train.inference.output_files import is_output_file
from topk_train.inference.predictor import Predictor
from topk_train.ownership import check_replaceable


def listed(value: Any) -> list[Any]:
    """An option that takes one value or a list, as a list."""
    return [] if value is None else list(value) if isinstance(value, ListConfig) else [value]


def switch(config: DictConfig, key: str) -> bool:
    """An option that must be true or false. Hydra passes `no` on as a string, which would count as true."""
    if not isinstance(config[key], bool):
        raise UserError(f"{key} must be true or false, got {config[key]!r}")
    return config[key]


def _import_encoder(path: str | None) -> Any:
    """What `encoder=package.function` names. The user wrote this path, so importing it needs no further leave."""
    if path is None:
        return None
    try:
        return pkgutil.resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import encoder={path} ({error}); is its folder on PYTHONPATH?") from error


def load_predictor(config: DictConfig) -> Predictor:
    """The model that `model_dir` names."""
    if not config.model_dir:
        raise UserError("name the model with model_dir=RUN/model, where RUN is the folder of a training run")
    allowed = config.get("allow_imports")  # A config that was written for an earlier release lacks both keys.
    return Predictor.load(
        str(config.model_dir),
        config.device,
        verify=switch(config, "verify"),
        allow_imports=allowed if isinstance(allowed, bool) else listed(allowed),
        encoder=_import_encoder(config.get("encoder")),
    )


def input_paths(config: DictConfig) -> list[str]:
    """The paths and globs that `input` names."""
    if not config.input:
        raise UserError("name the rows to read with input=FILE, or input=- for standard input")
    return list(map(str, listed(config.input)))


def output_path(config: DictConfig, key: str) -> Path | None:
    """Where to write, or None for standard output. A file of the user's is refused, unless `overwrite` is set."""
    if config[key] in (None, "-"):
        return None
    path = Path(str(config[key])).expanduser()
    if config.model_dir and path.resolve().is_relative_to(Path(str(config.model_dir)).expanduser().resolve()):
        raise UserError(f"{key}={path} lies inside the model's folder; write it somewhere else")
    if path.is_file():
        others = ("labels_file", "label_names", "filter_file", "exclude_file", "only_file")
        patterns = [os.path.expanduser(name) for name in (*input_paths(config), *map(config.get, others)) if name]
        sources = [Path(name) for pattern in patterns for name in (pattern, *glob.glob(pattern, recursive=True))]
        if any(source.exists() and path.samefile(source) for source in sources):
            raise UserError(f"{key}={path} would overwrite a file that this command reads; choose another name")
        if not switch(config, "overwrite") and not path.is_relative_to("/dev"):
            check_replaceable(path, is_output_file, f"choose another {key}, or set overwrite=true")
    return path


def encoded_input(config: DictConfig, predictor: Predictor, need_labels: bool) -> Iterator[EncodedRows]:
    """The input's rows, with a progress bar on a terminal."""
    options = ReadOptions.from_config({str(key): config[key] for key in config})
    with tqdm(unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as progress:
        for rows in encode_files(predictor, input_paths(config), options, need_labels=need_labels):
            yield rows
            progress.update(len(rows.hidden))
