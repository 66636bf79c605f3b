"""Runs the examples in the README, in the pages under docs/, and in the docstrings.

The Python blocks of a page run in order and share their names, and a `pycon` block must print what
it shows. A block that cannot run is fenced as `text`, or follows the line `<!-- not run -->`. One
that follows `<!-- needs package -->` is a slow test of its own, after the page's other blocks. A
docstring's example may use `torch`, `up`, `Ragged`, and the names of its module and its package.
"""

import ast
import doctest
import importlib
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch

import unpadded as up

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
BLOCK = re.compile(
    r"(?:<!-- (?:(?P<skip>not run)|needs (?P<needs>\w+)) -->\s*?)?"
    r"^ *(?P<fence>`{3,})(?P<language>\w*)[^\n]*\n"
    r"(?P<code>.*?)^ *(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(text, needs=None):
    """Each block to run, after as many blank lines as make a traceback show the page's own."""
    return [
        "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        for match in BLOCK.finditer(text)
        if match["language"] in ("python", "pycon")
        and not match["skip"]
        and match["needs"] == needs
    ]


def docstrings(path):
    """Read from the source, since doctest's finder misses a class that is renamed for pickling."""
    for node in ast.walk(ast.parse(read(path))):
        has_docstring = isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
        if has_docstring and (text := ast.get_docstring(node)):
            yield getattr(node, "name", path.stem), node.body[0].lineno - 1, text


def name_of(path):
    return path.relative_to(ROOT).as_posix()


PAGES = [p for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if blocks(read(p))]
EXTRAS = [
    pytest.param(page, package, id=f"{name_of(page)}-{package}")
    for page in PAGES
    for package in sorted({match["needs"] for match in BLOCK.finditer(read(page))} - {None})
]
MODULES = [path for path in sorted(SOURCE.rglob("*.py")) if re.search(r"(?m)^ *>>> ", read(path))]


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples_on_page(page, monkeypatch):
    run(page, blocks(read(page)), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "package"), EXTRAS)
def test_examples_that_need_another_package(page, package, monkeypatch):
    pytest.importorskip(package)
    run(page, blocks(read(page)) + blocks(read(page), package), monkeypatch)


def run(page, codes, monkeypatch):
    # A real module, because dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in codes:
        if code.lstrip().startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
            session.globs = vars(module)
            assert doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed == 0
        else:
            exec(compile(code, str(page), "exec"), vars(module))


def test_the_api_reference_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert read(writer["PAGE"]) == writer["page"](), "Run python docs/write_api.py."


@pytest.mark.parametrize("path", MODULES, ids=name_of)
def test_examples_in_docstrings(path):
    name = ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    module = importlib.import_module(name)
    exported = vars(importlib.import_module(module.__package__))
    names = {"torch": torch, "up": up, "Ragged": up.Ragged, **exported, **vars(module)}
    parser, runner = doctest.DocTestParser(), doctest.DocTestRunner(verbose=False)
    for owner, line, text in docstrings(path):
        runner.run(parser.get_doctest(text, names, owner, str(path), line))
    assert runner.tries > 0 and runner.failures == 0


def test_only_unmarked_python_blocks_are_run():
    page = """\
```python
first
```
<!-- not run -->

```python
marked
```
```text
output
```
- In a list:
  ```python
  second
  ```
"""
    assert blocks(page) == ["\nfirst\n", "\n" * 13 + "second\n"]
    assert ROOT / "docs" / "layers.md" in PAGES
