"""The walk over all that a step can reach."""

from __future__ import annotations

import argparse
import enum
import functools
import os
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unpadded._torch import (
    GLOBAL_MODULE_HOOKS,
    MODULE_HOOKS,
    MODULE_MEMBERS,
    cached_parametrizations,
)
from unpadded.compiler.guards.classes import describe, is_library, mentions_of
from unpadded.compiler.guards.contents import contents_of, imported, is_c_value

PLAIN = {int, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size, range}
FLOATS = {float, np.float64}
FUNCTION_EXTRAS = ("__defaults__", "__kwdefaults__", "__dict__")
_BY_IDENTITY = (types.BuiltinFunctionType, types.MethodDescriptorType, np.ufunc)
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_NOT_RUN_BY_A_STEP = {"__init__", "__repr__", "__getstate__", "__setstate__", "__post_init__"}
_NOT_ON_TENSORS = {"__call__", "__getattr__", "__post_init__", "__get__", "__missing__"}
_NOT_ON_TENSORS |= {"__enter__", "__exit__", "__next__", "__round__", "__class_getitem__"}
_READS_ENVIRONMENT = frozenset({"environ", "getenv"})
# Code that uses one of these can reach an attribute without naming it.
REFLECTION = frozenset(
    {"getattr", "vars", "globals", "eval", "__dict__", "attrgetter", "asdict", "astuple"}
    | {"children", "named_children", "get_submodule", "get_parameter", "get_buffer"}
    | {
        form + group
        for form in ("", "_", "named_")
        for group in ("modules", "parameters", "buffers")
    }
)


