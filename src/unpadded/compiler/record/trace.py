"""What a recording of a step yields."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from unpadded.compiler.ir import Node
from unpadded.compiler.record.storages import literal_of
from unpadded.compiler.refusal import Line

T = TypeVar("T")

# Among a stream's ops, it says that Python has read a weight's value, which no guard looks at.
READS_WEIGHTS = "reads a weight"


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


class Scalar:
    """A float that a step hands to an op, or a tensor that it makes of Python's numbers."""

    __slots__ = ("_bits", "value")

    def __init__(self, value: float | Tensor) -> None:
        self.value = value
        # As numbers, 0.0 would equal -0.0, and no NaN would equal another.
        self._bits = literal_of(value) if isinstance(value, Tensor) else float.hex(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scalar) and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    def as_tensor(self) -> Tensor:
        """With no axes, float64 takes on the other operand's dtype, as the float would."""
        if isinstance(self.value, Tensor):
            return self.value
        return torch.scalar_tensor(self.value, dtype=torch.float64, device="cpu")


# The input to record in place of the first, the second, ... use of a scalar.
Lifted: TypeAlias = Mapping[tuple[Scalar, int], Tensor]


class OpStream(NamedTuple):
    """All that one run of a step asked of torch. Runs with equal `ops` can share a program."""

    ops: tuple[Hashable, ...]
    scalars: tuple[Scalar, ...]
    tensors: list[Tensor]  # that the step reached by itself, in the order that it first used them

    @property
    def fingerprint(self) -> Hashable:
        """Equal for runs that do the same to their tensors."""
        return self.ops, self.scalars

    def is_same_run(self, other: OpStream) -> bool:
        have_same_tensors = [*map(id, self.tensors)] == [*map(id, other.tensors)]
        return have_same_tensors and self.fingerprint == other.fingerprint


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
    error_flag: Node | None  # true for a token at which the step would have raised
    checks: Sequence[str] = ()  # the lines at which it might, as in "model.py:41"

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
    stream: OpStream
    inputs: dict[Node, Tensor]
    outputs: list[Tensor]
    gradients: dict[Node, Tensor]
    lines: dict[Node, Line | None]
    owners: dict[int, Tensor]  # for each ragged axis, the row of each of its positions
    ragged_axes: dict[str, int]  # the ragged axis of each input that has one, by the input's name
    casts: set[Node]  # that the step itself asks for, in its forward pass
    nbytes: int  # of all the tensors that the run made
