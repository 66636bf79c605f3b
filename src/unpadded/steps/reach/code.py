"""What can be told about code without running it. None of it keeps a class alive."""

from __future__ import annotations

import dis
import functools
import os
import sys
import types
from collections.abc import Set
from typing import Any, Literal, NamedTuple

from torch import nn

_LIBRARIES = ("torch", "numpy", __name__.partition(".")[0])
# The parts of the standard library that read no clock, file or environment.
_PURE = "abc argparse builtins cmath collections contextlib copy dataclasses enum fractions "
_PURE += "functools itertools math numbers operator random types typing warnings weakref"
# Their classes read no attribute but those that they are asked for.
_PLAIN_BASES = ("builtins", "abc", "typing", "types", "argparse", nn.Module.__module__)
_MAKES_AN_INSTANCE = {"__new__", "__init__", "__post_init__"}
_NEVER_RUN = {"__repr__", "__del__", "__getstate__", "__setstate__", "__init_subclass__"}
_NEVER_RUN |= {"__dict__", "__weakref__", "_abc_impl", "_backward_cls"}
_REFLECTION = "getattr vars __dict__ __getattribute__ attrgetter methodcaller asdict astuple "
_REFLECTION += "format format_map children modules parameters buffers get_submodule "
_REFLECTION += "get_parameter get_buffer state_dict"

CALLED_BY_TORCH = {"forward", "backward", "setup_context", "training", "__getattr__"}
# Code that uses one of these can reach an attribute without naming it.
REFLECTION = {form + name for name in _REFLECTION.split() for form in ("", "_", "named_")}
READS_ANYTHING = {"eval", "exec", "globals", "open", "input", "__import__"}


@functools.lru_cache(maxsize=4096)
def origin_of(module: object) -> Literal["user", "library", "system"]:
    """A library computes from its arguments alone. The system may answer anything."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return "library" if package in _LIBRARIES else "user"
    # A user's own package may be called `code` or `signal`.
    path = getattr(sys.modules.get(package), "__file__", None) or os.__file__
    if not path.startswith((os.path.dirname(os.__file__), sys.base_prefix)):
        return "user"
    return "library" if package.lstrip("_") in _PURE.split() else "system"


def is_pure(native_function: Any) -> bool:
    module = getattr(native_function, "__module__", None) or "builtins"
    return origin_of(module) == "library" and native_function.__name__ not in READS_ANYTHING


def is_idle(function: types.FunctionType, called: Set[int] | None) -> bool:
    """Whether its code is not among those that were `called`, by id, if that is known."""
    return called is not None and id(function.__code__) not in called


def has_users_code(cls: type) -> bool:
    return any(origin_of(base.__module__) == "user" for base in cls.__mro__)


def runs_library_code(cls: type) -> bool:
    """Which may read any attribute of an instance."""
    modules = (base.__module__ for base in cls.__mro__)
    return any(origin_of(module) != "user" and module not in _PLAIN_BASES for module in modules)


def is_proxy(cls: type) -> bool:
    """Whether code of its own finds its attributes, and in more than a dict of them."""
    finders = (getattr(cls, name, None) for name in ("__getattr__", "__getattribute__"))
    return types.FunctionType in map(type, finders) and not issubclass(cls, (nn.Module, dict))


def members_that_may_run(cls: type, names: Set[str], is_instantiated: bool) -> set[str]:
    """Those among `names`, and the special methods."""
    sees_all, members = not names.isdisjoint(REFLECTION), list(vars(cls).items())
    implied = {name for name, x in members if (callable(x) if name[:2] == "__" else sees_all)}
    return {*names, *implied} - _NEVER_RUN - (set() if is_instantiated else _MAKES_AN_INSTANCE)


class Mentions(NamedTuple):
    """What some code, and the code within it, refers to."""

    attributes: frozenset[str]
    variables: frozenset[str]  # global and built-in
    imports: frozenset[str]  # with a leading dot for each level of a relative import


@functools.lru_cache(maxsize=4096)
def mentions_of(code: types.CodeType) -> Mentions:
    attributes, variables, imports = set(), set(), set()
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            imports.add("." * instructions[at - 2].argval + instruction.argval)
        elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
            variables.add(instruction.argval)
        elif instruction.opname == "MATCH_CLASS" and instruction.arg:
            attributes.add("getattr")  # a pattern's positions stand for attributes
        elif instruction.opcode in dis.hasname:
            attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = mentions_of(constant)
            attributes |= inner.attributes
            variables |= inner.variables
            imports |= inner.imports
        # A string may name an attribute, as in hasattr(x, "name") or a class pattern.
        texts = constant if type(constant) is tuple else (constant,)
        attributes.update(text for text in texts if type(text) is str and text.isidentifier())
    return Mentions(frozenset(attributes), frozenset(variables), frozenset(imports))


def attributes_read_by_libraries(cls: type) -> set[str]:
    """Those that are mentioned by the methods that `cls` has from a library."""
    bases = (base for base in cls.__mro__ if base.__module__ not in _PLAIN_BASES)
    names: set[str] = set()
    for base in (base for base in bases if origin_of(base.__module__) == "library"):
        for name, member in list(vars(base).items()):
            function = member.fget if type(member) is property else member
            if type(function) is types.FunctionType and name != "__init__":
                names |= mentions_of(function.__code__).attributes
    return names - REFLECTION


def kind_of(step: Any) -> Any:
    """The code or class that steps made in the same place have in common."""
    while type(step) in (functools.partial, types.MethodType):
        step = step.func if type(step) is functools.partial else step.__func__
    return step.__code__ if type(step) is types.FunctionType else type(step)
