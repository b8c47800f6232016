"""The generated python/slantile/_core.pyi is up to date, and useful to a type checker."""

import ast
from pathlib import Path

import signatures

from slantile import _core

STUB = ast.parse((Path(__file__).parents[2] / "python/slantile/_core.pyi").read_text())
SCOPES = [(STUB, _core)] + [
    (node, getattr(_core, node.name)) for node in STUB.body if isinstance(node, ast.ClassDef)
]


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_names():
    for scope, real in SCOPES:
        declared = [node.name for node in scope.body if hasattr(node, "name")]
        declared += [node.target.id for node in scope.body if isinstance(node, ast.AnnAssign)]
        assert public(declared) == public(vars(real))


def test_parameters_and_defaults():
    declared = {}
    for scope, real in SCOPES:
        for node in scope.body:
            if not isinstance(node, ast.FunctionDef):
                continue
            member = getattr(real, node.name)
            assert isinstance(member, property) == ("@property" in ast.unparse(node)), node.name
            if not isinstance(member, property):
                declared.setdefault(member, set()).add(signatures.of_definition(node))
    assert _core.matmul in declared
    for function, overloads in declared.items():
        assert overloads == set(signatures.of_callable(function)), function.__name__


def test_every_result_has_a_usable_type():
    """A binding that returns a plain nb::object should return a type of bindings/annotated.hpp."""
    results = {
        node.name: ast.unparse(node.returns)
        for node in ast.walk(STUB)
        if isinstance(node, ast.FunctionDef) and node.name in public([node.name])
    }
    assert results["quantize"].endswith("Quantized")
    assert [name for name, result in results.items() if result == "object"] == []
