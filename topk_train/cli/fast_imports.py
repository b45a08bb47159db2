"""Imports Lightning in about half its usual time."""

import sys
from importlib import import_module
from typing import Any
from unittest.mock import patch

UNUSED = ("torchvision", "scipy", "matplotlib", "transformers", "torchaudio")


def import_lightning() -> None:
    """Lightning imports torchmetrics, which imports every optional package it finds, for metrics we never use.

    Only our own process does this: a program that imports the library keeps all of torchmetrics.
    """
    if "torchmetrics" in sys.modules:
        return
    from lightning_utilities.core.imports import RequirementCache

    is_installed = RequirementCache.__bool__

    def is_wanted(cache: Any) -> bool:
        return not str(cache.requirement).startswith(UNUSED) and is_installed(cache)

    with patch.object(RequirementCache, "__bool__", is_wanted):
        import_module("torchmetrics")
