"""`r[...]`."""

import operator
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from unpadded.ragged.arrays import from_array
from unpadded.ragged.flat import Flat
from unpadded.ragged.offsets import IndexArray, read_integers
from unpadded.ragged.ops.axes import Function
from unpadded.ragged.ops.layers import as_ids
from unpadded.ragged.ops.pointwise import call_aligned
from unpadded.ragged.ops.steps import (
    forward_stride,
    mask_steps,
    pick_step,
    pick_steps,
    slice_steps,
)


def getitem(func: Function, input: Flat | Tensor, index: Any) -> Flat:
    items = [_read(item) for item in (index if isinstance(index, tuple) else (index,))]
    if any(isinstance(item, Flat) for item in items):
        return _by_ragged(input, items)
    assert isinstance(input, Flat)
    flat, items, axis = input, _without_ellipsis(items, input), 0
    if _pairs_rows_with_steps(items):
        flat = pick_step(_rows(flat, items[0]), 1, read_integers(items[1], "index"))
        items, axis = items[2:], 1
    # torch pairs several index tensors up, and may move their axis in front of the batch.
    if sum(isinstance(item, Tensor) for item in [*items, *[input.tokens] * axis]) > 1:
        raise TypeError(
            "Several index tensors work only as r[rows, steps], with one step for each row. "
            "Index one axis at a time, or use gather."
        )
    while items and flat.depth and axis <= flat.depth:
        item = items.pop(0)
        if item is None:
            raise TypeError(
                f"None at dim {axis} would move a ragged axis of shape {flat.shape}. Add new axes "
                "among the features, as in r[:, :, None] or r[..., None]."
            )
        flat = _steps(flat, axis, item) if axis else _rows(flat, item)
        axis += not isinstance(item, int)
    if not items:
        return flat
    return flat.with_tokens(flat.tokens[(*[slice(None)] * (axis - flat.depth), *items)])


def _read(item: Any) -> Any:
    """An index as an int, a slice, `None`, `...`, a tensor with axes, or a `Flat`."""
    if item is None or item is Ellipsis or isinstance(item, (slice, Flat)):
        return item
    if isinstance(item, (list, range)):
        item = np.array(item) if len(item) else np.arange(0)
    if isinstance(item, (np.ndarray, np.generic)):
        item = from_array(np.asarray(item))
    if isinstance(item, Tensor):
        # torch reads uint8 as a mask, and every other integer as a position.
        if item.is_floating_point() or item.is_complex() or item.dtype == torch.uint8:
            raise TypeError(f"An index must hold int64 or bool, but has dtype {item.dtype}.")
        if item.ndim:
            return item
        item = item.item()
    if isinstance(item, bool) or not isinstance(item, SupportsIndex):
        raise TypeError(f"An index is an integer, a slice, a tensor or a mask, not {item!r}.")
    return operator.index(item)


def _without_ellipsis(items: list[Any], flat: Flat) -> list[Any]:
    used = sum(
        item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1
        for item in items
        if item is not None and item is not Ellipsis
    )
    gaps = [at for at, item in enumerate(items) if item is Ellipsis]
    if used > flat.ndim:
        raise IndexError(f"{used} indices are too many for shape {flat.shape}.")
    if len(gaps) > 1:
        raise IndexError("An index can hold only one ellipsis.")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * (flat.ndim - used)
    return items


def _pairs_rows_with_steps(items: list[Any]) -> bool:
    pair = [item for item in items[:2] if isinstance(item, Tensor) and item.dtype != torch.bool]
    return len(pair) == 2 and pair[0].shape == pair[1].shape


def _rows(flat: Flat, item: int | slice | Tensor) -> Flat:
    if isinstance(item, slice) and item == slice(None):  # without fixing a batch that is symbolic
        return flat
    batch = flat.count(0)
    if isinstance(item, slice):
        stride, (start, stop, _) = forward_stride(item), item.indices(batch)
        if stride > 1:
            return flat.take(np.arange(batch)[start:stop:stride])
        return flat if stop - start == batch else flat.narrow(start, max(start, stop))
    if isinstance(item, int):
        row = _checked_row(item, batch)
        return flat.narrow(row, row + 1).below(1)
    if item.dtype == torch.bool and item.shape[:1] != (batch,):
        raise IndexError(f"A mask of shape {list(item.shape)} does not fit a batch of {batch}.")
    rows = _positions(item)
    for row in (rows.min(), rows.max()) if len(rows) else ():
        _checked_row(int(row), batch)
    return flat.take(np.where(rows < 0, rows + batch, rows))


def _checked_row(row: int, batch: int) -> int:
    if not -batch <= row < batch:
        raise IndexError(f"Index {row} is out of range for a batch of {batch} sequences.")
    return row % batch


def _steps(flat: Flat, axis: int, item: int | slice | Tensor) -> Flat:
    if isinstance(item, slice):
        return slice_steps(flat, axis, item)
    if isinstance(item, int):
        return pick_step(flat, axis, item)
    if item.dtype == torch.bool:
        raise TypeError("A dense mask does not fit a ragged axis. Use a Ragged one: r[ids != 0].")
    return pick_steps(flat, axis, _positions(item))


def _positions(index: Tensor) -> IndexArray:
    if index.ndim != 1:
        raise TypeError(
            f"An index of the batch or the steps must have one axis, but has shape "
            f"{list(index.shape)}. For a padded mask, use r[Ragged.from_padded(mask, r.lengths)]."
        )
    return read_integers(index.nonzero()[:, 0] if index.dtype == torch.bool else index, "index")


def _by_ragged(input: Flat | Tensor, items: list[Any]) -> Flat:
    if isinstance(input, Flat):
        if len(items) > 1:
            raise TypeError("A ragged mask must be the only index. Use two: r[mask][:, 1:].")
        return mask_steps(input, items[0])
    if not all(isinstance(item, Flat) for item in items):
        raise TypeError("A tensor takes Ragged indices only by themselves: table[:, 0][ids].")
    if any(item.tokens.dtype in (torch.bool, torch.uint8) for item in items):
        raise TypeError("A ragged mask does not fit a dense tensor. Use Ragged.from_mask.")
    deepest, found = call_aligned(lambda *indices: input[indices], [*map(as_ids, items)], {})
    return deepest.with_tokens(found)
