"""The one cache, from a Python callable to its executable and its present weights.

The step's ops are the truth, and its guard is only a quick way to know that they are unchanged:

| The guard                             | Then                                                  |
|---------------------------------------|-------------------------------------------------------|
| passes, with numbers that it has seen | nothing runs                                          |
| passes with others, or is incomplete  | a private copy runs once, and its ops pick a variant  |
| fails                                 | the step is rehearsed, recorded and compiled          |
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments
from unpadded.compiler.refusal import Refusal
from unpadded.steps.compiling import compiling, lock
from unpadded.steps.eager import run_first_step
from unpadded.steps.executable import Binding
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import Guard, kind_of, walk
from unpadded.steps.search import Answer, Entry, LazyModule, NeedsRealCall, Search, Unbound, store
from unpadded.steps.signature import sample_of

MAX_KEYS, MAX_ENTRIES = 256, 64

_entries: dict[Hashable, tuple[Entry, ...]] = {}  # by the kind of step and the signature


def look_up(
    step: FlatStep,
    signature: Hashable,
    batch: Batch,
    leaves: Arguments[Any],
    keeps_effects: bool,
    is_set_up: bool = False,
) -> Binding | Refusal | None:
    """`None` if the step has lazy modules, which its first run has to set up.

    With `keeps_effects`, a step that stores its results is refused. Otherwise it stores nothing.
    """
    answer: Any = recall(step.function, signature, keeps_effects)
    if answer is None or (is_set_up and type(answer) is NeedsRealCall):
        key = _key(step.function, signature)
        try:
            with compiling():
                match = _match(key, step.function)  # anew: another thread may have held the lock
                search = Search(
                    step, sample_of(step, batch, leaves), keeps_effects, is_set_up, *match
                )
                answer = search.answer()
                if search.entry is not match[0]:
                    _replace(key, match[0], search.entry)
        except LazyModule:
            return None
        except Refusal as refusal:
            return refusal.without_frames()
        except BaseException:
            _entries.pop(key, None)  # a Ctrl-C may have passed for the step's own fault
            raise
    if isinstance(answer, NeedsRealCall):
        run_first_step(step, batch, leaves)
        return look_up(step, signature, batch, leaves, keeps_effects, is_set_up=True)
    return answer  # type: ignore[no-any-return]


def recall(function: Any, signature: Hashable, keeps_effects: bool) -> Answer | None:
    """What the guard can answer, without running the step."""
    entry, objects, numbers = _match(_key(function, signature), function)
    answer: Any = entry.answers.get((numbers, keeps_effects)) if entry else None
    if type(answer) is Unbound:
        executable, places, others = answer
        return Binding(executable, [*map(objects.__getitem__, places)], *others)
    return answer  # type: ignore[no-any-return]


def guard_and_values(function: Any) -> tuple[Guard, list[Tensor], bytes]:
    """The guard that a step passes, with the tensors and the numbers that it can reach."""
    key = _key(function, None)
    entry, objects, numbers = _match(key, function)
    if entry is None:
        entry, objects, numbers = Entry.of(walk(function))
        _replace(key, None, entry)
    return entry.guard, [value for value in objects if issubclass(type(value), Tensor)], numbers


def _key(function: Any, signature: Hashable) -> Hashable:
    return weakref.ref(kind_of(function)), signature


def _match(key: Hashable, function: Any) -> tuple[Entry | None, list[Any], bytes]:
    for entry in _entries.get(key, ()):
        if reading := entry.guard(function):
            return entry, *reading
    return None, [], b""


def _replace(key: Hashable, old: Entry | None, new: Entry | None) -> None:
    with lock:
        kept = [entry for entry in (new, *_entries.get(key, ())) if entry and entry is not old]
        store(_entries, key, tuple(kept[:MAX_ENTRIES]), MAX_KEYS)
