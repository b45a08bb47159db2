"""Imports point one way, as docs/architecture.md draws them."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import topk_train
from topk_train.aliases import MOVED_MODULES, MOVED_NAMES

PACKAGE = Path(topk_train.__file__).parent
# A part may import those after it.
LAYERS = [
    *("__main__", "cli", "estimator", "server", "reports", "training", "inference", "models", "data"),
    *("theory", "losses", "metrics", "parallel", "kernels"),
    *("ragged", "plugins", "ownership", "atomic", "locks", "errors", "aliases"),
]
LIBRARY_USERS = {
    "hydra": {"cli"},
    "omegaconf": {"cli"},
    "pytorch_lightning": {"training"},
    "lightning_fabric": {"training"},
    "wandb": {"training"},
    "fastapi": {"server"},
    "sklearn": {"estimator"},
    "numba": {"kernels", "models"},
}
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported(path):
    """Every import, also those inside functions and those for type checkers. `from a import b` gives a.b."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imported(path)) for module, path in FILES.items()}


def own_modules(names):
    modules = (name if name in FILES else name.rpartition(".")[0] for name in names)
    return {module for module in modules if module in FILES}


def layer(module):
    return module.split(".")[1]


def test_imports_point_down_the_layers():
    upward = [
        f"{module} imports {other}"
        for module, names in IMPORTS.items()
        for other in own_modules(names)
        if LAYERS.index(layer(other)) < LAYERS.index(layer(module))
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: own_modules(names) for module, names in IMPORTS.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("library", LIBRARY_USERS)
def test_a_framework_stays_in_its_layer(library):
    users = {layer(module) for module, names in IMPORTS.items() if library in {name.split(".")[0] for name in names}}
    assert users <= LIBRARY_USERS[library]


def test_the_package_uses_none_of_its_old_paths():
    old = {f"topk_train.{path}" for path in [*MOVED_MODULES, *MOVED_NAMES]}
    assert {name for names in IMPORTS.values() for name in names if {name, name.rpartition(".")[0]} & old} == set()
