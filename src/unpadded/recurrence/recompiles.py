"""Warning of a step that is compiled over and over, and naming the cause."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from unpadded.compiler.guards import Places, kind_of, places_of
from unpadded.compiler.refusal import callers_level
from unpadded.errors import RecompileWarning
from unpadded.recurrence.work import Work

RECOMPILES_BEFORE_WARNING = 4
_MAX_SIGNATURES = 8
_ADVICE = {
    "value": "Keep the value in a tensor, or pass it in static.",
    "float": "Python needs its value, so it cannot be an input. Change it less often, or use it "
    "only in arithmetic with tensors, as in x * (torch.rand_like(x) >= p).",
    "shape": "Pass what varies in length as a Ragged, in static.",
}


class _Compile(NamedTuple):
    key: list[Hashable]
    floats: tuple[str, ...]
    shapes: dict[str, torch.Size]  # of the arguments' rows
    modules: weakref.WeakValueDictionary[int, nn.Module]


@dataclass
class _History:
    last: OrderedDict[Hashable, _Compile] = field(default_factory=OrderedDict)  # by signature
    causes: Counter[str] = field(default_factory=Counter)


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def count_compile(work: Work, signature: Hashable, floats: tuple[str, ...]) -> None:
    """`floats` spells those of the step's floats that were compiled in."""
    history = _histories.setdefault(kind_of(work.step.function), _History())
    places = places_of(work.step.function)
    shapes = dict(zip(work.step.names().leaves, work.tensors.leaves, strict=True))
    modules = {id(p.value): p.value for p in places.all if isinstance(p.value, nn.Module)}
    now = _Compile(
        places.key,
        floats,
        {name: leaf.shape[1:] for name, leaf in shapes.items()},
        weakref.WeakValueDictionary(modules),
    )
    if previous := history.last.pop(signature, None):
        cause = _changed_value(places, previous, now)
    else:
        previous = next(reversed(history.last.values()), None)
        cause = _changed_shape(previous, now) if previous else None
    history.last[signature] = now
    if len(history.last) > _MAX_SIGNATURES:
        history.last.popitem(last=False)
    if cause is None:
        return
    name, what = cause
    history.causes[name] += 1
    if history.causes[name] == RECOMPILES_BEFORE_WARNING:
        warnings.warn(
            f"{work.step.name} has been compiled again {RECOMPILES_BEFORE_WARNING} times, because "
            f"{name} keeps changing{' its shape' * (what == 'shape')}. {_ADVICE[what]}",
            RecompileWarning,
            stacklevel=callers_level(),
        )


def _changed_value(places: Places, previous: _Compile, now: _Compile) -> tuple[str, str] | None:
    floats = zip(places.of_floats, previous.floats, now.floats, strict=False)
    place = places.first_change(previous.key) or next((p for p, a, b in floats if a != b), None)
    if place is None or isinstance(place.value, nn.Parameter):
        return None
    owners = [p.value for p in place.lineage() if isinstance(p.value, nn.Module)]
    if owners and id(owners[-1]) not in previous.modules:  # another model, then
        return None
    if isinstance(place.value, torch.Tensor):
        return str(place), "shape"
    return str(place), "float" if isinstance(place.value, float) else "value"


def _changed_shape(previous: _Compile, now: _Compile) -> tuple[str, str] | None:
    """A state of another shape means another model. An input's alone is most often padding."""
    changed = [name for name, shape in now.shapes.items() if previous.shapes.get(name) != shape]
    if previous.key != now.key or any(name.startswith("state") for name in changed):
        return None
    return (changed[0], "shape") if changed else None
