"""Where each part of a fingerprint came from: to name it, or to put something else there."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from unpadded.compiler.guards.walk import Walk


@dataclass(eq=False)
class Place:
    parent: Place | None  # that of the object through which `holder` was reached
    holder: Any
    name: Any
    value: Any

    def __str__(self) -> str:
        is_variable = self.parent and self.holder is not self.parent.value
        if not self.parent or (is_variable and not isinstance(self.holder, type)):
            return str(self.name)
        if self.name is None:
            return str(self.parent)
        is_item = isinstance(self.holder, (tuple, list, dict)) or not isinstance(self.name, str)
        return f"{self.parent}[{self.name!r}]" if is_item else f"{self.parent}.{self.name}"

    def lineage(self) -> Iterator[Place]:
        """This place, and those through which it was reached."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent

    @property
    def is_replaceable(self) -> bool:
        """Whether it is a variable, an attribute or an item, in anything that can be changed."""
        is_fixed = isinstance(self.holder, (tuple, types.MappingProxyType, type(None)))
        return self.name is not None and not is_fixed

    def put(self, value: Any) -> None:
        holder, name = self.holder, self.name
        if name is None:
            raise TypeError(f"{self} is not a variable, an attribute or an item.")
        if isinstance(holder, tuple) and self.parent:
            items = [*self.parent.value[:name], value, *self.parent.value[name + 1 :]]
            self.parent.put(getattr(holder, "_make", tuple)(items))
        elif isinstance(holder, (dict, list, deque)):
            holder[name] = value
        elif isinstance(holder, types.CellType):
            holder.cell_contents = value
        elif isinstance(holder, functools.partial):
            holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        else:
            (setattr if isinstance(holder, type) else object.__setattr__)(holder, name, value)
        self.value = value


class Places(Walk):
    """A walk that remembers its way."""

    def __init__(self, step: Callable[..., Any], names: frozenset[str]) -> None:
        super().__init__(names)
        self.all: list[Place] = []
        self._current: Place | None = None
        self.of_key: list[Place] = []
        self.of_floats: list[Place] = []
        self.run(step, self._visit())

    def push(self, holder: Any, names: Iterable[Any], values: Iterable[Any]) -> None:
        pairs = zip(names, values, strict=True)
        self.all += [Place(self._current, holder, name, value) for name, value in pairs]

    def _visit(self) -> Iterator[Any]:
        for place in self.all:
            self._current = place
            yield place.value
            self.of_key += [place] * (len(self.key) - len(self.of_key))
            self.of_floats += [place] * (len(self.floats) - len(self.of_floats))

    def first_change(self, old_key: Sequence[Hashable]) -> Place | None:
        triples = zip(self.of_key, self.key, old_key, strict=False)
        return next((place for place, new, old in triples if new != old), None)

    @contextmanager
    def replacing_floats(self, values: Mapping[int, Any]) -> Iterator[None]:
        with ExitStack() as undo:
            for at, value in values.items():
                place, original = self.of_floats[at], self.of_floats[at].value
                place.put(value)
                undo.callback(place.put, original)
            yield