class Walk:
    """Only attributes among `names`, those that the step's code mentions, can matter to it."""

    def __init__(self, names: frozenset[str]) -> None:
        self.key: list[Any] = []
        self.floats: list[float] = []
        self.tensors: list[Tensor] = []
        self.unknown_names: set[str] = set()
        self.pending: list[Any] = []
        self._names, self._sees_all = names, not names.isdisjoint(REFLECTION)

    def push(self, holder: Any, names: Iterable[Any], values: Iterable[Any]) -> None:
        """Adds the `values` that `holder` has under `names` to those that are to be visited."""
        self.pending += values

    def run(self, step: Any, values: Iterable[Any] | None = None) -> None:
        key, seen = self.key, dict[int, int]()
        self.push(None, ["step"], [step])
        if not self._names.isdisjoint(_READS_ENVIRONMENT):
            self.push(None, ["os.environ"], [repr(os.environ)])
        for hooks in GLOBAL_MODULE_HOOKS:
            if hooks:
                self.push(None, ["a global module hook"] * len(hooks), hooks.values())
        for value in self.pending if values is None else values:  # which grows as it is read
            cls = type(value)
            if cls in PLAIN:
                key += cls, value
            elif cls in FLOATS:
                key.append(cls)
                self.floats.append(value)
            elif cls is tuple:  # each holder needs its own, if a float in it is to be replaced
                key += cls, len(value)
                self.push(value, range(len(value)), value)
            elif (number := seen.get(id(value))) is not None:
                key.append(number)
            else:
                seen[id(value)] = len(seen)
                if cls is nn.Parameter or cls is Tensor:
                    self.tensors.append(value)
                    shape = None if value.is_nested else value.shape
                    key += shape, value.dtype, value.device, value.requires_grad
                    if value.__dict__:
                        self._attributes(value, value.__dict__, False)
                elif issubclass(cls, nn.Module):
                    self._module(value, cls)
                elif cls is types.FunctionType:
                    self._function(value)
                elif cls is functools.partial and not (value.keywords or value.__dict__):
                    key.append(cls)
                    self.push(value, ("func", "args"), (value.func, value.args))
                else:
                    self._other(value, cls)

    def _other(self, value: Any, cls: type) -> None:
        if issubclass(cls, types.ModuleType):
            self.key.append(value)
            if not is_library(value.__name__):
                self._python_module(value)
        elif isinstance(value, type):
            self._class(value, is_instantiated=True)
        elif issubclass(cls, Tensor):
            self.tensors.append(value)
            is_lazy = nn.parameter.is_lazy(value) or value.is_nested
            self.key += (
                cls,
                is_lazy or (value.shape, value.dtype, value.device, value.requires_grad),
            )
        elif isinstance(value, enum.Enum):
            self._class(cls)
            self.key.append(value.name)
            self.push(value, [None], [value.value])
            self._attributes(value, vars(value), False)
        elif not isinstance(value, _BY_IDENTITY):
            self._instance(value, cls)
        elif is_unbound_builtin(value):
            self.key.append(value)
        else:
            names = ("__name__", "__self__")  # a built-in method, bound to an object or a class
            self.push(value, names, [getattr(value, name) for name in names])

    def _python_module(self, module: types.ModuleType) -> None:
        fields = {
            name: value
            for name, value in tuple(vars(module).items())
            if name in self._names or (self._sees_all and _is_setting(name, value))
        }
        self._attributes(module, fields, True)

    def _function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self.key.append(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self.push(cell, [name], [cell.cell_contents])
            except ValueError:  # a variable that has no value yet
                self.key.append(name)
        if is_library(scope.get("__name__")):
            return
        names, variables, imports = mentions_of(code)
        if not names <= self._names:
            self.unknown_names |= names
        found = [name for name in variables if name in scope]
        self.key.append(len(found))
        self.push(scope, found, map(scope.get, found))
        for name in imports:
            modules = imported(name, scope.get("__package__"))
            self.push(None, [name] * len(modules), modules)
        for name in FUNCTION_EXTRAS:
            if extra := getattr(function, name):
                self.key.append(name)
                self.push(function, [name], [extra])

    def _class(self, cls: type, is_instantiated: bool = False) -> bool:
        """Returns whether a library's code may read any attribute of the class's instances."""
        own_bases, runs_library_code, _, _ = describe(cls)
        self.key.append(weakref.ref(cls))
        for at in own_bases:
            base = cls.__mro__[at]
            members = vars(base)
            names = _class_members(tuple(members), self._names, is_instantiated)
            self.key.append(names)
            self.push(base, names, map(members.get, names))
        return runs_library_code

    def _attributes(self, holder: Any, fields: Mapping[str, Any], takes_all: bool) -> None:
        names = tuple(fields if takes_all else filter(self._names.__contains__, fields))
        self.key.append(names)
        self.push(holder, names, map(fields.get, names))

    def _module(self, module: nn.Module, cls: type) -> None:
        state, takes_all = module.__dict__, self._class(cls) or self._sees_all
        self.key.append(module.training)
        for name in MODULE_HOOKS:
            if hooks := state[name]:
                takes_all = True
                self.key += name, len(hooks)
                self.push(module, [name] * len(hooks), hooks.values())
        names = _module_attributes(tuple(state), None if takes_all else self._names)
        self.key.append(names)
        if names:
            self.push(module, names, map(state.get, names))
        for name in MODULE_MEMBERS:
            if members := state[name]:
                # A scripted module keeps them in something that only resembles a dict.
                members = members if isinstance(members, dict) else dict(members.items())
                self._attributes(module, members, takes_all)
                if "parametrizations" in members:
                    self._attributes(module, cached_parametrizations(module), True)

    def _instance(self, value: Any, cls: type) -> None:
        self._class(cls)
        described, contents = describe(cls), contents_of(value)
        if contents:
            self.key.append(len(contents[1]))
            self.push(value, *contents)
        elif not described.own_bases and not hasattr(value, "__dict__"):
            # An address alone may be given to another object once this one has been freed.
            self.key.append(repr(value))
        fields = getattr(value, "__dict__", {})
        if described.slots:
            fields = {name: getattr(value, name, None) for name in described.slots} | fields
        if described.runs_library_code and not described.holds_data:
            fields = {k: v for k, v in fields.items() if k in self._names or _is_setting(k, v)}
        if fields:
            is_own = bool(described.own_bases)
            is_record = cls is types.SimpleNamespace or cls is argparse.Namespace
            takes_all = described.runs_library_code and not is_record
            self._attributes(value, fields, takes_all or (self._sees_all and (is_own or is_record)))


def is_unbound_builtin(value: object) -> bool:
    """Whether it is native code that belongs to no object, and so cannot change."""
    if not isinstance(value, _BY_IDENTITY):
        return False
    return isinstance(getattr(value, "__self__", None), (type(None), types.ModuleType))


@functools.lru_cache(maxsize=1024)
def _class_members(
    members: tuple[str, ...], names: frozenset[str], is_new: bool
) -> tuple[str, ...]:
    def matters(name: str) -> bool:
        if not name.startswith("__"):
            return name in names or not (names.isdisjoint(REFLECTION) or name == "_abc_impl")
        is_method = hasattr(Tensor, name) or name in _NOT_ON_TENSORS
        is_data = name in ("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__")
        return is_method and not is_data and (is_new or name not in _NOT_RUN_BY_A_STEP)

    return tuple(filter(matters, members))


@functools.lru_cache(maxsize=1024)
def _module_attributes(fields: tuple[str, ...], names: frozenset[str] | None) -> tuple[str, ...]:
    return tuple(f for f in fields if f not in _MODULE_FIELDS and (names is None or f in names))


def _is_setting(name: str, value: object) -> bool:
    """A library's object is searched no deeper: from a logger, one can reach the whole program."""
    is_data = type(value) in PLAIN or isinstance(value, (float, np.generic, Tensor))
    return is_data or is_c_value(value) or name == "__wrapped__"
