"""The user's step as a function of flat lists, which checks what it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import without_function_modes
from unpadded._tree import Tree, flatten
from unpadded.backends.batch import Batch
from unpadded.compiler.record import (
    Arguments,
    Observation,
    OpStream,
    Positions,
    Sample,
    TensorStep,
    observe,
)
from unpadded.compiler.refusal import Failure, Misfit, Refusal
from unpadded.ragged import Ragged
from unpadded.ragged.any_length import AnyLength
from unpadded.ragged.container import unchecked
from unpadded.steps.padding import NeedsPadding, Padding

Step: TypeAlias = Callable[..., tuple[Any, Any]]
# A value with a row for each sequence, or for each token. A row of a `Ragged` is itself a sequence.
Leaf: TypeAlias = Tensor | Ragged


class FlatStep:
    __slots__ = ("function", "padding", "trees", "y_axes", "y_tree")

    def __init__(self, function: Step, trees: tuple[Tree, Tree, Tree]) -> None:
        if not callable(function):
            raise TypeError(f"step must be callable, but is of type {type(function).__name__}.")
        self.function, self.trees = function, trees  # of x, the state and the static
        self.y_tree: Tree | None = None  # known once the step has run
        self.y_axes: tuple[int, ...] = ()  # the ragged axis of each y or 0, once it is recorded
        self.padding: Padding | None = None

    def like(self, function: Step) -> FlatStep:
        other = FlatStep(function, self.trees)
        other.padding = self.padding
        return other

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]

    def names(self, roots: Sequence[str] = ("xs", "state", "static")) -> Arguments[str]:
        return Arguments(*map(Tree.names, self.trees, roots))

    def build(self, ys: Sequence[Leaf], states: Sequence[Leaf]) -> tuple[Any, Any]:
        assert self.y_tree is not None
        return self.y_tree.build(ys), self.trees[1].build(states)

    def call_unchecked(self, *leaves: Sequence[Leaf]) -> Any:
        x, state, static = map(Tree.build, self.trees, leaves)
        return self.function(x, state) if static is None else self.function(x, state, static)

    def __call__(
        self,
        xs: Sequence[Leaf],
        states: Sequence[Leaf],
        statics: Sequence[Leaf],
        is_recording: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        with without_function_modes():  # whose every call is slow
            rows = len(xs[0])
            before = [describe(leaf, rows) for leaf in states]
        result = self.call_unchecked(xs, states, statics)
        with without_function_modes():
            try:
                return self._checked(result, rows, before)
            except ValueError as error:
                if is_recording:
                    raise Misfit(f"returns what a compiled step may not ({error})") from None
                raise

    def _checked(self, result: Any, rows: int, before: list[str]) -> tuple[list[Any], list[Any]]:
        check_pair(result, "y")
        self.y_tree = self.y_tree or flatten(result[0])[1]
        ys = self.y_tree.leaves_of(result[0], "y")
        next_states = self.trees[1].leaves_of(result[1], "state")
        for at, y in enumerate(ys):
            if not isinstance(y, (Tensor, Ragged)) or y.shape[:1] != (rows,):
                raise ValueError(
                    f"{self.y_tree.names('y')[at]} is {describe(y, rows)} in a step of {rows} "
                    "rows. A step must return tensors with a row for each row that it was given."
                )
        for at, (old, new) in enumerate(zip(before, next_states, strict=True)):
            if describe(new, rows) != old:
                raise ValueError(
                    f"{self.names().states[at]} enters the step as {old} and leaves it as "
                    f"{describe(new, rows)}.\n"
                    "A step must return a state of the shape and dtype that it was given."
                )
        return ys, next_states

    def on_tensors(self, nonempty: set[int]) -> TensorStep:
        """For the compiler. `nonempty` is given the ragged axes that must have a token."""

        def step(given: Arguments[Tensor], positions: Sequence[Positions | None]) -> Any:
            levels: dict[Positions, Any] = {
                p: AnyLength(p, _refuse_lengths) for p in positions if p
            }
            pairs = zip(given.statics, positions, strict=True)
            statics = [unchecked(static, levels[p]) if p else static for static, p in pairs]
            by_axis, states = {p.ragged_axis: p for p in levels}, list[Any](given.states)
            state_axes = self.padding.state_axes if self.padding else (0,) * len(states)
            for at, p in enumerate(map(by_axis.get, state_axes)):
                states[at] = unchecked(p.unpad(states[at]), levels[p]) if p else states[at]
            ys, states = self(given.xs, states, statics, is_recording=True)
            self.y_axes = tuple(map(_axis_of, ys))
            if tuple(map(_axis_of, states)) != state_axes:
                raise Refusal("moves its state from one ragged static to another")
            ys, states = ([*map(self._padded, part)] for part in (ys, states))
            nonempty.update(p.ragged_axis for p, level in levels.items() if level.needs_tokens)
            return ys, states

        return step

    def _padded(self, leaf: Any) -> Any:
        if not (axis := _axis_of(leaf)):
            return leaf
        if not self.padding:
            raise NeedsPadding("returns a Ragged as y", "Reduce it along its steps")
        return leaf.offsets.steps.pad(leaf.values, self.padding.capacity(axis, leaf.shape[2:]))

    def observe(self, sample: Sample, is_single: bool = False) -> Observation:
        step, nonempty = self.like(self.function), set[int]()
        with as_failure():
            seen = observe(step.on_tensors(nonempty), sample, is_single)
        return seen._replace(stream=step.completed(seen.stream, nonempty))

    def completed(self, stream: OpStream, nonempty: set[int]) -> OpStream:
        """With what a program depends on that is no op."""
        return stream._replace(ops=(*stream.ops, self.y_tree, self.y_axes, *sorted(nonempty)))


def single_step_call(
    function: Step, x: Any, state: Any, static: Any, is_example: bool = False
) -> tuple[FlatStep, Batch, Arguments[Any]]:
    """One call of a step, as a batch of sequences that have one token each."""
    parts, trees = zip(*map(flatten, (x, state, static)), strict=True)
    step, leaves = FlatStep(function, trees), Arguments(*parts)
    if not leaves.xs:
        raise ValueError("x holds no tensor. It must have one, with a row for each sequence.")
    for at, leaf in enumerate(leaves.leaves):
        is_leaf, first = isinstance(leaf, (Tensor, Ragged)), leaves.xs[0]
        is_alike = is_leaf and (is_example or leaf.shape[:1] == first.shape[:1])
        if not (is_alike and leaf.dim() and leaf.device == first.device):
            names = step.names(("x", "state", "static")).leaves
            if not is_leaf:
                raise TypeError(f"{names[at]} must be a tensor, not {type(leaf).__name__}.")
            like = f", as {names[0]} has: {describe(first, -1)} on {first.device}" * (at > 0)
            raise ValueError(
                f"{names[at]} is {describe(leaf, -1)} on {leaf.device}, but must have a row for "
                f"each sequence{like}."
            )
    if is_example:
        leaves = Arguments(
            *([leaf[:1] if len(leaf) else made_up_row(leaf) for leaf in p] for p in leaves)
        )
    return step, single_tokens(leaves.xs[0]), leaves


def check_pair(result: Any, y: str) -> None:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        actual = f"{len(result)} values" if type(result) is tuple else type(result).__name__
        raise TypeError(f"A step must return ({y}, state), but this one returned {actual}.")


def single_tokens(rows: Leaf) -> Batch:
    return Batch(np.arange(len(rows) + 1), False, rows.device, {})


def made_up_row(leaf: Leaf) -> Any:
    """A row of zeros, or a sequence of one. It needs a gradient if `leaf` does."""
    if isinstance(leaf, Ragged):
        return Ragged.from_lengths(made_up_row(leaf.values), [1])
    return leaf[:0].sum(0, keepdim=True).to(leaf.dtype)


def uncompiled(function: Step) -> Step:
    """`function`, hidden from `torch.compile`. As a decorator, this would import dynamo at once."""
    return cast(Step, torch.compiler.disable(function))


@contextmanager
def as_failure() -> Iterator[None]:
    """An error on made-up rows only rules out compiling. A lack of memory is no such verdict."""
    try:
        yield
    except (Refusal, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "DefaultCPUAllocator" in str(error):
            raise
        raise Failure.of(error) from None


def _axis_of(leaf: Any) -> int:
    if not isinstance(leaf, Ragged):
        return 0
    level: Any = leaf.offsets
    if not isinstance(level, AnyLength) or leaf.depth > 1:
        action = "returns a Ragged that does not lie along a ragged static"
        raise Refusal(action, "Reduce it along its steps")
    return cast(Positions, level.steps).ragged_axis


def _refuse_lengths() -> NoReturn:
    action = "does more along the steps of a ragged static input than to broadcast and reduce"
    raise Refusal(action, "Do that before the scan, or use softmax, sum, mean or amax,")


def describe(value: Any, rows: int) -> str:
    if not isinstance(value, (Tensor, Ragged)):
        return f"a {type(value).__name__}"
    shape = ["steps*" if size is None else str(size) for size in value.shape]
    if shape[:1] == [str(rows)]:
        shape[0] = "batch"
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(shape)}]"
