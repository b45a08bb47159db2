"""Writes docs/api.md from the signatures and docstrings of the public API: python scripts/write_api_reference.py

A name joins the page when it joins the `__all__` of one of the packages in SECTIONS.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
SECTIONS = {
    "Training and predicting": "topk_train",
    "Losses": "topk_train.losses",
    "Metrics": "topk_train.metrics",
    "Theory": "topk_train.theory",
}
# These are public too, though in no `__all__`.
EXTRAS = {
    "topk_train": [
        ("topk_train.inference.predictor", "Prediction"),
        ("topk_train.errors", "UserError"),
    ],
    "topk_train.metrics": [("topk_train.ragged", "Ragged")],
}
LINE_LENGTH = 110


def definition(item: Any) -> Any:
    """The syntax tree of a function or a class. Unlike `inspect.signature`, it reads alike in every Python version."""
    return ast.parse(textwrap.dedent(inspect.getsource(item))).body[0]


def call_line(name: str, parameters: list[str], returns: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"])


def parameters_of(function: ast.FunctionDef) -> list[str]:
    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + ("" if default is None else f" = {ast.unparse(default)}")

    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = list(map(written, positional, defaults))
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (ast.unparse(arguments.vararg) if arguments.vararg else ""))
    parameters += map(written, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    return [parameter for parameter in parameters if parameter not in ("self", "cls")]


def is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").startswith("topk_train")


def signature(name: str, item: Any) -> str:
    if not inspect.isclass(item):
        function = definition(item)
        return call_line(name, parameters_of(function), f" -> {ast.unparse(function.returns)}")
    for base in filter(is_ours, item.__mro__):
        body = definition(base).body
        for node in body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return call_line(name, parameters_of(node))
        if "__dataclass_fields__" in vars(base) or "_fields" in vars(base):
            fields = [ast.unparse(node) for node in body if isinstance(node, ast.AnnAssign)]
            if not any(field.startswith("_") for field in fields):  # Otherwise only the package constructs it.
                return call_line(name, fields)
    return f"class {name}"


def markdown(docstring: str) -> Iterator[str]:
    """Turn a docstring's paragraphs into Markdown: sections such as `Args:` into lists, and examples into code."""
    for paragraph in re.split(r"\n\n+", docstring):
        title, _, body = paragraph.partition("\n")
        if title in ("Example:", "Examples:"):
            paragraph = textwrap.dedent(body)
        if paragraph.lstrip().startswith(">>>"):
            yield f"```pycon\n{textwrap.dedent(paragraph)}\n```"
        elif paragraph.startswith("    "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        elif title in ("Args:", "Attributes:", "Raises:"):
            entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            bullets = (re.sub(r"^(.+?): ", r"- `\1`: ", entry) for entry in entries)
            yield "\n".join([f"**{title}**", "", *bullets])
        elif title in ("Returns:", "Yields:"):
            yield f"**{title}** {' '.join(body.split())}"
        else:
            yield paragraph


def entry(name: str, item: Any, level: int = 3) -> Iterator[str]:
    """Describe a function, or a class with the documented public methods and properties that it defines."""
    yield f"{'#' * level} `{name}`"
    if not isinstance(item, property):
        yield f"```python\n{signature(name, item)}\n```"
    yield from markdown(inspect.cleandoc(item.__doc__))
    for member_name, member in vars(item).items() if inspect.isclass(item) else ():
        member = getattr(member, "__func__", member)  # This unwraps class methods and static methods.
        is_method = inspect.isfunction(member) or isinstance(member, property)
        if is_method and member.__doc__ and not member_name.startswith("_"):
            yield from entry(f"{name}.{member_name}", member, level + 1)


def public_items(package: str) -> dict[str, Any]:
    module = import_module(package)
    items = {name: getattr(module, name) for name in module.__all__}
    # The top package repeats some names of the others, and those are described there.
    elsewhere = tuple(other for other in SECTIONS.values() if other.startswith(f"{package}."))
    items = {name: item for name, item in items.items() if not item.__module__.startswith(elsewhere)}
    if package == "topk_train.theory":  # It shares names with the losses, and is used as `theory.NAME`.
        items = {f"theory.{name}": item for name, item in items.items()}
    return items


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def page() -> str:
    parts = ["# API reference", "`scripts/write_api_reference.py` writes this page from the docstrings."]
    for title, package in SECTIONS.items():
        items = public_items(package)
        contents = [f"In `{package}`: {', '.join(map(link, items))}."]
        for module, name in EXTRAS.get(package, ()):
            items[name] = getattr(import_module(module), name)
            contents.append(f"In `{module}`: {link(name)}.")
        parts += [f"## {title}", "\n".join(contents)]
        for name, item in items.items():
            parts += entry(name, item)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
