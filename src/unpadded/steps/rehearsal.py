"""Learning what a step stores in Python objects, by running private copies of it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from unpadded.compiler.record import Observation, OpStream, Sample
from unpadded.compiler.refusal import Failure, Refusal
from unpadded.steps.flat_step import FlatStep
from unpadded.steps.reach import (
    ALL_ITEMS,
    ATOMS,
    GENERATORS,
    Change,
    PrivateCopy,
    Route,
    spell,
    walk,
)

_IN_THE_STATE = "Carry the value in the state"


class Effects(NamedTuple):
    """What running a step does besides computing. With all its defaults, nothing."""

    refusal: Refusal | None = None  # it reads what it has stored, or cannot be observed
    stores_results: Refusal | None = None  # which only the eager loop can do
    sets_up: bool = False  # its first call stores something for the later ones
    stores_weights: bool = False  # each call stores what follows from the weights, as pruning does
    rewritten: frozenset[Route] = frozenset()  # where it stores at each call
    mutates: bool = False  # it stores anything at all, if only a count


class Rehearsal:
    """One run of a private copy."""

    def __init__(self, step: FlatStep, copy: PrivateCopy, sample: Sample) -> None:
        self.copy, self.step, self._sample = copy, step.like(copy.step), sample
        self.observation: Observation | None = None
        self.refusal: Refusal | None = None
        try:
            self.observation = self.step.observe(sample)
        except Refusal as refusal:
            self.refusal = refusal.without_frames()
        if copy.sprung:
            action = f"uses {spell(copy.sprung)}, which may change from one call to the next"
            self.observation, self.refusal = None, Failure(action)
        self.changes = list(copy.changes())

    @property
    def key(self) -> Hashable:
        """Runs with the same key have the same effects."""
        outcome = self.observation.stream.ops if self.observation else str(self.refusal)
        return outcome, tuple(change.route for change in self.changes)

    def stream(self) -> OpStream:
        """With the user's own tensors."""
        assert self.observation
        stream = self.observation.stream
        return stream._replace(tensors=[*map(self.copy.original, stream.tensors)])

    def and_on_one_row(self) -> list[Change]:
        """The changes after another run, for a step that keeps something of its batch's shape."""
        try:
            alone = self.step.observe(self._sample, is_single=True)
        except Refusal:
            pass
        else:
            assert self.observation
            self.observation.from_rows.update(alone.from_rows)
        return [*{each.route: each for each in (*self.changes, *self.copy.changes())}.values()]


def effects_of(step: FlatStep, first: Rehearsal, sample: Sample, is_set_up: bool) -> Effects:
    if not first.observation:
        # With no change to protect the user from, the step itself can show if the copy is at fault.
        if isinstance(first.refusal, Failure) and not (first.changes or first.copy.sprung):
            with suppress(Refusal):
                step.observe(sample)
                return Effects()
        return Effects(first.refusal, rewritten=_routes(first.changes))
    if not (at_first := first.and_on_one_row()):
        return Effects()
    if any(type(change.holder) in GENERATORS for change in at_first):
        action = "draws random numbers from Python or NumPy"
        return Effects(Refusal(action, "Use torch's random functions"))

    reach = walk(first.copy.step)
    second = Rehearsal(step, PrivateCopy(*reach.objects()), sample)
    again = second.and_on_one_row() if second.observation else second.changes
    rewritten = _routes(again)
    stored = []
    for change in again:
        wire = _Tripwire(type(change.holder if change.route[-1] is ALL_ITEMS else change.values[0]))
        third = Rehearsal(
            step, PrivateCopy(*reach.objects(), replacements={change.route: wire}), sample
        )
        if wire.reads or not _run_alike(second, third):
            return Effects(_reads(change), rewritten=rewritten)
        if not _is_count(change, third):
            stored.append((change, second))
    if not _give_the_same(first, second):
        return Effects(_reads(at_first[0]), rewritten=rewritten)

    once = [change for change in at_first if change.route not in rewritten]
    stored += [(change, first) for change in once if is_set_up]
    kept = next((change for change, run in stored if not _is_of_weights(change, run)), None)
    stores_results = kept and Refusal(
        f"keeps what it computes in {spell(kept.route)} from one call to the next",
        "Return the value in y",
    )
    return Effects(
        None, stores_results, bool(once), bool(stored) and not kept, rewritten, mutates=True
    )


