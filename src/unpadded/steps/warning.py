"""Warning, once, of a step that runs slowly or is compiled over and over."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from unpadded.compiler.record import Sample
from unpadded.compiler.refusal import Refusal, callers_level
from unpadded.errors import FallbackWarning, RecompileWarning
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import ATOMS, MAX_ITEMS, Route, Walk, kind_of, spell

RECOMPILES_BEFORE_WARNING = 4
_ADVICE = {
    "value": ". Keep the value in a tensor, or pass it in static.",
    "shape": " its shape. Pass what varies in length as a Ragged, in static.",
}


@dataclass
class _History:
    """Of one kind of step."""

    warnings: set[str] = field(default_factory=set)
    causes: Counter[str] = field(default_factory=Counter)
    model: Mapping[int, Any] = field(default_factory=dict)  # by id, at the last compile
    values: dict[Route, tuple[str, Hashable]] = field(default_factory=dict)


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def warn_once(step: FlatStep, message: str, category: type[Warning] = UserWarning) -> None:
    given = _histories.setdefault(kind_of(step.function), _History()).warnings
    if message not in given:
        warnings.warn(message, category, stacklevel=callers_level())
        given.add(message)


def warn_of_fallback(step: FlatStep, backend: str, refusal: Refusal) -> None:
    """`backend` is the one that runs the step instead."""
    how = "eagerly" if backend == "eager" else "in torch ops"
    reason = refusal.explain(f'pass backend="{backend}" to silence this')
    warn_once(step, f"running {step.name} {how}. {reason}", FallbackWarning)


def count_compile(step: FlatStep, sample: Sample, reach: Walk) -> None:
    history = _histories.setdefault(kind_of(step.function), _History())
    values = dict(zip(reach.routes, map(_summary, reach.values), strict=True))
    for name, tensor in zip(sample.names.leaves, sample.tensors.leaves, strict=True):
        values[name,] = "shape", tensor.shape[1:]
    changed = [route for route, now in values.items() if history.values.get(route, now) != now]
    # Other modules or parameters, or a state of another shape, mean another model.
    model = {id(v): v for v in reach.values if issubclass(type(v), (nn.Module, nn.Parameter))}
    is_other = model.keys() != {*history.model} or any(r[0].startswith("state") for r in changed)
    is_unseen = history.values and not reach.is_complete
    history.model, history.values = weakref.WeakValueDictionary(model), values
    if is_other or not (changed or is_unseen):
        return
    name, what = (spell(changed[0]), values[changed[0]][0]) if changed else ("a value", "value")
    history.causes[name] += 1
    if history.causes[name] == RECOMPILES_BEFORE_WARNING:
        start = f"{step.name} has been compiled again {RECOMPILES_BEFORE_WARNING} times, because"
        warn_once(step, f"{start} {name} keeps changing{_ADVICE[what]}", RecompileWarning)


def _summary(value: Any) -> tuple[str, Hashable]:
    """Nothing for a flag, which has only two values."""
    if type(value) is Tensor and not value.is_nested:
        return "shape", value.shape
    if type(value) in (list, tuple):
        return "value", repr([item for item in value[:MAX_ITEMS] if type(item) in ATOMS])
    return "value", repr(value) if type(value) in ATOMS - {bool} else None
