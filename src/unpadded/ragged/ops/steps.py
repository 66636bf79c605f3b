"""Selecting and reordering the steps of every sequence along one ragged axis."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unpadded._tracing import is_graphing
from unpadded.ragged.flat import Flat, as_flat, check_same_lengths
from unpadded.ragged.offsets import IndexArray, copy_to_numpy, offsets_from_lengths, spans
from unpadded.ragged.ops import in_graph
from unpadded.ragged.ops.axes import Function, refuse_batch_axis
from unpadded.ragged.rows import indexable, take_rows


def slice_steps(flat: Flat, axis: int, steps: slice) -> Flat:
    """Slices each sequence by its own length, as Python slices a list."""
    if steps.start is None and steps.stop is None and steps.step is None:
        return flat
    if axis == flat.depth and is_graphing():
        return in_graph.slice_steps(flat, steps.start, steps.stop, forward_stride(steps))
    lengths = flat.lengths(axis)
    longest = int(lengths.max(initial=0))

    def bound(given: Any) -> IndexArray:
        step = min(max(operator.index(given), -longest - 1), longest)
        return np.maximum(lengths + step, 0) if step < 0 else np.minimum(lengths, step)

    stride = min(forward_stride(steps), longest + 1)
    start = bound(0 if steps.start is None else steps.start)
    stop = lengths if steps.stop is None else bound(steps.stop)
    kept = np.maximum(stop - start + stride - 1, 0) // stride
    return _keep(flat, axis, spans(flat.offsets[axis - 1][:-1] + start, kept, stride), kept)


def forward_stride(given: slice) -> int:
    stride = 1 if given.step is None else operator.index(given.step)
    if stride < 1:
        raise ValueError(
            f"A slice must have a positive stride, not {stride}. To reverse the steps, use "
            "r.flip(1); to reorder the batch, an index tensor."
        )
    return stride


def pick_step(flat: Flat, axis: int, step: int | IndexArray) -> Flat:
    """One step of each sequence, without `axis`. An array gives each sequence its own."""
    if axis == flat.depth and isinstance(step, int) and is_graphing():
        return in_graph.pick_step(flat, step)
    items = _locate(flat, axis, np.reshape(step, (-1, 1)))
    return flat.below(axis).take(items).under(*flat.levels[: axis - 1])


def pick_steps(flat: Flat, axis: int, steps: IndexArray) -> Flat:
    """The same steps of each sequence."""
    kept = np.full(flat.count(axis - 1), len(steps))
    return _keep(flat, axis, _locate(flat, axis, steps[None]), kept)


def mask_steps(flat: Flat, mask: Flat) -> Flat:
    """The steps at which a ragged `mask` is true."""
    if mask.tokens.dtype != torch.bool or mask.features or mask.depth > flat.depth:
        raise TypeError(
            f"A Ragged index must be a bool mask of the steps of {flat.shape}, with no feature "
            f"axis, but is {mask.tokens.dtype} of shape {mask.shape}. For a ragged list of "
            "steps, use r.gather(1, index); to overwrite numbers, r.masked_fill(mask, value)."
        )
    check_same_lengths(flat, mask, mask.depth)
    items = np.flatnonzero(copy_to_numpy(mask.tokens.cpu()))
    return _keep(flat, mask.depth, items, np.diff(np.searchsorted(items, mask.offsets[-1])))


def end(flat: Flat, step: int, level: int, default: float | Tensor | None) -> Flat:
    """Step 0 or -1 of each sequence of a level, and `default` for an empty one."""
    axis = _level_axis(flat, level)
    if axis == flat.depth and is_graphing():
        return in_graph.pick_step(flat, step, default)
    filled = flat.lengths(axis) > 0
    if default is not None and axis != flat.depth:
        raise ValueError("default stands in for a token, so it needs the innermost level.")
    if default is None:
        if not filled.all():
            raise IndexError(
                f"Sequence {flat.path(axis - 1, int(filled.argmin()))} is empty, so it has no "
                f"{'last' if step else 'first'} step. Choose a value for it with default=, or "
                "leave it out, as in r[r.lengths > 0]."
            )
        return pick_step(flat, axis, step)
    offsets, tokens = flat.offsets[-1], flat.tokens
    found = take_rows(tokens, (offsets[1:] - 1 if step else offsets[:-1])[filled])
    rows = torch.as_tensor(default, dtype=tokens.dtype, device=tokens.device)
    rows = rows.expand(len(filled), *flat.features).clone()
    indexable(rows)[flat.on_device(np.flatnonzero(filled))] = indexable(found)
    return Flat(rows, flat.levels[:-1])


def chunks(flat: Flat, steps: int, level: int) -> list[Flat]:
    if operator.index(steps) < 1:
        raise ValueError(f"A chunk must have at least one step, but steps is {steps}.")
    axis = _level_axis(flat, level)
    starts = range(0, flat.lengths(axis).max(initial=0), steps)
    # Separate slices share no graph, so each chunk can have a backward pass of its own.
    return [slice_steps(flat, axis, slice(start, start + steps)) for start in starts]


def flip(func: Function, input: Flat, *given: Any, dims: int | Sequence[int] = ()) -> Flat:
    axes = input.axes(given[0] if len(given) == 1 else given or dims)
    refuse_batch_axis(axes)
    features = [axis - input.depth for axis in axes if axis > input.depth]
    flat = input.with_tokens(func(input.tokens, features)) if features else input
    for axis in axes:
        if axis <= flat.depth:
            backwards = spans(flat.offsets[axis - 1][1:] - 1, flat.lengths(axis), -1)
            flat = flat.below(axis).take(backwards).under(*flat.levels[:axis])
    return flat


def gather(func: Function, input: Flat | Tensor, dim: int, index: Flat | Tensor) -> Flat:
    """Along features, or along the innermost ragged axis, where `index` has its own lengths."""
    source, chosen = as_flat(input), as_flat(index)
    depth, axis = max(source.depth, chosen.depth), source.axis(dim)
    refuse_batch_axis([axis])
    shared = depth if axis > depth else depth - 1
    if axis < depth or source.ndim != chosen.ndim or min(source.depth, chosen.depth) < shared:
        raise TypeError(
            f"An index of shape {chosen.shape} cannot gather along dim {dim} of {source.shape}. It "
            "needs as many axes and the same ragged axes before dim, which cannot be an outer one."
        )
    check_same_lengths(source, chosen, shared)
    if axis > depth:
        return source.with_tokens(func(source.tokens, axis - depth, chosen.tokens))
    source, picks = source.deepened(depth), chosen.deepened(depth)
    owners = picks.owners(depth - 1).reshape(-1, *[1] * len(picks.features))
    lengths = picks.on_device(source.lengths(depth)[owners])
    outside = (picks.tokens < 0) | (picks.tokens >= lengths)
    if not outside.is_meta and outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        raise _out_of_range(source, depth, int(owners[at[0]].item()), int(picks.tokens[at]))
    starts = picks.on_device(source.offsets[-1][owners])
    found = func(source.tokens, 0, picks.tokens + starts)
    return chosen.with_tokens(found.view(chosen.tokens.shape))


def _keep(flat: Flat, axis: int, items: IndexArray, lengths: IndexArray) -> Flat:
    return (
        flat.below(axis).take(items).under(*flat.levels[: axis - 1], offsets_from_lengths(lengths))
    )


def _locate(flat: Flat, axis: int, steps: IndexArray) -> IndexArray:
    """The items of `axis` at `[sequences or 1, count]` steps, which may count from the end."""
    lengths = flat.lengths(axis)[:, None]
    outside = (steps >= lengths) | (steps < -lengths)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        raise _out_of_range(flat, axis, row, np.broadcast_to(steps, outside.shape)[row, column])
    starts = flat.offsets[axis - 1][:-1, None]
    items: IndexArray = starts + np.where(steps < 0, steps + lengths, steps)
    return items.ravel()


def _out_of_range(flat: Flat, axis: int, sequence: int, step: int) -> IndexError:
    return IndexError(
        f"Step {step} is out of range for sequence {flat.path(axis - 1, sequence)}, which has "
        f"length {flat.lengths(axis)[sequence]}. A slice, as in r[:, 2:3], takes what there is."
    )


def _level_axis(flat: Flat, level: int) -> int:
    if not -flat.depth <= level < flat.depth:
        raise IndexError(f"level {level} is out of range for a Ragged of depth {flat.depth}.")
    return level % flat.depth + 1
