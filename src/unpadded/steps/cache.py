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
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, OpStream, Sample
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.steps.compiling import compiling
from unpadded.steps.eager import run_first_step
from unpadded.steps.executable import Executable, check_tensors
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import MAX_ITEMS, Guard, PrivateCopy, Route, kind_of, walk
from unpadded.steps.rehearsal import Effects, Rehearsal, effects_of, has_escaped
from unpadded.steps.signature import sample_of
from unpadded.steps.variants import Variant, compile_variant
from unpadded.steps.warning import count_compile

MAX_KEYS, MAX_ENTRIES, MAX_VARIANTS = 256, 64, 8
_FEW_VALUES = 200  # that are worth copying at every call
_ESCAPE = "keeps what it computes, from one call to the next, in an object that cannot be copied"

T = TypeVar("T")


class Binding(NamedTuple):
    """An executable, and what one step gives it."""

    executable: Executable
    tensors: list[Any]  # the user's own, or in the cache, their places among the guard's objects
    scalars: list[Tensor]
    run: Hashable  # equal for steps that do the same to their tensors
    is_called: bool  # whether the step's Python has to run too, for what it stores
    keeps: Refusal | None  # what it would store at each step, but will not


class _SetUp:
    """The step has to be called for real before it can be compiled."""


Answer = Binding | Refusal | _SetUp | None


@dataclass
class _Entry:
    """The steps that pass one guard. It keeps no model and no weight alive."""

    guard: Guard
    routes: list[Route]
    is_complete: bool
    ignored: frozenset[Route]
    uncopyable: str | None
    variants: list[Variant] = field(default_factory=list)  # the latest first
    effects: dict[Hashable, Effects] = field(default_factory=dict)  # by a rehearsal's key
    answers: dict[tuple[bytes, bool], Answer] = field(default_factory=dict)  # by the numbers


_entries: dict[Hashable, tuple[_Entry, ...]] = {}  # by the kind of step and the signature


def look_up(
    step: FlatStep,
    signature: Hashable,
    batch: Batch,
    leaves: Arguments[Any],
    is_exact: bool,
    is_set_up: bool = False,
) -> Binding | Refusal | None:
    """`None` if the step has lazy modules, which its first run has to set up.

    With `is_exact`, a step that keeps what it computes is refused, and without, it keeps nothing.
    """
    key = weakref.ref(kind_of(step.function)), signature
    entry, objects, numbers = _match(key, step.function)
    answer = entry.answers.get((numbers, is_exact)) if entry else None
    if type(answer) is Binding:
        return Binding(answer[0], [*map(objects.__getitem__, answer.tensors)], *answer[2:])
    if answer is None or (is_set_up and type(answer) is _SetUp):
        try:
            with compiling():
                answer = _Search(key, step, sample_of(step, batch, leaves), is_exact, is_set_up)()
        except Refusal as refusal:
            return refusal.without_frames()
        except BaseException:
            _entries.pop(key, None)  # a Ctrl-C may have passed for the step's own fault
            raise
    if isinstance(answer, _SetUp):
        run_first_step(step, batch, leaves)
        return look_up(step, signature, batch, leaves, is_exact, is_set_up=True)
    return answer


def reading_of(function: Any) -> tuple[Guard, list[Tensor], bytes]:
    """The guard that a step passes, with the tensors and the numbers that it reaches."""
    key = weakref.ref(kind_of(function)), None
    entry, objects, numbers = _match(key, function)
    if entry is None:
        with compiling():
            entry, objects, numbers = _add_entry(key, function, None, Effects(writes=True))
    return entry.guard, [value for value in objects if issubclass(type(value), Tensor)], numbers


def _match(key: Hashable, function: Any) -> tuple[_Entry | None, list[Any], bytes]:
    for entry in _entries.get(key, ()):
        if reading := entry.guard(function):
            return entry, *reading
    return None, [], b""


def _add_entry(
    key: Hashable, function: Any, old: _Entry | None, effects: Effects
) -> tuple[_Entry, list[Any], bytes]:
    """It takes the place of `old`, and keeps what that has learnt."""
    reach = walk(function, effects.rewritten)
    uncopyable = reach.uncopyable
    if not (reach.is_complete or effects.writes or effects.rewritten):
        reach = walk(function, limit=_FEW_VALUES)
    objects, routes = reach.objects()
    entry = _Entry(reach.guard(), routes, reach.is_complete, effects.rewritten, uncopyable)
    if old:
        entry.variants, entry.effects = old.variants, old.effects
    others = (other for other in _entries.get(key, ()) if other is not old)
    _store(_entries, key, (entry, *others)[:MAX_ENTRIES], MAX_KEYS)
    return entry, *(entry.guard(function) or (objects, b""))


