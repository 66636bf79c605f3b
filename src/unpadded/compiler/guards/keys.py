"""A step's fingerprint."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from unpadded.compiler.guards.classes import kind_of
from unpadded.compiler.guards.pattern import Pattern, pattern_of
from unpadded.compiler.guards.places import Places
from unpadded.compiler.guards.walk import REFLECTION, Walk

_CALLED_BY_TORCH = frozenset({"forward", "backward", "setup_context", "__getattr__"})
_MAX_PATTERNS = 12
# Writing a pattern takes as long as tens of walks, so one that does not last is tried ever later.
_WALKS_BEFORE_A_PATTERN = frozenset(2 * 8**power for power in range(10))


@dataclass(eq=False)
class Key:
    """Stands for all that a walk found but floats and tensors. Equal findings have the same one.

    They are numbers and code, but no instance, so a cache of keys keeps no model alive.
    """

    walks: int = 0


@dataclass(slots=True)
class Fingerprint:
    """Steps with the same key and floats do the same to their tensors, and can share a program."""

    key: Key
    floats: list[float]
    tensors: list[Tensor]

    @property
    def python_values(self) -> Hashable:
        # As numbers, 0.0 would equal -0.0, and no NaN would equal another.
        return self.key, tuple(map(float.hex, self.floats))


class _Known(NamedTuple):
    """What earlier walks have learnt of one kind of step."""

    names: frozenset[str]  # in all the code that they have reached
    patterns: tuple[tuple[Pattern, weakref.ref[Key]], ...] = ()


_NOTHING_KNOWN = _Known(_CALLED_BY_TORCH)
_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
_keys: weakref.WeakValueDictionary[tuple[Hashable, ...], Key] = weakref.WeakValueDictionary()


def fingerprint(step: Callable[..., Any]) -> Fingerprint:
    for pattern, its_key in _known.get(kind_of(step), _NOTHING_KNOWN).patterns:
        if (found := pattern(step)) and (key := its_key()):
            return Fingerprint(key, *found)
    walked = walk(step)
    walked.key.walks += 1
    if walked.key.walks in _WALKS_BEFORE_A_PATTERN:
        _add_pattern(step)
    return walked


def walk(step: Callable[..., Any]) -> Fingerprint:
    """The fingerprint, found with no pattern."""
    while True:
        found = Walk(_names(step))
        found.run(step)
        if not found.unknown_names:
            return Fingerprint(_key(found), found.floats, found.tensors)
        _known[kind_of(step)] = _Known(_names(step) | found.unknown_names)


def places_of(step: Callable[..., Any]) -> Places:
    return Places(step, _names(step))


def look_everywhere(step: Callable[..., Any]) -> None:
    """From now on, walks every attribute for this kind of step, mentioned or not."""
    _known[kind_of(step)] = _Known(_names(step) | REFLECTION)


def _names(step: Callable[..., Any]) -> frozenset[str]:
    return _known.get(kind_of(step), _NOTHING_KNOWN).names


def _key(found: Walk) -> Key:
    return _keys.setdefault(tuple(found.key), Key())


def _add_pattern(step: Callable[..., Any]) -> None:
    names, patterns = known = _known.get(kind_of(step), _NOTHING_KNOWN)
    places = Places(step, names)
    if (pattern := pattern_of(places)) and _known.get(kind_of(step), _NOTHING_KNOWN) is known:
        added = (pattern, weakref.ref(_key(places))), *patterns
        _known[kind_of(step)] = _Known(names, added[:_MAX_PATTERNS])
