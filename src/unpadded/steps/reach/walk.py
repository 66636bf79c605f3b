"""The walk over all that a step can reach, which writes its guard on the way.

It goes through the step's code, closure, globals and attributes, but takes only the attributes that
the code mentions. It stops at what it cannot see into or what is too large, and is then not
*complete*: the guard may pass although the step has changed.
"""

from __future__ import annotations

import enum
import importlib.util
import sys
import types
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from unpadded import _torch
from unpadded.steps.reach import code, holders
from unpadded.steps.reach.code import origin_of
from unpadded.steps.reach.guard import GuardWriter
from unpadded.steps.reach.holders import ATOMS, CONTAINERS, MAX_ITEMS, NUMBERS, SETTINGS
from unpadded.steps.reach.routes import ALL_ITEMS, Route

MAX_VALUES = 4000


def walk(
    step: Any,
    ignored: frozenset[Route] = frozenset(),
    called: frozenset[int] | None = None,
) -> Walk:
    """It leaves out the routes that are `ignored`, and looks only into code that was `called`."""
    names = set(code.CALLED_BY_TORCH)
    while not (done := Walk(step, names, ignored, called)).mentioned <= names:
        names = names | done.mentioned
    return done


class Walk(GuardWriter):
    def __init__(
        self,
        step: Any,
        names: set[str],
        ignored: frozenset[Route],
        called: frozenset[int] | None,
    ) -> None:
        super().__init__(step)
        self.mentioned: set[str] = set()  # by the code that it meets; `names` is what it looks for
        self.is_complete = True
        self.uncopyable: str | None = None  # what the step does that no copy can stand in for
        self.ignored, self.called, self._names = ignored, called, names
        self._sees_all = not names.isdisjoint(code.REFLECTION)
        self._taken: set[Any] = set()
        self._pending = [0]
        for at in self._pending:  # which grows as it is read
            try:
                self._visit(at, self.values[at])
            except (AttributeError, ImportError, RuntimeError, TypeError, ValueError):
                self.is_complete = False  # the object is unlike others of its kind

    def _add(self, value: Any, route: Route, expression: str, *constants: Any) -> None:
        if route not in self.ignored:
            self._pending.append(self.read(value, route, expression, *constants))
        elif type(value) in NUMBERS:
            self.numbers.append(f"v{self.read(value, route, expression, *constants)} == 0")

    def _part(self, at: int, key: Any, value: Any, expression: str) -> int:
        """Reads a namespace or a class, which is not visited but looked into by its owner."""
        return self.first(self.read(value, (*self.routes[at], key), expression))

    def _attributes(self, at: int, names: Iterable[str]) -> None:
        for name in names:
            try:
                value, route = getattr(self.values[at], name), (*self.routes[at], name)
                self._add(value, route, f"getattr(v{at}, {{}})", name)
            except (AttributeError, ValueError):  # a slot or a cell that has no value yet
                self.is_complete = False

    def _entries(self, at: int, names: Iterable[str], takes_all: bool = False) -> None:
        """Visits the entries of a namespace that have these names, and tests that others lack."""
        holder, route = self.values[at], self.routes[at]
        v, held = (
            f"v{at}.__dict__" if isinstance(holder, type) else f"v{at}",
            holders.contents(holder),
        )
        ignored = {other[-1] for other in self.ignored if other[:-1] == route}
        if takes_all and len(held) > MAX_ITEMS:
            self.is_complete = takes_all = False
        wanted = {*names, *(held if takes_all else ())}
        if not ignored and (takes_all or not held):
            self.test(f"tuple({v}) == {{}}" if held else f"not {v}", tuple(held))
        elif absent := wanted - held.keys() - ignored:
            self.test(f"{v}.keys().isdisjoint({{}})", absent)
        for key in (key for key in held if key in wanted and (at, key) not in self._taken):
            self._taken.add((at, key))
            self._add(held[key], (*route, key), f"{v}[{{}}]", key)

    def _fields(self, at: int, names: Iterable[str], takes_all: bool = False) -> None:
        if (fields := vars(self.values[at])) or self.ignored:
            self._entries(self._part(at, "__dict__", fields, f"v{at}.__dict__"), names, takes_all)
        else:  # as for most tensors and functions
            self.test(f"not v{at}.__dict__")

    def _visit(self, at: int, value: Any) -> None:
        cls, v = type(value), f"v{at}"
        if value is None or cls is bool:
            self.test(f"{v} is {value}")
        elif cls in SETTINGS:
            self.test(f"type({v}) is {{}} and {v} == {{}}", cls, value)
        elif cls in NUMBERS:
            self.test(f"type({v}) in {{}}", NUMBERS)
            self.numbers.append(v)
        elif issubclass(cls, type):
            # A module names its own class for `super`, and its `__init__` names all that it holds.
            first = self.first(at)
            self._class(first, first == at or not issubclass(value, nn.Module))
        elif (cls is tuple and holders.are_numbers(value)) or self.first(at) == at:
            self.test_is(f"type({v})", cls)
            self.is_complete &= len(self.values) <= MAX_VALUES
            if len(self.values) <= MAX_VALUES:
                self._object(at, value, cls)

    def _object(self, at: int, value: Any, cls: type) -> None:
        if cls in (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType):
            self.mentioned |= {value.__name__} & code.REFLECTION  # by whatever name it is called
        if cls is types.FunctionType:
            self._function(at, value)
        elif issubclass(cls, types.ModuleType):
            self._python_module(at, value)
        elif holders.is_native_function(value):
            self.test(f"v{at} is {{}}", value)
            self.is_complete &= code.is_pure(value)
        elif cls in holders.WRAPPERS:
            self._attributes(at, holders.WRAPPERS[cls])
        elif cls in holders.WEAK:
            route = (*self.routes[at], 0)
            self._add(holders.referent(value), route, f"{{}}(v{at})", holders.referent)
        elif issubclass(cls, holders.ARRAYS) and (form := holders.form_of_array(value)):
            self.test(f"{{}}(v{at}) == {{}}", holders.form_of_array, form)
            self.numbers.append(f"v{at}")
        elif cls not in (*holders.INERT, *holders.GENERATORS) and holders.Sealed not in cls.__mro__:
            self._instance(at, value, cls)

    def _function(self, at: int, function: types.FunctionType) -> None:
        scope, origin = function.__globals__, origin_of(function.__globals__.get("__name__"))
        self.test_is(f"v{at}.__code__", function.__code__)
        if code.is_idle(function, self.called):
            return self._fields(at, self._names)
        self.is_complete &= origin != "system"
        for number, cell in enumerate(function.__closure__ or ()):
            route = (*self.routes[at], "__closure__", function.__code__.co_freevars[number])
            holder = self.read(cell, route, f"v{at}.__closure__[{number}]")
            if self.first(holder) == holder:
                self._attributes(holder, ["cell_contents"])
        if origin != "user":
            return
        attributes, variables, imports = code.mentions_of(function.__code__)
        self.mentioned |= attributes | (variables & code.REFLECTION)
        self.is_complete &= variables.isdisjoint(code.READS_ANYTHING)
        self._attributes(at, ("__defaults__", "__kwdefaults__"))
        self._fields(at, self._names)
        self._entries(self._part(at, "__globals__", scope, f"v{at}.__globals__"), variables)
        for name in sorted(imports):
            full = importlib.util.resolve_name(name, scope.get("__package__"))
            for module in (full, full.partition(".")[0]):  # it may bind the package instead
                self._add(sys.modules.get(module), (module,), "{}.get({})", sys.modules, module)

    def _python_module(self, at: int, module: types.ModuleType) -> None:
        name, fields = module.__name__, vars(module).copy()
        if origin_of(name) == "user":
            settings = (key for key in fields if self._sees_all and type(fields[key]) in ATOMS)
            return self._fields(at, {*self._names, *settings})
        self.test(f"v{at} is {{}}", module)
        self.is_complete &= origin_of(name) == "library"
        if name in ("random", "numpy.random"):  # whose functions belong to a generator
            self._fields(at, self._names & fields.keys())
        elif name == "numpy" and "random" in self._names:
            self._fields(at, ["random"])

    def _class(self, at: int, is_instantiated: bool = False) -> None:
        cls = self.values[at]
        if (cls, is_instantiated) in self._taken:
            return
        self._taken.add((cls, is_instantiated))
        self.test_is(f"v{at}", cls)
        self.mentioned |= code.attributes_read_by_libraries(cls)
        self.is_complete &= all(origin_of(base.__module__) != "system" for base in cls.__mro__)
        if code.has_users_code(cls):
            self._entries(at, code.members_that_may_run(cls, self._names, is_instantiated))
        for number, base in enumerate(cls.__bases__):
            if code.has_users_code(base):
                expression = f"v{at}.__bases__[{number}]"
                self._class(self._part(at, number, base, expression), is_instantiated)

    def _instance(self, at: int, value: Any, cls: type) -> None:
        base, is_users = holders.native_base(cls), code.has_users_code(cls)
        is_known = base in (*CONTAINERS, object, types.SimpleNamespace) or issubclass(cls, Tensor)
        is_open = is_known and not code.is_proxy(cls) and origin_of(cls.__module__) != "system"
        if is_users and (is_open or issubclass(cls, enum.Enum)):
            self._class(self._part(at, "__class__", cls, f"type(v{at})"))
        if issubclass(cls, enum.Enum):
            self._attributes(at, ("name", "value"))
            self._fields(at, self._names)
        elif not is_open:
            self.is_complete = False
        elif issubclass(cls, Tensor):
            self._tensor(at, value)
        elif issubclass(cls, nn.Module):
            self._module(at, value)
        elif hasattr(value, "__wrapped__") and not is_users:  # such as a compiled step
            self._fields(at, ["__wrapped__"])
        else:
            takes_all = self._sees_all or code.runs_library_code(cls)
            self._attributes(
                at, (s for s in holders.slots_of(cls) if takes_all or s in self._names)
            )
            if hasattr(value, "__dict__"):
                self._fields(at, self._names, takes_all)
            if base in CONTAINERS:
                self._items(at, value, base)

    def _tensor(self, at: int, tensor: Tensor) -> None:
        if not (nn.parameter.is_lazy(tensor) or tensor.is_nested):
            v, traits = f"v{at}", (tensor.shape, tensor.dtype, tensor.requires_grad)
            self.test(f"({v}.shape, {v}.dtype, {v}.requires_grad) == {{}}", traits)
            self.test(f"{v}.is_cpu" if tensor.is_cpu else f"{v}.device == {{}}", tensor.device)
        self._fields(at, self._names)

    def _module(self, at: int, module: nn.Module) -> None:
        fields = vars(module)
        holder = self._part(at, "__dict__", fields, f"v{at}.__dict__")
        if any(_torch.GLOBAL_HOOKS):
            self.uncopyable = "has a hook that is registered for every module"
            self._add(_torch.GLOBAL_HOOKS, ("hooks",), "{}", _torch.GLOBAL_HOOKS)
        elif "hooks" not in self._taken:
            self._taken.add("hooks")
            self.test("not any({})", _torch.GLOBAL_HOOKS)
        hooks = {name for name in _torch.MODULE_HOOKS if fields[name]}
        for name in (name for name in _torch.MODULE_HOOKS if name not in hooks):
            self.test(f"not v{holder}[{name!r}]")
        self.mentioned |= code.attributes_read_by_libraries(type(module))
        names = {*self._names, *(fields if self._sees_all else ())} - _torch.MODULE_FIELDS
        self._entries(holder, names | hooks)
        if nn.utils.parametrize.is_parametrized(module):
            cached = _torch.cached_parametrizations
            self._add(cached(module), (*self.routes[at], 0), f"{{}}(v{at})", cached)
        # A hook or a library's code may use any member.
        takes_all = bool(hooks) or self._sees_all or code.runs_library_code(type(module))
        for name in _torch.MODULE_MEMBERS:
            if not isinstance(fields.get(name), dict):  # as a scripted module's are not
                self.is_complete = False
            if name not in fields:
                continue
            members = self._part(holder, name, fields[name], f"v{holder}[{name!r}]")
            self._entries(members, self._names, takes_all)

    def _items(self, at: int, container: Any, base: Any) -> None:
        route, v = self.routes[at], f"v{at}"
        if (*route, ALL_ITEMS) in self.ignored:
            self.numbers.append(f"len({v}) == 0")
        elif base.__len__(container) > MAX_ITEMS:
            self.is_complete = False
        elif holders.are_numbers(container) and all(r[:-1] != route for r in self.ignored):
            self.test(f"{{}}({v})", holders.are_numbers)
            self.numbers.append(v)
        else:
            listing = base.items if issubclass(base, dict) else base.__iter__
            items = list(listing(container))
            self.test(f"len({v}) == {len(items)}")
            self.write(f"items = [*{{}}({v})]", listing)
            for number, item in enumerate(items):
                if issubclass(base, dict):
                    key = item[0] if type(item[0]) in ATOMS else number
                    self._add(item[0], (*route, number), f"items[{number}][0]")
                    self._add(item[1], (*route, (key,)), f"items[{number}][1]")
                else:
                    self._add(item, (*route, (number,)), f"items[{number}]")