def has_escaped(run: Rehearsal) -> bool:
    """Whether an object that could not be copied has kept one of the run's tensors."""
    if run.observation and run.observation.from_rows:
        gc.collect()
    return bool(run.observation and run.observation.from_rows)


@contextmanager
def noting_calls() -> Iterator[set[int] | None]:
    """The ids of the code that this thread runs, or `None` if a profiler is in the way."""
    if sys.getprofile():
        yield None
        return
    called: set[int] = set()
    try:
        sys.setprofile(lambda frame, event, _: called.add(id(frame.f_code)))
        yield called
    finally:
        sys.setprofile(None)


def _routes(changes: list[Change]) -> frozenset[Route]:
    return frozenset(change.route for change in changes)


def _reads(change: Change) -> Refusal:
    action = f"reads {spell(change.route)}, which it changes from one call to the next"
    return Refusal(action, _IN_THE_STATE)


def _run_alike(one: Rehearsal, other: Rehearsal) -> bool:
    return bool(
        one.observation
        and other.observation
        and one.stream().fingerprint == other.stream().fingerprint
    )


def _give_the_same(one: Rehearsal, other: Rehearsal) -> bool:
    if not (one.observation and other.observation):
        return False
    ours, theirs = one.observation.outputs, other.observation.outputs
    # What the first call stores of its rows is a weight to the second, with a gradient of its own.
    if not any(
        _is_from_rows(leaf, one) for change in one.changes for leaf in _leaves(change.values)
    ):
        ours, theirs = ours + one.observation.gradients, theirs + other.observation.gradients
    pairs = zip(ours, theirs, strict=False)
    is_close = all(a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in pairs)
    return is_close and len(ours) == len(theirs)


def _is_count(change: Change, with_tripwire: Rehearsal) -> bool:
    """A number that was only added to, or a list that grew by one constant."""
    is_constant = {*map(type, change.values)} <= ATOMS and len({*change.values}) == 1
    return is_constant and change.route not in _routes(with_tripwire.changes)


def _is_of_weights(change: Change, run: Rehearsal) -> bool:
    leaves = [leaf for leaf in _leaves(change.values) if leaf is not None]
    are_tensors = all(issubclass(type(leaf), Tensor) for leaf in leaves)
    return are_tensors and not any(_is_from_rows(leaf, run) for leaf in leaves)


def _is_from_rows(value: Any, run: Rehearsal) -> bool:
    is_tensor = issubclass(type(value), Tensor)
    return (
        is_tensor
        and run.observation is not None
        and value.untyped_storage() in run.observation.from_rows
    )


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if type(value) in (tuple, list) else [value]


class _Tripwire:
    """Stands for what a step keeps changing. It may be advanced or printed, but not read."""

    def __init__(self, cls: type) -> None:
        self.reads: list[None] = []
        self.cls = cls

    def _read(self, *_: Any) -> NoReturn:
        self.reads.append(None)
        raise TypeError("This value was not to be read.")

    def _advance(self, *given: Any) -> None:
        pass

    def __add__(self, other: Any) -> _Tripwire:
        return self._read() if issubclass(type(other), Tensor) else self

    def __format__(self, _: str = "") -> str:
        return "?"

    append = appendleft = extend = add = update = __setitem__ = _advance
    __radd__ = __sub__ = __add__
    __repr__ = __format__
    # Other uses raise by themselves. These would not, or are the likeliest to be caught.
    __eq__ = __ne__ = __hash__ = __bool__ = __index__ = __getattr__ = __getitem__ = _read
    __class__ = property(lambda self: self.cls)  # for isinstance
