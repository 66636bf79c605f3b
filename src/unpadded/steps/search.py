"""Finding the program of a step whose guard has no answer, by running the step."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from unpadded.compiler.record import OpStream, Sample
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.steps.executable import Binding, Executable, check_tensors
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import MAX_ITEMS, Guard, PrivateCopy, Route, Walk, walk
from unpadded.steps.rehearsal import Effects, Rehearsal, effects_of, has_escaped, noting_calls
from unpadded.steps.variants import Variant, compile_variant
from unpadded.steps.warning import count_compile

MAX_VARIANTS = 8
_FEW_VALUES = 200  # that are worth copying at every call
_ESCAPE = "keeps what it computes, from one call to the next, in an object that cannot be copied"

T = TypeVar("T")


class SetUp:
    """The step has to be called for real before it can be compiled."""


Answer = Binding | Refusal | SetUp | None


@dataclass
class Entry:
    """What is known of the steps that pass one guard. It keeps no model and no weight alive."""

    guard: Guard
    routes: list[Route]  # of the guard's objects
    is_complete: bool
    ignored: frozenset[Route]
    called: frozenset[int] | None
    uncopyable: str | None  # why not even a copy may run on made-up rows
    variants: list[Variant] = field(default_factory=list)  # the latest first
    effects: dict[Hashable, Effects] = field(default_factory=dict)  # by a rehearsal's key
    # By the guard's numbers. A binding here has its tensors' places among the guard's objects.
    answers: dict[tuple[bytes, bool], Answer] = field(default_factory=dict)

    @staticmethod
    def of(reach: Walk) -> tuple[Entry, list[Any], bytes]:
        """With what its guard gives for the step that was walked."""
        (objects, routes), guard = reach.objects(), reach.guard()
        entry = Entry(
            guard, routes, reach.is_complete, reach.ignored, reach.called, reach.uncopyable
        )
        return entry, *(guard(reach.values[0]) or (objects, b""))


def store(cache: dict[Any, T], key: Hashable, value: T, limit: int) -> None:
    cache[key] = value
    if len(cache) > limit:
        del cache[next(iter(cache))]


@dataclass
class Search:
    """`entry` is the one whose guard has passed, if any, and afterwards the one to keep."""

    step: FlatStep
    sample: Sample
    must_store: bool
    is_set_up: bool
    entry: Entry | None
    objects: list[Any]
    numbers: bytes
    effects: Effects = field(default_factory=Effects)

    def run(self) -> Answer:
        answer = (self.entry and self._from_one_run(self.entry)) or self._from_the_start()
        if answer and self.entry:
            self._remember(self.entry, answer)
        return answer

    def _from_one_run(self, entry: Entry) -> Answer:
        if self.must_store and entry.uncopyable:
            return Failure(entry.uncopyable)
        most = math.inf if entry.ignored else MAX_ITEMS
        run = self._rehearse(self.objects, entry.routes, most=most, called=entry.called)
        if (effects := entry.effects.get(run.key)) is None or (self.is_set_up and effects.sets_up):
            return None
        self.effects = effects
        if obstacle := self._obstacle():
            return obstacle
        variant = next((each for each in entry.variants if each.fits(run.stream())), None)
        return variant and self._bind(variant, run.stream(), run)

    def _from_the_start(self) -> Answer:
        step, sample, reach = self.step, self.sample, walk(self.step.function)
        check_tensors(sample.tensors.leaves, sample.tensors.xs[0].device)
        if any(issubclass(type(v), Tensor) and nn.parameter.is_lazy(v) for v in reach.values):
            return None
        if self.must_store and reach.uncopyable:
            return Failure(self._new_entry(None).uncopyable or "")
        with noting_calls() as called:
            run = self._rehearse(*reach.objects())
            self.effects = effects_of(step, run, sample, self.is_set_up)
        entry = self._new_entry(called)
        if self.effects == Effects() and not entry.is_complete and has_escaped(run):
            entry.uncopyable = _ESCAPE
            if self.must_store:
                return Failure(_ESCAPE)
        if not (answer := self._obstacle()):
            variant, stream = self._variant(entry)
            answer = self._bind(variant, stream, run)
            if not (run.seen and stream.is_same_run(run.stream())):
                entry.is_complete = False  # since no copy can speak for this step
                return answer
        store(entry.effects, run.key, self.effects, MAX_VARIANTS)
        return answer

    def _rehearse(self, objects: list[Any], routes: list[Route], **options: Any) -> Rehearsal:
        copy = PrivateCopy(objects, routes, traps_streams=self.must_store, **options)
        return Rehearsal(self.step, copy, self.sample)

    def _new_entry(self, called: set[int] | None) -> Entry:
        """Its guard leaves out the functions that were not `called`, and what the step rewrites."""
        old, function, effects = self.entry, self.step.function, self.effects
        known = None if called is None else frozenset({*called, *((old and old.called) or ())})
        reach = walk(function, effects.rewritten, known)
        if not (reach.is_complete or effects.writes or effects.rewritten):
            reach = walk(function, called=known, limit=_FEW_VALUES)
        entry, self.objects, self.numbers = Entry.of(reach)
        if old:
            entry.variants, entry.effects = old.variants, old.effects
        self.entry = entry
        return entry

    def _obstacle(self) -> Answer:
        if refusal := self.effects.refusal or (self.effects.keeps if self.must_store else None):
            return refusal
        return SetUp() if self.effects.sets_up and not self.is_set_up else None

    def _variant(self, entry: Entry) -> tuple[Variant, OpStream]:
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
                count_compile(
                    self.step, sample, walk(self.step.function, entry.ignored, entry.called)
                )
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

    def _remember(self, entry: Entry, answer: Answer) -> None:
        """If the guard sees all that the answer depends on, and none of it has just changed."""
        places = {id(value): at for at, value in enumerate(self.objects)}
        if isinstance(answer, Binding):
            answer = answer._replace(tensors=[places.get(id(t)) for t in answer.tensors])
            is_guarded = None not in answer.tensors
        else:  # a failure may be the rows' fault, and what a step rewrites is not guarded
            is_guarded = not (
                isinstance(answer, Failure) or (self.effects.refusal and entry.ignored)
            )
        if is_guarded and entry.is_complete and entry.ignored <= self.effects.rewritten:
            _, numbers = entry.guard(self.step.function) or (None, None)
            if numbers == self.numbers:
                store(entry.answers, (numbers, self.must_store), answer, 2 * MAX_VARIANTS)