def _store(cache: dict[Any, T], key: Hashable, value: T, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


class _Search:
    """Finds the answer that the cache does not have, and keeps it there if the guard can vouch."""

    def __init__(
        self, key: Hashable, step: FlatStep, sample: Sample, is_exact: bool, is_set_up: bool
    ) -> None:
        self.key, self.step, self.sample = key, step, sample
        self.is_exact, self.is_set_up = is_exact, is_set_up
        # Anew, since another thread may have held the lock.
        self.entry, self.objects, self.numbers = _match(key, step.function)
        self.effects = Effects()

    def __call__(self) -> Answer:
        answer = self._from_one_run() or self._from_the_start()
        entry, effects = self.entry, self.effects
        if not (answer and entry and entry.is_complete and entry.ignored <= effects.rewritten):
            return answer
        # What a step reads of its own stores is not guarded, and a failure may be the rows' fault.
        is_passing = isinstance(answer, Failure) or bool(effects.refusal and effects.rewritten)
        is_unchanged = (entry.guard(self.step.function) or (None, None))[1] == self.numbers
        places, kept = {id(value): at for at, value in enumerate(self.objects)}, answer
        if isinstance(answer, Binding):
            kept = answer._replace(tensors=[places.get(id(t)) for t in answer.tensors])
            is_passing = is_passing or None in kept.tensors
        if is_unchanged and not is_passing:
            _store(entry.answers, (self.numbers, self.is_exact), kept, 2 * MAX_VARIANTS)
        return answer

    def _from_one_run(self) -> Answer:
        if not (entry := self.entry):
            return None
        if self.is_exact and entry.uncopyable:
            return Failure(entry.uncopyable)
        most = float("inf") if entry.ignored else MAX_ITEMS
        run = Rehearsal(self.step, PrivateCopy(self.objects, entry.routes, most=most), self.sample)
        if (effects := entry.effects.get(run.key)) is None or (self.is_set_up and effects.sets_up):
            return None
        self.effects = effects
        if obstacle := self._obstacle():
            return obstacle
        stream = run.stream()
        variant = next((variant for variant in entry.variants if variant.fits(stream)), None)
        return variant and self._bind(variant, stream, run)

    def _from_the_start(self) -> Answer:
        step, sample, reach = self.step, self.sample, walk(self.step.function)
        check_tensors(sample.tensors.leaves, sample.tensors.xs[0].device)
        if any(issubclass(type(v), Tensor) and nn.parameter.is_lazy(v) for v in reach.values):
            return None
        run, uncopyable = None, reach.uncopyable
        if not (self.is_exact and uncopyable):
            run = Rehearsal(step, PrivateCopy(*reach.objects()), sample)
            self.effects = effects_of(step, run, sample, self.is_set_up)
            if self.effects == Effects() and has_escaped(reach, run):
                uncopyable = _ESCAPE
        entry, self.objects, self.numbers = _add_entry(
            self.key, step.function, self.entry, self.effects
        )
        self.entry, entry.uncopyable = entry, uncopyable
        if not run or (self.is_exact and uncopyable):
            return Failure(str(uncopyable))
        if not (answer := self._obstacle()):
            variant, stream = self._variant(entry)
            answer = self._bind(variant, stream, run)
            if not (run.seen and stream.is_same_run(run.stream())):
                return answer  # a copy cannot speak for this step
        _store(entry.effects, run.key, self.effects, MAX_VARIANTS)
        return answer

    def _obstacle(self) -> Answer:
        effects = self.effects
        if refusal := effects.refusal or (effects.keeps if self.is_exact else None):
            return refusal
        return _SetUp() if effects.sets_up and not self.is_set_up else None

    def _variant(self, entry: _Entry) -> tuple[Variant, OpStream]:
        """A step that stores nothing is recorded itself, and any other is recorded on a copy."""
        step, sample, copy = self.step, self.sample, None
        if self.effects.writes:
            copy = PrivateCopy(*walk(step.function).objects())
            step = step.like(copy.step)
        stream = step.observe(sample).stream
        if not (variant := next((each for each in entry.variants if each.fits(stream)), None)):
            variant = compile_variant(step, sample, stream, entry.variants)
            entry.variants[:] = [variant, *entry.variants][:MAX_VARIANTS]
            if isinstance(variant.outcome, Executable):
                count_compile(self.step, sample)
        if copy:
            stream = stream._replace(tensors=[*map(copy.original, stream.tensors)])
            is_harmless = isinstance(variant.outcome, Executable) and not self.effects.keeps
            if is_harmless and not stream.is_same_run(self.step.observe(sample).stream):
                raise Failure("stores values, and computes something else on a copy of its objects")
        return variant, stream

    def _bind(self, variant: Variant, stream: OpStream, run: Rehearsal) -> Binding | Refusal:
        if isinstance(variant.outcome, Refusal):
            return variant.outcome
        tensors = [stream.tensors[at] for at in variant.tensors]
        scalars = [stream.scalars[at].as_tensor() for at in variant.scalars]
        # A count of calls is advanced once, so that it shows that the step has been used.
        is_uncounted = not self.effects.keeps and any(change.was_blank for change in run.changes)
        is_called = self.effects.stores_weights or is_uncounted
        return Binding(variant.outcome, tensors, scalars, stream[:2], is_called, self.effects.keeps)
