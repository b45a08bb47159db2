"""Runs a guide's commands and Python examples in this process, in the working folder."""

import logging
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

from topk_train.cli.main import main

ROOT = Path(__file__).parents[1]


def run_guide(name):
    """Returns the variables of the Python examples."""
    shutil.copytree(ROOT / "data" / "samples", "data/samples")
    guide, variables = (ROOT / "docs" / "guides" / name).read_text("utf-8"), {}
    for language, code in re.findall(r"^```(bash|python)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, variables)
            continue
        for line in code.splitlines():
            words = shlex.split(line)
            assert words[:3] == ["python", "-m", "topk_train"]
            with (
                mock.patch.object(sys, "argv", words[2:]),
                mock.patch.multiple(logging.getLogger("topk_train"), handlers=[], propagate=True),
            ):
                main()
    return variables
