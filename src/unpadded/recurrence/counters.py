"""Finding a step that reads a count of its own calls, which a compiled step would never advance.

Comparing a few calls misses `if self.t % 20 == 0`. So each number that recording has changed, and
each list that it has made longer, is replaced for one more call by a *spy* that notes being read.
A counter that is only advanced or printed is a side effect, and no obstacle.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from unpadded.compiler.guards import Place, Snapshot, places_of
from unpadded.compiler.refusal import Refusal

_READS_OF_NUMBERS = "lt le gt ge eq ne bool mod rmod divmod floordiv truediv rtruediv mul rmul pow "
_READS_OF_NUMBERS += "rpow and rand rshift rlshift neg abs round int float"
_READS_OF_LISTS = "len getitem iter reversed contains"


class Counters:
    """What `step` can reach before it is recorded."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._before = {_address(place): count for place, count in self._counts()}

    def check(self, call_again: Callable[[], object]) -> None:
        """Raises if the calls since then have advanced something that `call_again` reads."""
        moved = [
            (p, count) for p, count in self._counts() if self._before.get(_address(p)) != count
        ]
        if not moved:
            return
        snapshot, read = Snapshot(self._step), set[Hashable]()
        try:
            for place, _ in moved:
                place.put(_spy(place.value, _address(place), read))
            call_again()
            were_read = [(place, count) for place, count in moved if _address(place) in read]
            after = {_address(place): count for place, count in self._counts()}
        finally:
            snapshot.restore()
        for place, count in were_read:
            if after.get(_address(place)) != count:
                action = f"reads {place}, which it changes from one call to the next"
                raise Refusal(action, "Carry the value in the state")

    def _counts(self) -> list[tuple[Place, str]]:
        return [
            (place, count)
            for place in places_of(self._step).all
            if (count := _count(place.value)) and place.is_replaceable
        ]


def _address(place: Place) -> Hashable:
    return id(place.holder), place.name


def _count(value: Any) -> str | None:
    """How far a counter has come."""
    kind = getattr(type(value), "spies_on", type(value))
    if kind in (int, float):
        return repr(value)
    if kind is deque and value:  # which may be full
        return f"{len(value)} {id(value[-1])}"
    return str(len(value)) if kind in (list, deque) else None


def _spy(value: Any, address: Hashable, read: set[Hashable]) -> Any:
    kind = type(value)

    def reading(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            read.add(address)
            return getattr(kind, name)(self, *args)

        return method

    def advancing(name: str) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            result = getattr(kind, name)(self, other)
            return spy(result) if type(result) is kind else result

        return method

    is_number = kind in (int, float)
    reads = [
        f"__{name}__" for name in (_READS_OF_NUMBERS if is_number else _READS_OF_LISTS).split()
    ]
    members: dict[str, Any] = {name: reading(name) for name in reads if hasattr(kind, name)}
    if is_number:
        members |= {name: advancing(name) for name in ("__add__", "__radd__", "__sub__")}
    spy = type(kind.__name__, (kind,), members | {"spies_on": kind, "__hash__": kind.__hash__})
    return spy(value, value.maxlen) if kind is deque else spy(value)
