"""Finding the program of a step whose guard has no answer, by running the step."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from unpadded.compiler.record import OpStream, Sample
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.steps.executable import Binding, Executable, check_tensors
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import Guard, PrivateCopy, Route, Walk, walk
from unpadded.steps.rehearsal import Effects, Rehearsal, effects_of, has_escaped, noting_calls
from unpadded.steps.variants import Variant, compile_variant
from unpadded.steps.warning import count_compile

MAX_VARIANTS = 8
_ESCAPE = "keeps what it computes, from one call to the next, in an object that cannot be copied"

T = TypeVar("T")


class NeedsRealCall:
    """The step's first call stores something, and it can be compiled after that."""


class LazyModule(Exception):
    """The step has one, which its first scan sets up by running eagerly."""


class Unbound(NamedTuple):
    """A binding without its tensors, which would keep a model alive."""

    executable: Executable
    places: list[int]  # of the tensors, among a guard's objects
    others: tuple[Any, ...]  # the binding's later fields


Answer = Binding | Refusal | NeedsRealCall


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
    # By the guard's numbers, and by `keeps_effects`.
    answers: dict[tuple[bytes, bool], Unbound | Refusal | NeedsRealCall] = field(
        default_factory=dict
    )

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
    keeps_effects: bool
    is_set_up: bool
    entry: Entry | None
    objects: list[Any]
    numbers: bytes
    effects: Effects = field(default_factory=Effects)

    def answer(self) -> Answer:
        answer = (self.entry and self._recognise(self.entry)) or self._study()
        assert self.entry
        self._remember(self.entry, answer)
        return answer

    def _recognise(self, entry: Entry) -> Answer | None:
        """From one run of a copy. `None` if that run is unlike any that has been studied."""
        if self.keeps_effects and entry.uncopyable:
            return Failure(entry.uncopyable)
        quickly = {"views_large_containers": not entry.ignored, "called": entry.called}
        rehearsal = self._rehearse(self.objects, entry.routes, **quickly)
        effects = entry.effects.get(rehearsal.key)
        if effects is None or (self.is_set_up and effects.sets_up):
            return None
        self.effects = effects
        if obstacle := self._obstacle():
            return obstacle
        stream = rehearsal.stream()
        variant = next((each for each in entry.variants if each.fits(stream)), None)
        return variant and self._bind(variant, stream, rehearsal)

    def _study(self) -> Answer:
        """Learns the step's effects, writes its guard, and compiles it if no variant fits."""
        step, sample, reach = self.step, self.sample, walk(self.step.function)
        check_tensors(sample.tensors.leaves, sample.tensors.xs[0].device)
        if any(issubclass(type(v), Tensor) and nn.parameter.is_lazy(v) for v in reach.values):
            raise LazyModule
        if self.keeps_effects and reach.uncopyable:
            self._replace_entry(None)
            return Failure(reach.uncopyable)
        with noting_calls() as called:
            rehearsal = self._rehearse(*reach.objects())
            self.effects = effects_of(step, rehearsal, sample, self.is_set_up)
        entry = self._replace_entry(called)
        if self.effects == Effects() and not entry.is_complete and has_escaped(rehearsal):
            entry.uncopyable = _ESCAPE
            if self.keeps_effects:
                return Failure(_ESCAPE)
        answer: Answer | None = self._obstacle()
        if not answer:
            if rehearsal.observation:
                variant = self._variant(entry, rehearsal.step, rehearsal.observation.stream)
                answer = self._bind(variant, rehearsal.stream(), rehearsal)
            if own := self._own_stream_if_unlike(rehearsal, answer):
                entry.is_complete = False  # since no copy can speak for this step
                return self._bind(self._variant(entry, step, own), own, rehearsal)
        assert answer
        store(entry.effects, rehearsal.key, self.effects, MAX_VARIANTS)
        return answer

    def _rehearse(self, objects: list[Any], routes: list[Route], **options: Any) -> Rehearsal:
        copy = PrivateCopy(objects, routes, traps_streams=self.keeps_effects, **options)
        return Rehearsal(self.step, copy, self.sample)

    def _replace_entry(self, called: set[int] | None) -> Entry:
        """Its guard leaves out the functions that were not `called`, and what the step rewrites."""
        old = self.entry
        known = None if called is None else frozenset({*called, *((old and old.called) or ())})
        reach = walk(self.step.function, self.effects.rewritten, known)
        self.entry, self.objects, self.numbers = Entry.of(reach)
        if old:
            self.entry.variants, self.entry.effects = old.variants, old.effects
        return self.entry

    def _obstacle(self) -> Refusal | NeedsRealCall | None:
        effects = self.effects
        if refusal := effects.refusal or (effects.stores_results if self.keeps_effects else None):
            return refusal
        return NeedsRealCall() if effects.sets_up and not self.is_set_up else None

    def _own_stream_if_unlike(self, rehearsal: Rehearsal, answer: Answer | None) -> OpStream | None:
        """A step that goes by the identity of its objects computes something else on a copy."""
        stores_tensors = self.effects.stores_results or self.effects.stores_weights
        if stores_tensors or (self.effects.mutates and not isinstance(answer, Binding)):
            return None  # running it would store made-up values, or put its eager count out
        own = self.step.observe(self.sample).stream
        if rehearsal.observation and own.is_same_run(rehearsal.stream()):
            return None
        if self.effects.mutates:
            raise Failure("stores values, and computes something else on a copy of its objects")
        return own

    def _variant(self, entry: Entry, step: FlatStep, stream: OpStream) -> Variant:
        if not (variant := next((each for each in entry.variants if each.fits(stream)), None)):
            variant = compile_variant(step, self.sample, stream, entry.variants)
            entry.variants[:] = [variant, *entry.variants][:MAX_VARIANTS]
            if isinstance(variant.outcome, Executable):
                reach = walk(self.step.function, entry.ignored, entry.called)
                count_compile(self.step, self.sample, reach)
        return variant

    def _bind(self, variant: Variant, stream: OpStream, rehearsal: Rehearsal) -> Binding | Refusal:
        if isinstance(variant.outcome, Refusal):
            return variant.outcome
        tensors = [stream.tensors[at] for at in variant.tensors]
        scalars = [stream.scalars[at].as_tensor() for at in variant.scalars]
        lost = self.effects.stores_results
        # A count of calls is advanced once, so that it shows that the step has been used.
        is_uncounted = not lost and any(change.was_blank for change in rehearsal.changes)
        needs_real_call = self.effects.stores_weights or is_uncounted
        return Binding(variant.outcome, tensors, scalars, stream.fingerprint, needs_real_call, lost)

    def _remember(self, entry: Entry, answer: Answer) -> None:
        """If the guard sees all that the answer depends on, and none of it has just changed."""
        kept: Any = answer
        if isinstance(answer, Binding):
            places = {id(value): at for at, value in enumerate(self.objects)}
            kept = Unbound(answer[0], [places.get(id(t), -1) for t in answer.tensors], answer[2:])
            is_guarded = -1 not in kept.places and not answer.executable.reads_weights
        else:  # a failure may be the rows' fault, and what a step rewrites is not guarded
            is_guarded = not (type(answer) is Failure or (self.effects.refusal and entry.ignored))
        if is_guarded and entry.is_complete and entry.ignored <= self.effects.rewritten:
            _, numbers = entry.guard(self.step.function) or (None, None)
            if numbers == self.numbers:
                store(entry.answers, (numbers, self.keeps_effects), kept, 2 * MAX_VARIANTS)
