"""Python's kinds of object, by what they hold."""

from __future__ import annotations

import array
import contextlib
import functools
import io
import operator
import pickle
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch

MAX_ITEMS = 256  # of a container that is looked into at every call

# A change to one of these may change anything about a step.
SETTINGS = {bool, str, bytes, type(None), type(...), range, torch.Size, torch.dtype, torch.device}
SETTINGS |= {torch.layout, torch.memory_format}
NUMBERS = {int, float, complex}
ATOMS = SETTINGS | NUMBERS
ARRAYS = (np.ndarray, np.generic, array.array, bytearray)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple)
WEAK = (weakref.ref, *weakref.ProxyTypes)
# Native objects that hold nothing for a step to read.
INERT = (
    types.MemberDescriptorType,
    type(vars(namedtuple("One", "a"))["a"]),
    type(threading.RLock()),
)
# Objects that never change, with the attributes that each is made from.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__", "__name__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}
_READS = ("__getitem__", "__len__", "__iter__", "__contains__", "get", "keys", "values", "items")
_IS_IMMUTABLE = 1 << 8  # a flag of most classes that are written in C


class Sealed:
    """An object of this library that never changes, and so is neither looked into nor copied."""


def native_base(cls: type) -> Any:
    """The class that gives instances of `cls` their layout."""
    if cls.__flags__ & _IS_IMMUTABLE:
        return cls
    is_native = (
        base.__flags__ & _IS_IMMUTABLE or type(vars(base).get("__new__")) is types.BuiltinMethodType
        for base in cls.__mro__
    )
    return next(compress(cls.__mro__, is_native))


def slots_of(cls: type) -> list[str]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def is_native_function(value: Any) -> bool:
    """One that belongs to no object."""
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is types.ModuleType
    return type(value) in (types.MethodDescriptorType, types.WrapperDescriptorType, np.ufunc)


def is_stream(value: Any) -> bool:
    """A queue or an iterator, which cannot be copied, and is changed by any use."""
    if issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase):
        return operator.length_hint(value, 1) > 0
    return type(value).__name__.endswith("Queue")


def are_numbers(value: Any) -> bool:
    is_short = type(value) in (list, tuple, set) and len(value) <= MAX_ITEMS
    return is_short and NUMBERS.issuperset(map(type, value))


def form_of_array(value: Any, most: int = MAX_ITEMS) -> tuple[Any, ...] | None:
    """The shape and format of a short array of numbers, whose bytes say the rest."""
    with contextlib.suppress(ValueError):  # as for dates
        view = memoryview(value)
        if view.nbytes <= most * view.itemsize and view.c_contiguous and "O" not in view.format:
            return view.shape, view.format
    return None


def read_only_view(container: Any) -> Any:
    """It passes for one of the container's class, but has none of the methods that write."""
    reads = {name: getattr(container, name) for name in _READS if hasattr(container, name)}
    return type("View", (), reads | {"__class__": type(container)})()


def referent(reference: Any) -> Any:
    """What a weak reference or a weak proxy leads to, or `None`."""
    with contextlib.suppress(ReferenceError, AttributeError):
        return reference() if type(reference) is weakref.ref else reference.__init__.__self__


def contents(holder: Any) -> dict[Any, Any]:
    """All that can be changed in `holder` itself, by key. An attribute is in its `__dict__`."""
    base = native_base(type(holder))
    if issubclass(base, dict):
        return dict(OrderedDict.items(holder)) if base is OrderedDict else dict.copy(holder)
    if base in (list, deque):
        return dict(enumerate(list(base.__iter__(holder))))
    if base is set:
        return {item: item for item in set.copy(holder)}
    if base is type:
        return dict(vars(holder))
    if issubclass(type(holder), GENERATORS + ARRAYS):
        return {None: pickle.dumps(holder)}
    held = {}
    for name in ["cell_contents"] if base is types.CellType else slots_of(type(holder)):
        with contextlib.suppress(AttributeError, ValueError):  # it has no value yet
            held[name] = object.__getattribute__(holder, name)
    return held


def put(holder: Any, key: Any, value: Any) -> None:
    """Sets one of the `contents` of a copy, and runs no code of the user's."""
    base = native_base(type(holder))
    if issubclass(base, (dict, list, deque)):
        base.__setitem__(holder, key, value)
    else:
        (type if base is type else object).__setattr__(holder, key, value)
