"""Imports point one way, and torch's private names are used in two files."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
BASE = {"errors", "_arguments", "_cached", "_dynamo", "_torch", "_tracing", "_tree"}
CORE = {"ragged", "steps", "recurrence"}
# What each part of the package may import, besides itself and `BASE`.
MAY_IMPORT = {
    **{part: set() for part in BASE},
    "ragged": set(),
    "compiler": set(),
    "backends": {"compiler"},
    "export": {"compiler", "backends"},
    "steps": {"ragged", "compiler", "backends", "export"},
    "recurrence": {"ragged", "compiler", "backends", "export", "steps"},
    "nn": {*CORE, "export"},
    "data": CORE,
    "fluid": CORE,
    "": {*CORE, "nn", "data"},
    "cli": {"", *CORE, "backends", "nn", "data"},
}
PRIVATE = re.compile(r"\._(?!_)")
PRIVATE_ATTRIBUTES = {"_version", "_schema", "_base", "_parameters", "_buffers", "_modules"}


def name_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    name_of(path): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(SOURCE.glob("unpadded/**/*.py"))
}


def imported_names(nodes):
    """Each name that is bound by an import, and its full dotted path."""
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((alias.asname or alias.name, prefix + alias.name) for alias in node.names)


def our_modules(nodes):
    paths = [path for _, path in imported_names(nodes) if path.partition(".")[0] == "unpadded"]
    return {path if path in TREES else path.rpartition(".")[0] for path in paths}


def part_of(module):
    return [*module.split("."), ""][1]


def private_uses(tree):
    imports = imported_names(ast.walk(tree))
    from_torch = {name: path for name, path in imports if path.startswith("torch")}
    found = {path for path in from_torch.values() if PRIVATE.search(path)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.match(f".{node.attr}"):
            spelling = ast.unparse(node)
            root = spelling.partition(".")[0]
            if root in from_torch or (node.attr in PRIVATE_ATTRIBUTES and root != "self"):
                found.add(spelling)
    return found


def test_every_part_has_its_place():
    assert set(map(part_of, TREES)) == set(MAY_IMPORT)


def test_imports_point_one_way():
    upwards = [
        f"{module} imports {other}"
        for module, tree in TREES.items()
        for other in our_modules(ast.walk(tree))
        if part_of(other) not in {part_of(module), *BASE, *MAY_IMPORT[part_of(module)]}
    ]
    assert upwards == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: our_modules(ast.walk(tree)) for module, tree in TREES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(TREES)


def test_private_torch_names_are_used_in_two_files():
    users = {module: uses for module, tree in TREES.items() if (uses := private_uses(tree))}
    assert users.pop("unpadded._torch") and users.pop("unpadded._dynamo")
    assert users == {}


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch._C.f()",
        "from torch.utils import _pytree",
        "from torch._ops import OpOverload",
        "import torch.nn.functional as F; F._reduction",
        "tensor._version",
    ],
)
def test_private_name_is_found_however_it_is_spelled(code):
    assert private_uses(ast.parse(code))


def test_no_property_takes_a_lock_that_a_fork_could_copy():
    functions = (n for t in TREES.values() for n in ast.walk(t) if isinstance(n, ast.FunctionDef))
    decorators = {ast.unparse(decorator) for f in functions for decorator in f.decorator_list}
    assert "cached" in decorators
    assert [name for name in decorators if name.endswith("cached_property")] == []


def test_benchmarks_import_nothing_from_the_tests():
    tests = {"tests", *(path.stem for path in Path(__file__).parent.iterdir())}
    trees = [
        ast.parse(path.read_text("utf-8")) for path in SOURCE.parent.glob("benchmarks/**/*.py")
    ]
    imported = {path for tree in trees for _, path in imported_names(ast.walk(tree))}
    assert trees and tests.isdisjoint(path.partition(".")[0] for path in imported)
