"""Moving tokens between the flat layout and a padded tensor.

`levels` holds the offsets of each ragged level, outermost first. Both directions index the real
tokens alone, so padding is never read and takes no gradient.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from unpadded.errors import SequenceError
from unpadded.ragged import traced
from unpadded.ragged.flat import Flat, as_flat
from unpadded.ragged.offsets import IndexArray
from unpadded.ragged.rows import indexable

Side: TypeAlias = Literal["left", "right"]


def pad(
    tokens: Tensor,
    levels: list[IndexArray],
    padding_value: float,
    batch_first: bool,
    total_length: int | None,
    side: Side,
) -> Tensor:
    """Pads every ragged axis to its longest sequence, or the outermost to `total_length`."""
    check_padding_value(padding_value, tokens.dtype)
    sizes = [len(levels[0]) - 1, *(int(np.diff(offsets).max(initial=0)) for offsets in levels)]
    if total_length is not None:
        if total_length < sizes[1]:
            raise SequenceError(
                f"total_length is {total_length}, but the longest sequence has {sizes[1]} steps."
            )
        sizes[1] = total_length
    where = _coordinates(levels, sizes, side, tokens.device)
    if not batch_first:
        sizes[:2], where[:2] = sizes[1::-1], where[1::-1]
    padded = tokens.new_full((*sizes, *tokens.shape[1:]), padding_value)
    indexable(padded)[tuple(where)] = indexable(tokens)
    return padded


def pad_in_graph(
    tokens: Tensor,
    levels: Sequence[Tensor],
    padding_value: float,
    batch_first: bool,
    total_length: int | None,
    side: Side,
) -> Tensor:
    check_padding_value(padding_value, tokens.dtype)
    for at, offsets in reversed([*enumerate(levels)]):
        tokens = traced.pad(tokens, offsets, padding_value, None if at else total_length, side)
    return tokens if batch_first else tokens.transpose(0, 1).contiguous()


def unpad(padded: Tensor, levels: list[IndexArray], batch_first: bool, side: Side) -> Tensor:
    """The real tokens of `padded`, one sequence after another."""
    padded = batch_major(padded, len(levels), batch_first)
    sizes = list(padded.shape[: len(levels) + 1])
    check_count(len(levels[0]) - 1, sizes[0], sizes[1], batch_first)
    for offsets, steps in zip(levels, sizes[1:], strict=True):
        check_longest(np.diff(offsets), steps)
    return padded[tuple(_coordinates(levels, sizes, side, padded.device))]


def unpad_in_graph(padded: Tensor, lengths: Any, batch_first: bool, side: Side) -> Flat:
    """For several levels, `lengths` is a `Flat`."""
    counts = as_flat(lengths)
    padded = batch_major(padded, counts.depth + 1, batch_first)
    if lengths is None:
        return Flat(padded.flatten(0, 1), (traced.equal_offsets(*padded.shape[:2]),))
    levels = []
    for each in (*map(traced.lengths_of, counts.levels), traced.read(counts.tokens, "lengths")):
        padded, offsets = traced.unpad(padded, each, side)
        levels.append(offsets)
    return Flat(padded, tuple(levels))


def batch_major(padded: Tensor, depth: int, batch_first: bool) -> Tensor:
    """`padded` as `[batch, steps, ...]`, checked to have an axis for each of `depth` levels."""
    if not isinstance(padded, Tensor):
        raise TypeError(f"padded must be a tensor, not {type(padded).__name__}.")
    if padded.dim() <= depth:
        raise SequenceError(
            f"padded has shape {list(padded.shape)}, but needs at least {depth + 1} axes: "
            "the batch, and the steps of each level."
        )
    return padded if batch_first else padded.transpose(0, 1)


def check_side(side: str) -> None:
    if side not in ("left", "right"):
        raise SequenceError(f"Expected padding_side to be one of left or right, but got {side}.")


def check_count(count: int, batch: int, steps: int, batch_first: bool) -> None:
    """Raises unless there is one length for each sequence. Callers match on torch's wording."""
    if count != batch:
        hint = f" Did you mean batch_first={not batch_first}?" if count == steps else ""
        raise SequenceError(
            f"Expected `len(lengths)` to be equal to batch_size, but got {count} "
            f"(batch_size={batch}): {count} lengths for a padded batch of {batch} sequences.{hint}"
        )


def check_longest(lengths: IndexArray, steps: int) -> None:
    if len(lengths) and lengths[lengths.argmax()] > steps:
        raise SequenceError(
            f"Sequence {lengths.argmax()} has length {lengths.max()}, "
            f"but the padded tensor has only {steps} steps."
        )


def check_padding_value(value: float, dtype: torch.dtype) -> None:
    """Refuses a value that torch would truncate or wrap, turning padding into a plausible token."""
    if dtype.is_floating_point or dtype.is_complex:
        return
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not (low <= value <= high and value == int(value)):
        raise SequenceError(f"padding_value {value} cannot be stored exactly as {dtype}.")


def _coordinates(
    levels: list[IndexArray], sizes: list[int], side: Side, device: torch.device
) -> list[Tensor]:
    """For each leading axis of a padded tensor of `sizes`, every token's index along it."""
    axes = [np.arange(sizes[0])]
    for offsets, size in zip(levels, sizes[1:], strict=True):
        lengths = np.diff(offsets)
        origins = offsets[:-1] if side == "right" else offsets[1:] - size
        steps = np.arange(offsets[-1]) - origins.repeat(lengths)
        axes = [*(axis.repeat(lengths) for axis in axes), steps]
    return [torch.from_numpy(axis).to(device) for axis in axes]
