"""How a value is reached from a step. It is the same for the step and for a copy of it."""

from __future__ import annotations

from typing import Any, TypeAlias

from unpadded._torch import MODULE_MEMBERS
from unpadded.steps.reach.holders import CONTAINERS, native_base

# An attribute is its name, and an item is its key in a tuple: ("step", "__dict__", "sizes", (0,)).
Route: TypeAlias = tuple[Any, ...]

ALL_ITEMS = ...  # ends the route to a container's contents as a whole
_VARIABLES = ("__globals__", "__closure__")
_NAMESPACES = ("__dict__", "__globals__", *MODULE_MEMBERS)
_UNSPOKEN = (*_NAMESPACES, "__class__", "__func__", "__self__", "cell_contents")


def has_items(route: Route, holder: Any) -> bool:
    return native_base(type(holder)) in CONTAINERS and route[-1] not in _NAMESPACES


def route_to(route: Route, holder: Any, key: Any) -> Route:
    return (*route, (key,) if has_items(route, holder) else key)


def spell(route: Route) -> str:
    """As the user would: `step.sizes[0]`."""
    start = max((at + 1 for at, key in enumerate(route[:-1]) if key in _VARIABLES), default=0)
    keys = (key for key in route[start + 1 :] if type(key) in (str, tuple) and key not in _UNSPOKEN)
    return "".join([route[start], *(f".{k}" if type(k) is str else f"[{k[0]!r}]" for k in keys)])
