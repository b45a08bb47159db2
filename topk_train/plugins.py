"""Finds the parts that a config or a saved model names, and checks the options that they are given."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, NoneType, UnionType
from typing import Any, get_args

from topk_train.errors import UserError

# What an option may hold, by its parameter's annotation. Options with other annotations are left to their function.
SCALARS: dict[type, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda value: isinstance(value, int) and value in (0, 1)),
    int: ("a whole number", lambda value: type(value) is int),
    float: ("a number", lambda value: type(value) in (int, float)),
    NoneType: ("null", lambda value: value is None),
}


def module_for(package: str, kind: object, what: str) -> ModuleType:
    """Import the module `kind` of `package`. `kind` may come from a user's file, so it can name nothing else."""
    if not (isinstance(kind, str) and kind.isidentifier() and kind[0] != "_" and find_spec(f"{package}.{kind}")):
        raise UserError(f"unknown {what} {kind!r}; the model may come from a newer topk_train, so try upgrading")
    return import_module(f"{package}.{kind}")


def import_target(path: str, group: str) -> Any:
    """Import the class or function that a `_target_` names, such as "topk_train.losses.Lk"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import {group}._target_={path} ({error}); is its folder on PYTHONPATH?") from error


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` has a parameter of that name."""
    return name in inspect.signature(function).parameters


def check_options(options: Mapping[str, Any], group: str, *functions: Callable[..., Any]) -> None:
    """Raise `UserError` for an option that none of `functions` takes, or whose value has the wrong type.

    Args:
        options: The keyword arguments that the user has set.
        group: Their config group, for the message.
        functions: Each passes the options that it does not know on to the next.
    """
    signatures = [inspect.signature(function).parameters for function in functions]
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signatures[-1].values())
    for name, value in options.items():
        parameter = next((parameters[name] for parameters in signatures if name in parameters), None)
        if parameter is None:
            if not takes_any:
                raise UserError(f"there is no option {group}.{name} for this {group}; `--help` lists the options")
            continue
        annotation = parameter.annotation
        kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        if all(kind in SCALARS for kind in kinds) and not any(SCALARS[kind][1](value) for kind in kinds):
            raise UserError(f"{group}.{name} must be {' or '.join(SCALARS[kind][0] for kind in kinds)}; got {value!r}")


def call(function: Callable[..., Any], group: str, /, *arguments: Any, **options: Any) -> Any:
    """Call `function` with the options of a config group, once they are checked."""
    check_options(options, group, function)
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise UserError(f"the options of {group} are incomplete: {error}") from error
    return function(*arguments, **options)
