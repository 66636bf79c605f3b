"""A state or a y that lies along a ragged static, such as attention's weights and their coverage.

A loop's states and results are of a fixed size. So between steps such a value is kept padded to a
*capacity*, while the step itself works on the real positions alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unpadded.backends.batch import IndexArray, owners_of
from unpadded.compiler.refusal import Refusal
from unpadded.ragged import Ragged, checked_offsets

MOST_PADDED = 4096  # numbers in a row, since each position passes over all of them
_LEAST_CAPACITY = 32


class NeedsPadding(Refusal):
    """The step has such a value, and was looked up without a `Padding`."""


class Padding(NamedTuple):
    state_axes: tuple[int, ...]  # the ragged axis of each state, or 0
    capacities: tuple[int, ...]  # of each ragged axis, from the first

    @staticmethod
    def of(states: Sequence[object], statics: Sequence[object]) -> Padding | None:
        """`None` if a ragged state lies along no static. Capacities double, so few are compiled."""
        cuts = [checked_offsets(static) for static in statics if isinstance(static, Ragged)]
        distinct = {offsets.tobytes(): offsets for offsets in cuts}
        axes, state_axes = [*distinct], []
        for state in states:
            key = isinstance(state, Ragged) and checked_offsets(state).tobytes()
            if isinstance(state, Ragged) and (key not in distinct or state.depth > 1):
                return None
            state_axes.append(axes.index(key) + 1 if key else 0)
        longest = (int(np.diff(each).max(initial=_LEAST_CAPACITY)) for each in distinct.values())
        return Padding(tuple(state_axes), tuple(1 << (n - 1).bit_length() for n in longest))

    def capacity(self, axis: int, features: Sequence[int] = ()) -> int:
        capacity = self.capacities[axis - 1]
        if (size := capacity * math.prod(features)) > MOST_PADDED:
            action = (
                f"has a state or a y along a ragged static that takes {size:,} numbers a row once "
                f"it is padded, where the limit is {MOST_PADDED:,}"
            )
            raise Refusal(action, "Reduce it along its steps")
        return capacity


def padded(leaf: Ragged, capacity: int) -> Tensor:
    """`[rows, capacity, ...]`."""
    tokens = leaf.flat_values
    rows = tokens.new_zeros(len(leaf) * capacity, *tokens.shape[1:])
    places = _places(checked_offsets(leaf), capacity, tokens.device)
    return torch.unflatten(rows.index_copy(0, places, tokens), 0, (len(leaf), capacity))


def unpadded(rows: Tensor, lengths: IndexArray) -> Ragged:
    offsets = np.concatenate([[0], lengths.cumsum()])
    places = _places(offsets, rows.shape[1], rows.device)
    return Ragged.from_offsets(rows.flatten(0, 1).index_select(0, places), offsets)


def _places(offsets: IndexArray, capacity: int, device: torch.device) -> Tensor:
    owners = owners_of(offsets)
    return torch.from_numpy(owners * capacity + np.arange(len(owners)) - offsets[owners]).to(device)
