"""What a recording of a step yields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

from unpadded.compiler.ir import Node
from unpadded.compiler.refusal import Line

T = TypeVar("T")


@dataclass(slots=True)
class Arguments(Generic[T]):
    """Something for each leaf of a step's arguments."""

    xs: Sequence[T]
    states: Sequence[T]
    statics: Sequence[T]

    def __iter__(self) -> Iterator[Sequence[T]]:
        return iter((self.xs, self.states, self.statics))

    @property
    def leaves(self) -> list[T]:
        return [*self.xs, *self.states, *self.statics]


class Derived(NamedTuple):
    """An input that the user does not give: a seed for each token, or a ragged axis's numbers."""

    kind: Literal["seeds", "lengths", "positions"]
    ragged_axis: int = 0


@dataclass(frozen=True)
class Trace:
    """A step and its vector-Jacobian product, as one graph."""

    arguments: Arguments[Node]
    weights: list[Node]
    derived: dict[Node, Derived]
    # For each draw of random numbers, the input that stands for it and how to compute it.
    noise: dict[Node, Node]
    ys: list[Node]
    next_states: list[Node]
    # For each of `ys + next_states` that is differentiable, the input that its gradient comes in.
    cotangents: list[Node | None]
    gradients: dict[Node, Node]
    hides_errors: bool  # whether a NaN in a result may stand for an error of torch's

    @property
    def inputs(self) -> list[Node]:
        return [*self.arguments.leaves, *self.weights, *self.derived]

    @property
    def outputs(self) -> list[Node]:
        return [*self.ys, *self.next_states]


class Recording(NamedTuple):
    """A trace, and what the run that made it had besides. It holds tensors, and is never cached."""

    trace: Trace
    captured: list[Tensor]  # the originals of `trace.weights`
    touched: list[Tensor]  # those, and any others that it read but no result depends on
    inputs: dict[Node, Tensor]
    outputs: list[Tensor]
    gradients: dict[Node, Tensor]
    lines: dict[Node, Line | None]
    owners: dict[int, Tensor]  # for each ragged axis, the row of each of its positions
    ragged_axes: dict[str, int]  # the ragged axis of each input that has one, by the input's name
    nbytes: int  # of all the tensors that the run made
