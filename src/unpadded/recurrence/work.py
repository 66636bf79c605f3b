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
    memories: tuple[int, ...]  # of each static, or 0 for a dense one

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
        memories, statics = [], []
        for static in leaves.statics:
            memory = 0
            if isinstance(static, Ragged):
                if static.depth > 1:
                    return Refusal(
                        "has a static input of several ragged levels", "Flatten it to one"
                    )
                cuts = checked_offsets(static)
                memory = numbers.setdefault(cuts.tobytes(), len(numbers) + 1)
                offsets[memory], static = cuts, static.values
            memories.append(memory)
            statics.append(static)
        batch = Batch(batch.offsets, batch.reverse, batch.device, offsets)
        return Work(step, batch, Arguments(leaves.xs, leaves.states, statics), tuple(memories))

    def leaves(self) -> Arguments[Any]:
        """What the step itself takes."""
        statics = [
            Ragged.from_offsets(static, self.batch.memories[memory]) if memory else static
            for static, memory in zip(self.tensors.statics, self.memories, strict=True)
        ]
        return Arguments(self.tensors.xs, self.tensors.states, statics)
