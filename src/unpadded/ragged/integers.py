"""Questions about arrays of sizes and indices, which the pack utilities ask on every call.

Between two torch ops NumPy's code is out of the CPU's caches, and its cheapest reduction takes
several microseconds. So short arrays are answered from Python lists, and `x[x.argmax()]` stands
for the slower `x.max()`.
"""

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import is_functional
from unpadded._tracing import check_readable
from unpadded.errors import SequenceError
from unpadded.ragged.offsets import FEW, IndexArray, Integers, read_integers


def view_integers(given: Integers, name: str) -> IndexArray:
    """`read_integers` without its copy, where `given` is an int64 tensor on the CPU already."""
    if not isinstance(given, Tensor) or is_functional(given):
        return read_integers(given, name)
    check_readable(given)
    if given.dtype is torch.int64 and given.ndim == 1:
        try:
            return (given if given.is_cpu else given.cpu()).numpy()
        except RuntimeError:  # a tensor inside a torch.func transform has no storage to view
            pass
    return read_integers(given, name)


def total(values: IndexArray) -> int:
    return int(sum(values.tolist()) if len(values) <= FEW else np.add.reduce(values))


def first_rise(values: IndexArray) -> int:
    """The first index whose value exceeds the one before, or 0 if there is none."""
    if len(values) <= FEW and (listed := values.tolist()) == sorted(listed, reverse=True):
        return 0
    rises = values[1:] > values[:-1]
    at = int(rises.argmax())
    return at + 1 if rises[at] else 0


def count_distinct(descending: IndexArray) -> int:
    if len(descending) <= FEW or descending[0] == descending[-1]:
        return len(set(descending[:FEW].tolist()))
    return 1 + int(np.count_nonzero(descending[1:] != descending[:-1]))


def are_inverses(first: IndexArray, second: IndexArray) -> bool:
    """Whether both are permutations, and each undoes the other."""
    count = len(first)
    if len(second) != count or not _are_indices(second):
        return False
    if count <= FEW:
        return list(map(first.tolist().__getitem__, second.tolist())) == list(range(count))
    return first.take(second).tobytes() == np.arange(count, dtype=np.int64).tobytes()


def invert(permutation: IndexArray, name: str) -> IndexArray:
    """The inverse of a permutation, which is checked to be one."""
    count = len(permutation)
    inverse = np.full(count, -1, np.int64)
    if _are_indices(permutation):
        inverse[permutation] = np.arange(count)
        if count == 0 or inverse[inverse.argmin()] >= 0:
            return inverse
    missing = np.setdiff1d(np.arange(count), permutation)[0]
    raise SequenceError(
        f"{name} must hold each of 0 to {count - 1} exactly once, but {missing} is missing."
    )


def _are_indices(values: IndexArray) -> bool:
    """Whether every value lies in `range(len(values))`."""
    count = len(values)
    if count <= FEW:
        return set(values.tolist()).issubset(range(count))
    return bool(values[values.argmin()] >= 0 and values[values.argmax()] < count)
