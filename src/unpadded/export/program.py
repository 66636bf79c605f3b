"""All that a step needs for inference, as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unpadded._tree import Tree
from unpadded.compiler.ir.evaluate import Values
from unpadded.compiler.record import Arguments, Derived, carrier_of
from unpadded.compiler.stage import Loop


class LeafType(NamedTuple):
    dtype: torch.dtype
    features: tuple[Any, ...]  # the shape of a row, with None for a ragged axis

    @staticmethod
    def of(leaf: Any) -> LeafType:
        return LeafType(leaf.dtype, tuple(leaf.shape[1:]))

    @property
    def size(self) -> int:
        """Of a row, or of one position along its ragged axis."""
        return math.prod(extent for extent in self.features if extent is not None)

    @property
    def carrier(self) -> LeafType:
        """The type that it has in a loop."""
        ragged = self.features.count(None)
        features = (*self.features[:ragged], *[2] * self.dtype.is_complex, *self.features[ragged:])
        return LeafType(carrier_of(self.dtype), features)

    def __str__(self) -> str:
        shape = ("steps*" if extent is None else str(extent) for extent in self.features)
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(['batch', *shape])}]"


@dataclass(frozen=True, eq=False)
class Interface:
    """What a step takes and returns."""

    name: str
    trees: tuple[Tree, Tree, Tree]  # of x, the state and the static
    arguments: Arguments[LeafType]
    y_tree: Tree
    ys: Sequence[LeafType]

    def matched(self, trees: Sequence[Tree], leaves: Arguments[Any]) -> Arguments[Any]:
        """The leaves of a call in this order. Dicts match by key, and lists match tuples."""
        parts, roots = [], ("x", "state", "static")
        for ours, types, theirs, given, root in zip(
            self.trees, self.arguments, trees, leaves, roots, strict=True
        ):
            parts.append(ours.reorder(theirs, given, root))
            for at, (leaf, expected) in enumerate(zip(parts[-1], types, strict=True)):
                if (leaf.dtype, leaf.shape[1:]) != expected:
                    raise ValueError(
                        f"{ours.names(root)[at]} is {LeafType.of(leaf)}, but {self.name} was "
                        f"compiled for {expected}. Compile it again, with an example of this "
                        "shape and dtype."
                    )
        return Arguments(*parts)


@dataclass(frozen=True, eq=False)
class FrozenProgram:
    """The loop's inputs are the arguments, then what is `derived` from a batch, then `weights`.

    It emits the ys, and then perhaps a flag, which is true where the step would have raised.
    """

    interface: Interface
    precision: str
    loop: Loop
    derived: Sequence[Derived]
    nonempty: Sequence[int]  # the ragged axes that must have a position in every sequence
    weights: Sequence[Tensor]
    checks: Sequence[str] = ()  # the lines that may set the flag

    @property
    def has_error_flag(self) -> bool:
        return len(self.loop.emitted) > len(self.interface.ys)

    @property
    def has_plain_frames(self) -> bool:
        """Whether a step reads nothing but a row of each argument."""
        return not (self.derived or any(self.ragged_axes))

    @property
    def ragged_axes(self) -> list[int]:
        """Of each static, or 0."""
        xs, states, statics = map(len, self.interface.arguments)
        return [node.ragged_axis for node in self.loop.inputs[xs + states :][:statics]]

    @property
    def weight_values(self) -> Values:
        nodes = self.loop.inputs[len(self.loop.inputs) - len(self.weights) :]
        return dict(zip(nodes, self.weights, strict=True))
