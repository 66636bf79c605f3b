"""Finding the program of a step while a graph is traced, when its tensors have no values.

Under `torch.export` a private copy of the step is given made-up tensors. Under `torch.compile`
there is no step to copy, since it may be a closure that exists only in dynamo's mind. There dynamo
traces the step first, which also guards the graph on all that it reads, and that trace is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from unpadded import _torch
from unpadded._tracing import one_node
from unpadded._tree import Tree
from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments, is_inexact
from unpadded.compiler.refusal import Line, Refusal
from unpadded.ragged import Ragged
from unpadded.ragged.container import unchecked
from unpadded.steps.cache import look_up
from unpadded.steps.compiling import compiling
from unpadded.steps.executable import Binding, Executable, compile_executable
from unpadded.steps.flat_step import FlatStep, single_tokens
from unpadded.steps.graphs.made_up import made_up, made_up_rows
from unpadded.steps.reach import ALL_ITEMS, PrivateCopy, walk
from unpadded.steps.signature import (
    nested_static,
    outer_level,
    ragged_state,
    sample_of,
    signature_of,
    tokens_of,
)

T = TypeVar("T")

# While a traced step runs: its arguments, and then its result.
_exchange: ContextVar[list[Any] | None] = ContextVar("exchange", default=None)


class Recorded(NamedTuple):
    executable: Executable
    weights: Sequence[Tensor]  # of the graph


@dataclass(frozen=True)
class TracedStep:
    """A step as dynamo has traced it, with the values of the graph that it reads."""

    subgraph: Any
    inputs: list[Any]

    @property
    def func(self) -> Any:
        """Whose name it goes by, as a `partial` does."""
        return self.subgraph

    def __call__(self, *arguments: Any) -> Any:
        token = _exchange.set(exchange := [arguments])
        try:
            self.subgraph.module.forward(*self.inputs)
        finally:
            _exchange.reset(token)
        return exchange[1]


def trace_step(step: Any, examples: Callable[..., Any], *given: Any) -> TracedStep:
    """For dynamo to run. `examples(*given)` is a `FlatStep`'s trees and leaves."""
    from unpadded._dynamo import trace_apart

    def run() -> None:
        _hand_back(step(*_arguments(examples, *given)))

    subgraph, inputs = trace_apart(run, step)
    return TracedStep(subgraph, inputs)


@one_node
def _arguments(examples: Callable[..., Any], *given: Any) -> Any:
    """They have a number of rows of their own, so that the trace holds for any."""
    if exchange := _exchange.get():
        return exchange[0]
    (trees, leaves), rows = examples(*given), _torch.new_size()
    positions, offsets = _torch.new_size(), torch.empty(rows + 1, dtype=torch.int64, device="cpu")

    def example(leaf: Any) -> Any:
        (tokens,) = tokens_of([leaf])
        count = positions if isinstance(leaf, Ragged) else rows
        # A clone is no leaf, so the step may work in place.
        fresh = tokens.new_empty(count, *map(int, tokens.shape[1:]))
        fresh = fresh.requires_grad_(is_inexact(fresh)).clone()
        return unchecked(fresh, offsets.clone()) if isinstance(leaf, Ragged) else fresh

    _check_leaves(leaves)
    x, state, static = (
        Tree.build(t, [*map(example, part)]) for t, part in zip(trees, leaves, strict=True)
    )
    return (x, state) if static is None else (x, state, static)


@one_node
def _hand_back(result: Any) -> None:
    if exchange := _exchange.get():
        exchange.append(result)


def _check_leaves(leaves: Arguments[Any]) -> None:
    if any(isinstance(x, Ragged) for x in leaves.xs):
        raise outer_level()
    if any(isinstance(state, Ragged) for state in leaves.states):
        raise ragged_state()
    if any(isinstance(static, Ragged) and static.depth > 1 for static in leaves.statics):
        raise nested_static()


def record(step: FlatStep, leaves: Arguments[Any], has_gradients: bool) -> Recorded:
    _check_leaves(leaves)
    if not isinstance(traced := step.function, TracedStep):
        return _first_success(partial(_record_a_copy, step), leaves, has_gradients)
    # Dynamo runs its node again for each later stage, which may have other tensors.
    tensors = [*leaves.leaves, *(x for x in traced.inputs if isinstance(x, Tensor))]
    key, notes = (has_gradients, *(t.requires_grad for t in tensors)), traced.subgraph.notes
    if key not in notes:
        notes[key] = _first_success(partial(_record_a_trace, step, traced), leaves, has_gradients)
    executable, places = notes[key]
    return Recorded(executable, [traced.inputs[at] for at in places])


def _first_success(
    attempt: Callable[[Batch, Arguments[Any]], T], leaves: Arguments[Any], has_gradients: bool
) -> T:
    """What the step needs of its arguments has to be guessed.

    Statics with offsets of their own may have to have equal lengths. An integer may be an index,
    which 0 always is, or a count, which starts from 1.
    """
    numbers: dict[int, int] = {}
    apart = tuple(
        numbers.setdefault(id(static.offsets), len(numbers) + 1)
        if isinstance(static, Ragged)
        else 0
        for static in leaves.statics
    )
    layouts = dict.fromkeys([apart, tuple(min(axis, 1) for axis in apart)])
    has_integers = not all(leaf.dtype.is_floating_point for leaf in leaves.leaves)
    refusals = []
    with _torch.outside_the_graph(), torch.set_grad_enabled(has_gradients):
        for integer, axes in product(range(1 + has_integers), layouts):
            rows = made_up_rows(leaves, axes, integer)
            try:
                return attempt(single_tokens(rows.xs[0]), rows)
            except Refusal as refusal:
                refusals.append(refusal.without_frames())
    raise refusals[len(layouts) - 1]


def _record_a_copy(step: FlatStep, batch: Batch, rows: Arguments[Any]) -> Recorded:
    objects, routes = walk(step.function).objects()
    fakes = [pair for pair in zip(objects, routes, strict=True) if _torch.is_fake(pair[0])]
    twins = {(*route, ALL_ITEMS): made_up(fake) for fake, route in fakes}
    originals = {id(twin): fake for twin, (fake, _) in zip(twins.values(), fakes, strict=True)}
    copy = PrivateCopy(objects, routes, replacements=twins)
    step = step.like(copy.step)
    answer = look_up(step, signature_of(step, batch, rows), batch, rows, keeps_effects=False)
    if not isinstance(answer, Binding):
        raise answer or Refusal("has a lazy module", "Run it once")
    if answer.stores_results:
        raise answer.stores_results.without_frames()
    weights = [originals.get(id(tensor), copy.original(tensor)) for tensor in answer.tensors]
    return Recorded(answer.executable, [*weights, *answer.scalars])


def _record_a_trace(
    step: FlatStep, traced: TracedStep, batch: Batch, rows: Arguments[Any]
) -> tuple[Executable, list[int]]:
    """With the position of each of its weights among the trace's inputs."""
    subgraph = traced.subgraph
    inputs = [made_up(x) if subgraph.is_read(at) else x for at, x in enumerate(traced.inputs)]
    step = step.like(TracedStep(subgraph, inputs))
    try:
        with compiling():
            executable, weights, _ = compile_executable(step, sample_of(step, batch, rows))
    except Refusal as refusal:
        origin = refusal.line and subgraph.origin_of(*refusal.line)
        refusal.line = origin and Line(*origin)
        raise
    places = {id(value): at for at, value in enumerate(inputs)}
    return executable, [places[id(weight)] for weight in weights]
