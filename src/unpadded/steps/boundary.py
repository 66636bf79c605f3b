"""Between a step's own tensors and a loop's, where they differ in dtype or in padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.compiler.record import carried, restored
from unpadded.export import LeafType
from unpadded.steps.padding import padded, unpadded


class Crossing(NamedTuple):
    """How one tensor gets into a loop, or out of it. Both ways are differentiable."""

    dtype: torch.dtype  # that the step sees
    carrier: torch.dtype  # that the loop computes in
    shape: tuple[int, ...] | None  # of a row, with any padding, or `None` for a weight
    ragged_axis: int = 0  # that a state or a y lies along
    is_per_token: bool = False

    @property
    def is_direct(self) -> bool:
        return self.dtype is self.carrier and not self.ragged_axis

    @property
    def leaf_type(self) -> LeafType:
        assert self.shape is not None
        return LeafType(self.dtype, (None, *self.shape[1:]) if self.ragged_axis else self.shape)

    def inward(self, leaf: Any) -> Tensor:
        if self.ragged_axis and self.shape:
            leaf = padded(leaf, self.shape[0])
        return carried(leaf, self.carrier, int(self.shape is not None))

    def outward(self, tensor: Tensor, batch: Any) -> Any:
        tensor = restored(tensor, self.dtype, int(self.shape is not None))
        if not self.ragged_axis:
            return tensor
        lengths = np.diff(batch.ragged_axes[self.ragged_axis])
        return unpadded(tensor, lengths.repeat(batch.lengths if self.is_per_token else 1))


class Boundary:
    """`inputs` are for a loop's arguments and weights, and `results` for its states and ys."""

    def __init__(self, inputs: Sequence[Crossing], results: Sequence[Crossing]) -> None:
        self.inputs, self.results = inputs, results
        self.is_direct = all(crossing.is_direct for crossing in (*inputs, *results))

    def enter(self, leaves: list[Any]) -> list[Tensor]:
        return leaves if self.is_direct else [*map(Crossing.inward, self.inputs, leaves)]

    def leave(self, results: Sequence[Tensor], batch: Any) -> Sequence[Any]:
        if self.is_direct:
            return results
        return [each.outward(t, batch) for each, t in zip(self.results, results, strict=False)]
