"""The `deep_ep` stand-in is built on tokenyard's public names and `tokenyard.engine` alone."""

import ast

import pytest

import tokenyard as ty
from tokenyard import compat, engine

PUBLIC = {"tokenyard": {*ty.__all__, "engine"}, "tokenyard.engine": set(engine.__all__)}
# Public, for all their underscores: those of named tuples, and one of PyTorch's.
DOCUMENTED = ("_replace", "_fields", "_asdict", "_assert_async")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def private_uses(source):
    """Imports of what is not public, and private attributes of anything but `self`."""
    nodes, modules = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name in PUBLIC:
                    modules[alias.asname or "tokenyard"] = alias.name if alias.asname else "tokenyard"
                elif alias.name.startswith("tokenyard"):
                    yield alias.name
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tokenyard"):
            for alias in node.names:
                if alias.name not in PUBLIC.get(node.module, ()):
                    yield f"{node.module}.{alias.name}"
                elif alias.name == "engine":
                    modules[alias.asname or "engine"] = "tokenyard.engine"
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            unlisted = owner in modules and node.attr not in PUBLIC[modules[owner]]
            if unlisted or (is_private(node.attr) and owner != "self"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            name = node.args[1]
            if isinstance(name, ast.Constant) and is_private(name.value):
                yield ast.unparse(node)


def test_stand_in_uses_nothing_private():
    files = sorted((compat.path() / "deep_ep").rglob("*.py"))
    assert files
    assert [(file.name, use) for file in files for use in private_uses(file.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "from tokenyard import _C",
        "import tokenyard._bridge",
        "from tokenyard.quantized import to_operand",
        "from tokenyard.engine import plan_of",
        "import tokenyard as ty; ty.layer.Moe",
        "from tokenyard import engine; engine.to_operand",
        "self._exchange._endpoint",
        "getattr(route, '_plan')",
    ],
)
def test_each_kind_of_private_use_is_noticed(source):
    assert list(private_uses(source))
