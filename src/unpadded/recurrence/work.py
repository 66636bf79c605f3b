"""A scan in the form that compiled code takes: plain tensors, and offsets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unpadded.backends.batch import Batch
from unpadded.compiler.record import Arguments
from unpadded.compiler.refusal import Refusal
from unpadded.ragged import Ragged, checked_offsets
from unpadded.ragged.offsets import IndexArray
from unpadded.recurrence.step import FlatStep


@dataclass(slots=True)
class Work:
    """A ragged static input is a *memory*: its tokens are among `tensors`, and its offsets in
    `batch`. Those of equal lengths share a number, as keys and values must."""

    step: FlatStep
    batch: Batch
    tensors: Arguments[Tensor]
    ragged_axes: tuple[int, ...]  # of each static, or 0 for a dense one

    @staticmethod
    def of(step: FlatStep, batch: Batch, leaves: Arguments[Any]) -> Work | Refusal:
        for x in leaves.xs:
            if isinstance(x, Ragged):
                return Refusal("is given whole sequences, since an outer level is scanned")
        for state in leaves.states:
            if isinstance(state, Ragged):
                return Refusal("has a Ragged in its state", "Use a dense state")
        if not leaves.statics:
            return Work(step, batch, leaves, ())

        numbers: dict[bytes, int] = {}
        offsets: dict[int, IndexArray] = {}
        ragged_axes, statics = [], []
        for static in leaves.statics:
            axis = 0
            if isinstance(static, Ragged):
                if static.depth > 1:
                    return Refusal(
                        "has a static input of several ragged levels", "Flatten it to one"
                    )
                cuts = checked_offsets(static)
                axis = numbers.setdefault(cuts.tobytes(), len(numbers) + 1)
                offsets[axis], static = cuts, static.values
            ragged_axes.append(axis)
            statics.append(static)
        batch = Batch(batch.offsets, batch.reverse, batch.device, offsets)
        return Work(step, batch, Arguments(leaves.xs, leaves.states, statics), tuple(ragged_axes))

    def leaves(self) -> Arguments[Any]:
        """What the step itself takes."""
        statics = [
            Ragged.from_offsets(static, self.batch.ragged_axes[axis]) if axis else static
            for static, axis in zip(self.tensors.statics, self.ragged_axes, strict=True)
        ]
        return Arguments(self.tensors.xs, self.tensors.states, statics)
