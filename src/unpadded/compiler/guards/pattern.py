"""One walk, written out as a function that checks a step against it several times as fast.

A pattern never decides what matters: it reads the places that the walk read, and checks that each
value would lead a new walk to the same key and the same further places. It may be stricter than
that, and there is none for a step that holds anything unusual, since the walk is always at hand.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from unpadded._torch import GLOBAL_MODULE_HOOKS, MODULE_HOOKS, MODULE_MEMBERS
from unpadded.compiler.guards.classes import describe, is_library, mentions_of
from unpadded.compiler.guards.places import Place, Places
from unpadded.compiler.guards.walk import FLOATS, FUNCTION_EXTRAS, PLAIN, is_unbound_builtin

# Gives the floats and the tensors of a step that matches, or else `None`.
Pattern = Callable[[Any], tuple[list[float], list[Tensor]] | None]

_MAX_PLACES = 500


class _UnusualError(Exception):
    pass


def pattern_of(places: Places) -> Pattern | None:
    """Like a key, it holds no instance. It holds no code or class either, but weakly."""
    if len(places.all) > _MAX_PLACES or places.unknown_names:
        return None
    try:
        writer = _Writer(places)
    except _UnusualError:
        return None
    exec(writer.source, writer.constants)
    pattern: Pattern = writer.constants.pop("match")
    return pattern


class _Writer:
    def __init__(self, places: Places) -> None:
        self.constants: dict[str, Any] = {"global_hooks": GLOBAL_MODULE_HOOKS}
        self._variables = {place: f"v{at}" for at, place in enumerate(places.all)}
        self._objects: dict[int, str] = {}  # the first variable that holds each, by its id
        lines = ["if any(global_hooks): return"]
        for place, variable in self._variables.items():
            lines.append(f"{variable} = {self._reach(place)}")
            if isinstance(place.value, nn.Module):
                lines.append(f"{variable}_fields = {variable}.__dict__")
            lines += [f"if not ({test}): return" for test in self._tests(variable, place.value)]
        objects = ", ".join(self._objects.values())
        floats = ", ".join(self._variables[place] for place in places.of_floats)
        tensors = ", ".join(self._objects[id(tensor)] for tensor in places.tensors)
        lines.append(f"if len(set(map(id, [{objects}]))) != {len(self._objects)}: return")
        lines.append(f"return [{floats}], [{tensors}]")
        body = "".join(f"    {line}\n" for line in lines)
        # A variable may have been deleted, and a nested tensor has no shape.
        self.source = f"def match(step):\n  try:\n{body}  except Exception: return"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _weakly(self, value: Any) -> str:
        return f"{self._constant(weakref.ref(value))}()"

    def _reach(self, place: Place) -> str:
        """An expression for the value at `place`."""
        holder, name = place.holder, place.name
        if place.parent is None:
            if name != "step":
                raise _UnusualError
            return "step"
        v, parent = self._variables[place.parent], place.parent.value
        if isinstance(holder, type):
            return f"type({v}).__mro__[{type(parent).__mro__.index(holder)}].__dict__[{name!r}]"
        if isinstance(holder, types.CellType):
            return f"{v}.__closure__[{parent.__code__.co_freevars.index(name)}].cell_contents"
        if holder is not parent:
            return f"{v}.__globals__[{name!r}]"
        if isinstance(holder, nn.Module):
            groups = [group for group in MODULE_MEMBERS if name in vars(holder)[group]]
            if len(groups) + (name in vars(holder)) != 1:
                raise _UnusualError
            return f"{v}_fields" + "".join(f"[{key!r}]" for key in (*groups, name))
        if isinstance(holder, (tuple, list, dict)):  # with no name, it is one of a dict's keys
            return repr(place.value) if name is None else f"{v}[{name!r}]"
        return f"{v}.{name}"

    def _tests(self, v: str, value: Any) -> Iterator[str]:
        """What must hold of the variable `v`, for it to stand for something like `value`."""
        cls = type(value)
        if value is None or cls is bool:
            yield f"{v} is {value}"
        elif cls in PLAIN:
            yield f"type({v}) is {self._constant(cls)} and {v} == {self._constant(value)}"
        elif cls in FLOATS:
            yield f"type({v}) is {self._constant(cls)}"
        elif cls is tuple:
            yield f"type({v}) is tuple and len({v}) == {len(value)}"
        elif id(value) in self._objects:
            yield f"{v} is {self._objects[id(value)]}"
        elif _is_fixed(value):
            self._objects[id(value)] = v
            yield f"{v} is {self._constant(value)}"
        else:
            self._objects[id(value)] = v
            is_module = isinstance(value, nn.Module)
            yield f"type({v}) is {self._weakly(cls) if is_module else self._constant(cls)}"
            yield from self._module(v, value) if is_module else self._object(v, value)

    def _object(self, v: str, value: Any) -> Iterator[str]:
        cls = type(value)
        if cls is list:
            yield f"len({v}) == {len(value)}"
        elif cls is dict:
            yield _has_keys(v, value)
            yield f"set(map(type, {v})) <= {{str}}"
        elif cls is types.FunctionType:
            yield from self._function(v, value)
        elif cls in (Tensor, nn.Parameter) and not (vars(value) or value.is_nested):
            yield f"{v}.shape == {tuple(value.shape)} and not {v}.__dict__"
            yield f"{v}.dtype is {self._constant(value.dtype)}"
            yield f"{v}.is_cpu" if value.is_cpu else f"{v}.device == {self._constant(value.device)}"
            yield f"{v}.requires_grad is {value.requires_grad}"
        elif cls in (types.MethodType, functools.partial) and not getattr(value, "__dict__", True):
            yield f"not {v}.__dict__"
            if cls is functools.partial and not value.keywords:
                yield f"not {v}.keywords"
        else:
            raise _UnusualError

    def _function(self, v: str, function: types.FunctionType) -> Iterator[str]:
        scope, (_, variables, imports) = function.__globals__, mentions_of(function.__code__)
        if any(cell == types.CellType() for cell in function.__closure__ or ()):
            raise _UnusualError
        yield f"{v}.__code__ is {self._weakly(function.__code__)}"
        yield f"{v}.__globals__.get('__name__') == {scope.get('__name__')!r}"
        if is_library(scope.get("__name__")):
            return
        if imports:
            raise _UnusualError
        yield from (f"{name!r} not in {v}.__globals__" for name in variables if name not in scope)
        yield from (f"not {v}.{name}" for name in FUNCTION_EXTRAS if not getattr(function, name))

    def _module(self, v: str, module: nn.Module) -> Iterator[str]:
        fields, cls = vars(module), type(module)
        is_plain = all(isinstance(fields[group], dict) for group in MODULE_MEMBERS)
        is_hooked = any(fields[name] for name in MODULE_HOOKS)
        if not is_plain or is_hooked or "parametrizations" in fields["_modules"]:
            raise _UnusualError
        yield _has_keys(f"{v}_fields", fields)
        yield f"{v}.training is {self._constant(module.training)}"
        for name in (*MODULE_HOOKS, *MODULE_MEMBERS):
            yield _has_keys(f"{v}_fields[{name!r}]", fields[name])
        for at in describe(cls).own_bases:
            yield _has_keys(f"type({v}).__mro__[{at}].__dict__", vars(cls.__mro__[at]))


def _has_keys(expression: str, keys: Collection[str]) -> str:
    if any(type(key) is not str for key in keys):
        raise _UnusualError
    return f"tuple({expression}) == {tuple(keys)!r}" if keys else f"not {expression}"


def _is_fixed(value: Any) -> bool:
    """Whether the walk puts the value itself in the key, and looks no further."""
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    return is_unbound_builtin(value)
