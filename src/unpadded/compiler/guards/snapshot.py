"""Undoing what recording did to the Python objects that a step can reach."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import nn

from unpadded._torch import MODULE_MEMBERS
from unpadded.compiler.guards.classes import describe
from unpadded.compiler.guards.keys import places_of


class Snapshot:
    """Recording calls a step several times on made-up rows. A step that counts its calls, or keeps
    a tensor from one to the next, must not see that when it is then run for real."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._copies: dict[int, tuple[Any, list[Any]]] = {}
        places = places_of(step).all
        for place in places:
            self._copy(place.value)
        self._variables = [
            (place, place.value)
            for place in places
            if isinstance(place.holder, (types.CellType, dict, type, types.ModuleType))
            and place.name is not None
            and id(place.holder) not in self._copies
        ]

    def _copy(self, value: Any) -> None:
        if type(value) in (list, set, deque) or isinstance(value, dict):
            self._copies[id(value)] = value, _items(value)
        elif isinstance(value, nn.Module):
            for fields in (vars(value), *(vars(value)[name] for name in MODULE_MEMBERS)):
                self._copy(fields)
        elif isinstance(value, types.SimpleNamespace) or (
            describe(type(value)).own_bases and not isinstance(value, type)
        ):
            self._copy(getattr(value, "__dict__", None))

    def restore(self) -> None:
        for container, items in self._copies.values():
            if isinstance(container, dict):
                _restore_dict(container, dict(items))
            elif list(map(id, container)) != list(map(id, items)):
                container.clear()
                (container.update if type(container) is set else container.extend)(items)
        for place, value in self._variables:
            if _value_at(place.holder, place.name) is not value:
                place.put(value)


def _items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _restore_dict(fields: dict[Any, Any], old: dict[Any, Any]) -> None:
    """Entry by entry, since another thread may be reading it."""
    for key in fields.keys() - old.keys():
        del fields[key]
    for key, value in old.items():
        if key not in fields or fields[key] is not value:
            fields[key] = value


def _value_at(holder: Any, name: Any) -> Any:
    if isinstance(holder, types.CellType):
        return holder.cell_contents
    return (holder if isinstance(holder, dict) else vars(holder)).get(name)
