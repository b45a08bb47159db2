"""Runs a command line in this process, which saves importing torch again."""

import logging
import sys
from unittest import mock

from topk_train.cli.main import main


def run_command(command, **options):
    """A user's mistake raises `SystemExit` with its message."""
    arguments = ["topk_train", command, *(f"{key}={value}" for key, value in options.items())]
    logger = logging.getLogger("topk_train")
    with mock.patch.object(sys, "argv", arguments), mock.patch.multiple(logger, handlers=[], propagate=True):
        main()
