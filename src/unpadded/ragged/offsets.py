"""Reading and checking lengths and offsets.

This runs on every call of a scan. So it uses NumPy, since a small torch op costs several times as
much, and passes a few valid numbers without even that.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded._torch import is_functional
from unpadded._tracing import check_readable
from unpadded.ragged.columns import cells_of, first_missing, plain

IndexArray: TypeAlias = NDArray[np.int64]
Integers: TypeAlias = Sequence[int] | Tensor | NDArray[np.integer[Any]]

_INT64_MAX = 2**63 - 1
FEW = 64  # Python checks so many integers in less time than it takes to call NumPy


def read_integers(given: Integers, name: str) -> IndexArray:
    """A fresh 1-D int64 array of `given`. Nothing is rounded, wrapped or cast from bool."""
    if isinstance(given, (list, tuple, range)):
        return _read_items(given, name)
    if isinstance(given, Tensor):
        return _read_tensor(given, name)
    if isinstance(given, np.ma.MaskedArray) and given.ndim == 1:
        return _read_items(given.tolist(), name)
    if isinstance(given, np.ndarray) and (given.dtype.kind != "O" or given.ndim != 1):
        return _read_array(given, name)
    if (cells := cells_of(given)) is not given:
        return read_integers(cells, name)
    raise TypeError(
        f"{name} must be a list, tensor, array or column of integers, not {type(given).__name__}."
    )


def offsets_tensor(lengths: Integers, total: int) -> Tensor:
    """The offsets of a caller's `lengths`, which must sum to `total`."""
    if type(lengths) is list and len(lengths) <= FEW and set(map(type, lengths)) == {int}:
        sums = list(accumulate(lengths, initial=0))
        if sums[-1] == total and sums == sorted(sums):
            return torch.from_numpy(np.array(sums, np.int64))
    offsets = offsets_from_lengths(read_integers(lengths, "lengths"))
    if offsets[-1] != total:
        raise ValueError(f"lengths must sum to len(values), {total}, but sum to {offsets[-1]}.")
    return torch.from_numpy(offsets)


def offsets_from_lengths(lengths: IndexArray) -> IndexArray:
    """Where each sequence starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    # One test finds both faults: a sum that overflows wraps to a negative number.
    if _decreases(offsets):
        if lengths.min() >= 0:
            raise ValueError(f"lengths sum to {sum(lengths.tolist())}, which overflows int64.")
        at = np.argmax(lengths < 0)
        raise ValueError(f"lengths[{at}] is {lengths[at]}. A length cannot be negative.")
    return offsets


def equal_offsets(sequences: int, steps: int) -> IndexArray:
    """Those of so many sequences of one length."""
    return np.arange(sequences + 1, dtype=np.int64) * steps


def spans(starts: IndexArray | int, lengths: IndexArray, stride: int = 1) -> IndexArray:
    """For each start in turn, its length of indices: `start, start + stride, ...`."""
    before = np.cumsum(lengths) - lengths
    indices: IndexArray = (starts - before * stride).repeat(lengths)
    indices += np.arange(len(indices)) * stride
    return indices


def path_of(item: int, levels: Sequence[IndexArray], first_row: int = 0) -> str:
    """How a caller would spell an item of the level below `levels`: `[2][0]`."""
    path = ""
    for offsets in reversed(levels):
        parent = int(np.searchsorted(offsets, item, side="right")) - 1
        item, path = parent, f"[{item - offsets[parent]}]{path}"
    return f"[{first_row + item}]{path}"


def check_offsets(offsets: IndexArray, total: int) -> None:
    """Raises unless `offsets` cuts `total` items into consecutive sequences."""
    if len(offsets) == 0:
        raise ValueError("offsets is empty. It starts with 0, so an empty batch has offsets [0].")
    if offsets[0] != 0:
        raise ValueError(f"offsets must start at 0, but offsets[0] is {offsets[0]}.")
    if _decreases(offsets):
        at = np.argmax(offsets[1:] < offsets[:-1])
        raise ValueError(
            f"offsets must never decrease, but offsets[{at}] is {offsets[at]} "
            f"and offsets[{at + 1}] is {offsets[at + 1]}."
        )
    if offsets[-1] != total:
        raise ValueError(f"offsets must end at len(values), {total}, but end at {offsets[-1]}.")


def checked_copy(offsets: Tensor, total: int) -> IndexArray:
    """`check_offsets` on a private copy of an int64 tensor on the CPU."""
    if type(offsets) is Tensor and offsets.numel() <= FEW and not is_functional(offsets):
        items = offsets.tolist()
        if items and items[0] == 0 and items[-1] == total and items == sorted(items):
            return np.array(items, np.int64)
    copy = copy_to_numpy(offsets)
    check_offsets(copy, total)
    return copy


def copy_to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy of a tensor of integers or booleans on the CPU."""
    check_readable(tensor)
    if is_functional(tensor):  # whose array would have no memory behind it
        return np.array([item.item() for item in tensor.flatten()], np.int64).reshape(tensor.shape)
    try:
        return tensor.numpy().copy()
    except RuntimeError:
        # Inside a torch.func transform a tensor has no storage to share, but can still be listed.
        return np.array(tensor.tolist(), np.int64)


def _decreases(offsets: IndexArray) -> bool:
    return bool(np.count_nonzero(offsets[1:] < offsets[:-1]))


def _read_items(items: Sequence[Any], name: str) -> IndexArray:
    if set(map(type, items)) != {int}:
        if (missing := first_missing(items)) is not None:
            raise TypeError(f"{name}[{missing}] is missing, but must be an integer.")
        items = [_read_item(item, f"{name}[{at}]") for at, item in enumerate(items)]
    try:
        return np.fromiter(items, np.int64, len(items))
    except OverflowError:
        at = max(range(len(items)), key=lambda index: abs(items[index]))
        raise ValueError(f"{name}[{at}] is {items[at]}, which overflows int64.") from None


def _read_item(item: object, name: str) -> int:
    item = item if isinstance(item, (int, Tensor, np.generic)) else plain(item)
    if isinstance(item, (Tensor, np.ndarray, np.generic)) and item.ndim == 0:
        item = item.item()
    if isinstance(item, bool) or not isinstance(item, int):
        raise TypeError(f"{name} must be an integer, but is the {type(item).__name__} {item!r}.")
    return item


def check_integers(tensor: Tensor, name: str) -> None:
    _check_one_axis(tensor.shape, name)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise _not_integers(name, tensor.dtype)


def _read_tensor(tensor: Tensor, name: str) -> IndexArray:
    if tensor.shape == (0,):  # torch.tensor([]) is float32, through no choice of the caller's
        return np.zeros(0, np.int64)
    check_integers(tensor, name)
    return _read_array(copy_to_numpy(tensor.cpu()), name)


def _read_array(given: NDArray[Any], name: str) -> IndexArray:
    _check_one_axis(given.shape, name)
    if len(given) == 0:
        return np.zeros(0, np.int64)
    if given.dtype.kind not in "iu":
        raise _not_integers(name, given.dtype)
    if given.dtype.kind == "u" and int(given.max()) > _INT64_MAX:
        raise ValueError(f"{name}[{given.argmax()}] is {given.max()}, which overflows int64.")
    return np.array(given, np.int64)


def _check_one_axis(shape: Sequence[int], name: str) -> None:
    if len(shape) != 1:
        raise ValueError(f"{name} must have one axis, but has shape {list(shape)}.")


def _not_integers(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} must hold integers, but has dtype {dtype}.")
