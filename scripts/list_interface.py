"""Lists what a program can rely on in a checkout, for tests/released: python scripts/list_interface.py CHECKOUT

Run it once for each release. Each line is a signature, a `_target_`, a config key or a route.
"""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml


def signature_line(path: str, item: Any) -> str:
    """Parameters without their annotations; `=` marks one that has a default."""
    try:
        parameters = inspect.signature(item).parameters.values()
    except (TypeError, ValueError):
        return f"name {path}"
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parts = []
    for parameter in parameters:
        if parameter.kind == parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(marks.get(parameter.kind, "") + parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"call {path} {' '.join(parts)}".rstrip()


def python_lines() -> Iterator[str]:
    package = import_module("topk_train")
    names = [found.name for found in pkgutil.walk_packages(package.__path__, "topk_train.")]
    for module in map(import_module, ["topk_train", *(name for name in names if not name.endswith("__main__"))]):
        yield from (f"name {module.__name__}:{name}" for name in getattr(module, "__all__", ()))
        for name, item in vars(module).items():
            is_definition = inspect.isclass(item) or inspect.isfunction(item)
            if name.startswith("_") or not is_definition or item.__module__ != module.__name__:
                continue
            yield signature_line(f"{module.__name__}:{name}", item)
            for member in vars(item) if inspect.isclass(item) else ():
                if not member.startswith("_") and callable(method := getattr(item, member)):
                    yield signature_line(f"{module.__name__}:{name}.{member}", method)
                elif not member.startswith("_") and isinstance(method, property):
                    yield f"name {module.__name__}:{name}.{member}"


def config_lines(tree: dict[str, Any], file: str, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        if key == "_target_":
            yield f"target {value}"
        elif isinstance(value, dict) and value:
            yield from config_lines(value, file, f"{prefix}{key}.")
        elif key != "defaults":
            yield f"key {file} {prefix}{key}"


def main(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    lines = list(python_lines())
    for path in sorted((checkout / "conf").rglob("*.yaml")):
        file = path.relative_to(checkout / "conf").as_posix()
        lines.append(f"file {file}")
        if not file.startswith(("experiment/", "sweeps/", "hydra/", "base.")):
            lines += config_lines(yaml.safe_load(path.read_text(encoding="utf-8")), file)
    for path in (checkout / "topk_train").rglob("app.py"):
        lines += (f"route {route}" for route in re.findall(r'add_api_route\(\s*"(.*?)"', path.read_text("utf-8")))
    print(*dict.fromkeys(lines), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
