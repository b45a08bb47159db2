"""Finds the module for a kind that a saved model names."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from topk_train.errors import UserError


def module_for(package: str, kind: object, what: str) -> ModuleType:
    """`kind` may come from a user's file, so it can only name a module directly inside `package`."""
    if not (isinstance(kind, str) and kind.isidentifier() and kind[0] != "_" and find_spec(f"{package}.{kind}")):
        raise UserError(f"unknown {what} {kind!r}; the model may come from a newer topk_train, so try upgrading")
    return import_module(f"{package}.{kind}")
