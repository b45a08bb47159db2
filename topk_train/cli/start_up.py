"""Shortens the wait before training: imports Lightning quickly, while another process parses the data.

As a program, this is that other process. It takes the options of `load_files` as JSON, and fills the cache.
"""

import gc
import json
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from topk_train.data.machine import usable_cores

if TYPE_CHECKING:
    from topk_train.training.config import TrainConfig

# A smaller file is parsed before a process could start. For a larger one the imports are a small part of the wait, and
# a mistake in it would be found twice.
BYTES_TO_READ_AHEAD = range(2**19, 2**27)


def import_lightning() -> None:
    """Import Lightning without the garbage collector, which would spend a third of that time on objects that all stay.

    They are then frozen, so that no later collection walks them either, the one at exit included.
    """
    if "pytorch_lightning" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("pytorch_lightning")
        gc.freeze()
    finally:
        gc.enable()


def _repays_reading_ahead(config: "TrainConfig") -> bool:
    # A run that continues another may read the files by that one's settings.
    is_fresh = config.resume is None and config.init_from is None and "pytorch_lightning" not in sys.modules
    if not (is_fresh and config.data.import_path == "topk_train.data.files.load_files" and usable_cores() > 1):
        return False
    # A pipe can be read only once, so whatever exists must be a plain file.
    options = config.data.options
    values = [item for value in options.values() for item in (value if isinstance(value, list) else [value])]
    with suppress(OSError, ValueError, RuntimeError):  # An option need not be a possible path.
        paths = [path for value in values if isinstance(value, str) and (path := Path(value).expanduser()).exists()]
        are_plain = all(path.is_file() and not path.absolute().is_relative_to("/dev") for path in paths)
        size = sum(path.stat().st_size for path in paths)
        return options.get("cache", True) is True and are_plain and size in BYTES_TO_READ_AHEAD
    return False


@contextmanager
def reading_ahead(config: "TrainConfig") -> Iterator[None]:
    """Parse the run's files into the cache during the block. If that fails, the run meets the mistake and tells it."""
    if not _repays_reading_ahead(config):
        yield
        return
    command, nowhere = [sys.executable, "-m", __name__, json.dumps(config.data.options)], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere) as reader:
        try:
            yield
        finally:
            reader.kill()


if __name__ == "__main__":
    from topk_train.data.files import load_files

    logging.getLogger("topk_train").setLevel(logging.INFO)  # The cache keeps the log, and the run then shows it.
    load_files(**json.loads(sys.argv[1]))
