"""`serve`: answer predictions over HTTP."""

import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from topk_train.cli.model_input import load_predictor, switch
from topk_train.errors import UserError
from topk_train.inference.predictor import Predictor
from topk_train.server.http_server import Settings
from topk_train.server.listener import serve_folder
from topk_train.server.model_source import ModelSource
from topk_train.server.schema import Limits

# For a config that was written for an earlier release.
NEWER_OPTIONS = {"workers": 1, "private_copy": True, "admin_key_file": None, "access_log_file": None}


def read_api_key(path: str | None, name: str = "API") -> str | None:
    """The key in the file `path`, or else in $TOPK_TRAIN_API_KEY, or None. `name="admin"` reads the admin key.

    The key itself is never an option, because any user of the machine can read a command line.
    """
    if path is None:
        key = os.environ.get(f"TOPK_TRAIN_{name.upper()}_KEY", "").strip()
    elif not (key := Path(path).expanduser().read_text("utf-8-sig", errors="replace").strip()):
        raise UserError(f"{path} is empty; write the {name} key into it, or leave {name.lower()}_key_file unset")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the {name} key must be one line of printable ASCII, because it travels in an HTTP header")
    return key or None


def _load(options: dict[str, Any], folder: Path, verify: bool) -> Predictor:
    """The model in `folder`, opened with the command's options."""
    return load_predictor(DictConfig(options | {"model_dir": str(folder), "verify": verify or options["verify"]}))


def run(config: DictConfig) -> None:
    """Run the command with the options of conf/serve.yaml."""
    options: Any = OmegaConf.to_container(config, resolve=True)
    config = DictConfig(NEWER_OPTIONS | options)
    if not config.model_dir:
        raise UserError("name the model with model_dir=RUN/model, where RUN is the folder of a training run")
    if type(config.workers) is not int or config.workers < 1:
        raise UserError(f"workers must be a whole number above 0, got {config.workers!r}")
    folder, log_file = Path(str(config.model_dir)).expanduser(), config.access_log_file
    if log_file is not None and Path(str(log_file)).expanduser().resolve().is_relative_to(folder.resolve()):
        raise UserError(f"access_log_file={log_file} lies inside the model's folder; write it somewhere else")
    settings = Settings(
        Limits(**{field.name: config[field.name] for field in fields(Limits)}),
        read_api_key(config.api_key_file),
        read_api_key(config.admin_key_file, "admin"),
        None if log_file is None else str(log_file),
    )
    source = ModelSource(folder, partial(_load, options), switch(config, "private_copy"))
    serve_folder(source, str(config.host), config.port, settings, config.workers)
