"""`serve`: answer predictions over HTTP."""

import os
from dataclasses import fields
from pathlib import Path

from omegaconf import DictConfig

from topk_train.cli.model_input import load_predictor
from topk_train.errors import UserError
from topk_train.server.listener import listen, serve
from topk_train.server.schema import Limits


def read_api_key(path: str | None) -> str | None:
    """The key in the file `path`, or else in $TOPK_TRAIN_API_KEY, or None.

    The key itself is never an option, because any user of the machine can read a command line.
    """
    if path is None:
        key = os.environ.get("TOPK_TRAIN_API_KEY", "").strip()
    elif not (key := Path(path).expanduser().read_text("utf-8-sig", errors="replace").strip()):
        raise UserError(f"{path} is empty; write the API key into it, or leave api_key_file unset")
    if not (key.isascii() and key.isprintable()):
        raise UserError("the API key must be one line of printable ASCII, because it travels in an HTTP header")
    return key or None


def run(config: DictConfig) -> None:
    """Run the command with the options of conf/serve.yaml."""
    limits = Limits(**{field.name: config[field.name] for field in fields(Limits)})
    api_key = read_api_key(config.api_key_file)
    predictor = load_predictor(config)
    with listen(str(config.host), config.port) as listener:
        serve(predictor, listener, limits, api_key)
