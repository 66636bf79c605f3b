"""What a variable holds while a program runs: a tensor, or with LoD, a `Ragged`.

Paddle's tensor is the `Ragged`'s `flat_values`, and each LoD level is a ragged level.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from unpadded.fluid.dtypes import name_of
from unpadded.ragged import Ragged
from unpadded.ragged.offsets import Integers

Value: TypeAlias = Tensor | Ragged


@dataclass(frozen=True)
class TensorArray:
    """What a `While` loop writes its steps to. A write makes a new one."""

    items: Mapping[int, Value]

    def __len__(self) -> int:
        return max(self.items, default=-1) + 1

    def __getitem__(self, index: int) -> Value:
        if index not in self.items:
            raise IndexError(f"Nothing was written at {index} of an array of length {len(self)}.")
        return self.items[index]

    @property
    def device(self) -> torch.device:
        return next((value.device for value in self.items.values()), torch.device("cpu"))

    def tolist(self) -> list[Value]:
        return [self[index] for index in range(len(self))]

    def clone(self) -> TensorArray:
        return self

    def detach(self) -> TensorArray:
        return TensorArray({index: value.detach() for index, value in self.items.items()})

    def to(self, device: torch.device) -> TensorArray:
        return TensorArray({index: value.to(device) for index, value in self.items.items()})


def rows_of(value: Value) -> Tensor:
    return value.flat_values if isinstance(value, Ragged) else value


def with_rows(value: Value, rows: Tensor) -> Value:
    """`rows`, with the LoD of `value` if that has one and it fits."""
    if isinstance(value, Ragged) and rows.shape[:1] == value.flat_values.shape[:1]:
        return value.with_flat_values(rows)
    return rows


def levels_of(value: Value) -> list[Ragged]:
    """The value from each LoD level down, outermost first."""
    return [value, *levels_of(value.values)] if isinstance(value, Ragged) else []


def nest(value: Value, lod: Sequence[Integers]) -> Value:
    """`value` under further levels, given as offsets, outermost first."""
    for offsets in reversed(lod):
        value = Ragged.from_offsets(value, offsets)
    return value


def sequences(value: Value, name: str = "The input") -> Ragged:
    if not isinstance(value, Ragged):
        raise ValueError(
            f"{name} has no LoD, but must hold sequences. Declare its data with lod_level=1 and "
            "feed a LoDTensor, or give it a LoD with lod_reset."
        )
    return value


def unpadded(value: Value, lengths: Value | None) -> Value:
    """The input of a layer that takes either sequences, or padded rows and their lengths."""
    if lengths is None:
        return value
    return Ragged.from_padded(rows_of(value), rows_of(lengths).flatten())


def describe(value: Value | TensorArray) -> str:
    if isinstance(value, TensorArray):
        return f"an array of length {len(value)}"
    rows = rows_of(value)
    text = f"{name_of(rows.dtype)}{list(rows.shape)}"
    lengths = [level.lengths for level in levels_of(value)]
    if not lengths:
        return text
    shown = [", ".join([*map(str, n[:8].tolist()), *["..."] * (len(n) > 8)]) for n in lengths]
    return f"{text} with lengths [[{'], ['.join(shown)}]]"
