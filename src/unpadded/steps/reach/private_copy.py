"""A copy of a step, which may be run on made-up rows without a trace in the user's objects."""

from __future__ import annotations

import abc
import builtins
import copy
import dataclasses
import enum
import functools
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from unpadded import _torch
from unpadded.steps.reach import code, holders
from unpadded.steps.reach.holders import ATOMS, CONTAINERS, MAX_ITEMS, contents, put
from unpadded.steps.reach.routes import ALL_ITEMS, Route, has_items, route_to

T = TypeVar("T")

_METACLASSES = (type, abc.ABCMeta, type(torch.autograd.Function))
# What a class makes for itself, and what would act on the world for a copy.
_NOT_COPIED = {"__dict__", "__weakref__", "_abc_impl", "_backward_cls"}
_NOT_COPIED |= {"__del__", "__init_subclass__"}
_MAX_ARRAY = 2**16  # numbers; a longer array is shared
_USES = ("__next__", "__iter__", "__getattr__")
_NEEDED_AT_ONCE = ("__module__", "__slots__", "__orig_bases__")


class Change(NamedTuple):
    route: Route
    holder: Any
    values: list[Any]  # the new ones
    was_blank: bool  # whether it was zero or empty


class PrivateCopy:
    """Copies `objects`, the first of which is the step, and shares all else that they hold.

    Functions get globals and closures of their own, and the user's classes get twins. A tensor's
    copy shares its data. With `shares_tensors`, tensors are not copied, nor are a module's tables
    of parameters and buffers. `replacements` go to their routes in the copy.

    A *trap* stands for what has not been copied and must not be used: a function that was not
    among those `called`, and with `traps_streams`, a queue or an iterator.
    """

    def __init__(
        self,
        objects: Sequence[Any],
        routes: Sequence[Route],
        *,
        views_large_containers: bool = False,
        shares_tensors: bool = False,
        traps_streams: bool = False,
        called: frozenset[int] | None = None,
        replacements: Mapping[Route, Any] = types.MappingProxyType({}),
    ) -> None:
        self._routes = dict(zip(map(id, objects), routes, strict=True))
        self._shares_tensors, self._replacements = shares_tensors, replacements
        self._views_large_containers = views_large_containers
        self._traps_streams, self._called = traps_streams, called
        self.sprung: Route | None = None  # the trap that the step has run into
        self._objects = objects  # so that no id is used twice
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: dict[int, Tensor] = {}
        self._holders: list[tuple[Route, Any]] = []
        for value in objects:  # ahead of the functions, whose globals they are
            if type(value) is types.ModuleType:
                self._copy(value)
        self.step = self._copy(objects[0])
        for route, holder in self._holders:  # which grows as it is read
            held = contents(holder)
            if not replacements and self._routes.keys().isdisjoint(map(id, held.values())):
                continue
            for key, value in held.items():
                if replacements and route_to(route, holder, key) in replacements:
                    put(holder, key, replacements[route_to(route, holder, key)])
                elif id(value) in self._routes and not isinstance(holder, set):
                    put(holder, key, self._copy(value))
        self._before = [contents(holder) for _, holder in self._holders]

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def changes(self) -> Iterator[Change]:
        """What has been stored in the copy since it was made."""
        for (route, holder), old in zip(self._holders, self._before, strict=True):
            new = contents(holder)
            if old.keys() == new.keys() and all(map(is_, old.values(), new.values())):
                continue
            keys = [k for k in old | new if not _is_same(old.get(k, old), new.get(k, old))]
            is_resized = has_items(route, holder) and old.keys() != new.keys()
            if is_resized or not {*map(type, keys)} <= {int, str}:
                yield Change((*route, ALL_ITEMS), holder, [new.get(key) for key in keys], not old)
                continue
            # Python keeps notes of its own, such as which warnings it has given.
            for key in (key for key in keys if not str(key).startswith("__")):
                was_zero = _is_same(old.get(key), 0)
                yield Change(route_to(route, holder, key), holder, [new.get(key)], was_zero)

    def _copy(self, value: Any) -> Any:
        if id(value) in self._routes and id(value) not in self._copies:
            route = self._routes[id(value)]
            twin = self._replacements.get((*route, ALL_ITEMS), self)
            try:
                self._copies[id(value)] = self._new(value, route) if twin is self else twin
            except (AttributeError, RuntimeError, TypeError, ValueError):
                self._copies[id(value)] = value  # it is unlike others of its kind
        return self._copies.get(id(value), value)

    def _new(self, value: Any, route: Route) -> Any:
        """What can change is copied shallowly here, and given the copies of its contents later."""
        cls, twin = type(value), value
        if cls is types.FunctionType:
            twin = self._trap(route) if code.is_idle(value, self._called) else self._function(value)
        elif self._traps_streams and holders.is_stream(value) and not code.has_users_code(cls):
            return type("Trap", (), dict.fromkeys(_USES, self._trap(route)))()
        elif cls is types.ModuleType and id(vars(value)) in self._routes:
            twin = types.ModuleType(value.__name__)
        elif cls is functools.partial:
            keywords = {key: self._copy(item) for key, item in value.keywords.items()}
            return cls(self._copy(value.func), *self._copy(value.args), **keywords)
        elif cls in holders.WRAPPERS and not holders.is_native_function(value):
            parts = (self._copy(getattr(value, name)) for name in holders.WRAPPERS[cls])
            return (getattr if cls is types.BuiltinMethodType else cls)(*parts)
        elif cls in holders.WEAK and (target := holders.referent(value)) is not None:
            return (weakref.ref if cls is weakref.ref else weakref.proxy)(self._copy(target))
        elif cls is types.CellType:
            return self._held(types.CellType(*contents(value).values()), route)
        elif cls in holders.GENERATORS or (
            cls in holders.ARRAYS and holders.form_of_array(value, _MAX_ARRAY)
        ):
            return self._held(copy.deepcopy(value), route)
        elif cls in _METACLASSES:
            return self._class(value, route)
        elif cls in (Tensor, nn.Parameter) and not self._shares_tensors:
            twin = _torch.with_same_data(value)
            self._originals[id(twin)] = value
        elif code.origin_of(cls.__module__) != "system" and holders.Sealed not in cls.__mro__:
            twin = self._instance(value, route)
        if twin is not value and hasattr(value, "__dict__"):
            self._share_fields(value, twin, route)
        return twin

    def _trap(self, route: Route) -> Callable[..., NoReturn]:
        def spring(*_: Any, **__: Any) -> NoReturn:
            self.sprung = route
            raise RuntimeError("A private copy of the step may not use this.")

        return spring

    def _held(self, holder: T, route: Route) -> T:
        self._holders.append((route, holder))
        return holder

    def _share_fields(self, value: Any, twin: Any, route: Route) -> None:
        fields, route = vars(value), (*route, "__dict__")
        vars(twin).update(fields)
        self._copies[id(fields)] = self._held(vars(twin), route)
        if issubclass(type(value), nn.Module):  # with all that it may register
            for name in fields.keys() & {*_torch.MODULE_MEMBERS, *_torch.MODULE_HOOKS}:
                self._routes.setdefault(id(fields[name]), (*route, name))
            for name in fields.keys() & (_torch.MODULE_TENSORS * self._shares_tensors):
                self._copies[id(fields[name])] = fields[name]

    def _function(self, function: types.FunctionType) -> Any:
        scope = self._copy(function.__globals__)
        if scope is function.__globals__ and not function.__closure__:
            return function
        if scope is not function.__globals__ and code.mentions_of(function.__code__).imports:
            scope["__builtins__"] = vars(builtins) | {"__import__": self._import}
        cells = tuple(map(self._copy, function.__closure__ or ()))
        twin = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._copies[id(function)] = twin
        for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__annotations__"):
            setattr(twin, name, self._copy(getattr(function, name)))
        return twin

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        module = __import__(*args, **kwargs)
        return self._copies.get(id(module), module)

    def _class(self, cls: type, route: Route) -> type:
        # The step's arguments may be of a container's class, and must remain so.
        if not code.has_users_code(cls) or issubclass(cls, (tuple, Tensor, BaseException)):
            return cls
        if dataclasses.is_dataclass(cls) and not self._has_instances(cls):
            return cls
        members, bases = dict(vars(cls)), tuple(map(self._copy, cls.__bases__))
        if any(code.has_users_code(base) and base in cls.__bases__ for base in bases):
            return cls  # that base might take note of a new subclass
        first = {name: members[name] for name in _NEEDED_AT_ONCE if name in members}
        metaclass: Any = type(cls)
        twin: type = metaclass(cls.__name__, bases, first | {"__qualname__": cls.__qualname__})
        for name, member in members.items():
            if name not in _NOT_COPIED and type(member) is not types.MemberDescriptorType:
                put(twin, name, member)
        return self._held(twin, route)

    def _has_instances(self, cls: type) -> bool:
        return any(cls in type(value).__mro__ for value in self._objects)

    def _instance(self, value: Any, route: Route) -> Any:
        base, cls = holders.native_base(type(value)), self._copy(type(value))
        if base not in (*CONTAINERS, object, types.SimpleNamespace) or issubclass(cls, enum.Enum):
            return value
        if hasattr(cls, "__del__") or _torch.has_cached_parametrizations(value):
            return value
        if self._views_large_containers and base in CONTAINERS and base.__len__(value) > MAX_ITEMS:
            is_mutable = type(value) is base and base not in (tuple, frozenset)
            return holders.read_only_view(value) if is_mutable else value
        if base in (tuple, frozenset):
            return base.__new__(cls, [self._copy(item) for item in base.__iter__(value)])
        twin = self._copies[id(value)] = base.__new__(cls)
        if base is deque:
            deque.__init__(twin, value, value.maxlen)
        elif base in (list, set):
            items = base.copy(value)
            base.__init__(twin, items if base is list else map(self._copy, items))
        elif base is dict and self._routes.keys().isdisjoint(map(id, held := contents(value))):
            dict.update(twin, held)
        else:
            for key, item in contents(value).items():
                put(twin, self._copy(key), item)
        if base is defaultdict:
            twin.default_factory = value.default_factory
        return self._held(twin, route)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in ATOMS and old == new)
