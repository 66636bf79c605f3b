"""Reading each kind of input that a layer takes, and giving its output the same form."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from unpadded._tracing import is_graphing
from unpadded.errors import SequenceError
from unpadded.ragged import Ragged, packing, traced
from unpadded.ragged.container import unchecked
from unpadded.ragged.offsets import Integers, equal_offsets, read_integers, spans
from unpadded.ragged.rnn_arguments import read_lengths

Input = TypeVar("Input", Tensor, PackedSequence, Ragged)
# The innermost level alone, the way from flat output tokens back to the form of the input, and
# whether that has a batch axis.
Sequences: TypeAlias = tuple[Ragged, Callable[[Tensor], Any], bool]


def stored_tensor(input: object) -> Tensor:
    """The tensor that has the input's dtype, device and features."""
    if isinstance(input, Ragged):
        return input.flat_values
    tensor = input.data if isinstance(input, PackedSequence) else input
    if not isinstance(tensor, Tensor):
        raise TypeError(
            "input must be a tensor, a PackedSequence or a Ragged, not "
            f"{type(tensor).__name__}. For a list of sequences, use Ragged.from_list."
        )
    return tensor


def read_input(
    input: Tensor | PackedSequence | Ragged, lengths: Integers | None, batch_first: bool
) -> Sequences:
    if isinstance(input, Tensor) and not input.is_nested:
        return _read_dense(input, lengths, batch_first)
    if lengths is not None:
        kind = "nested tensor" if isinstance(input, Tensor) else type(input).__name__
        raise TypeError(f"lengths= is for padded input, but a {kind} has its own. Leave it out.")
    if isinstance(input, Ragged):
        innermost = input
        while isinstance(innermost.values, Ragged):
            innermost = innermost.values
        return innermost, input.with_flat_values, True
    if isinstance(input, PackedSequence):
        layout = packing.read_layout(input)
        xs = unchecked(layout.flatten(input.data), torch.from_numpy(layout.offsets))
        return xs, layout.pack, True
    xs = Ragged.from_nested(input)
    return xs, partial(_like_jagged, input, xs), True


def check_width(tokens: Tensor, input_size: int) -> None:
    if tokens.shape[1:] != (input_size,):
        found = tokens.shape[1] if tokens.dim() == 2 else f"tokens of shape {[*tokens.shape[1:]]}"
        axes = f" The flat input must have 2 dimensions, got {tokens.dim()}." * (tokens.dim() != 2)
        raise SequenceError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, got {found}. "
            f"Each token must be one vector of input_size features.{axes}"
        )


def _read_dense(input: Tensor, lengths: Integers | None, batch_first: bool) -> Sequences:
    # Integers are token ids, which have no feature axis.
    unbatched_axes = 2 if input.is_floating_point() or input.is_complex() else 1
    if input.dim() < unbatched_axes:
        raise SequenceError(f"input has shape {list(input.shape)}, which has no axis of steps.")
    if input.dim() == unbatched_axes:
        if lengths is not None:
            raise SequenceError(
                f"lengths= needs a batch, but input of shape {list(input.shape)} is one sequence. "
                "Slice it to its length, or add a batch axis."
            )
        return _equal_lengths(input, 1, input.shape[0]), lambda ys: ys, False
    batch, steps = input.shape[:2] if batch_first else input.shape[1::-1]
    if lengths is None:
        tokens = (input if batch_first else input.transpose(0, 1)).flatten(0, 1)
        xs = _equal_lengths(tokens, batch, steps)
        return xs, partial(_like_dense, batch, steps, batch_first), True
    lengths = lengths if is_graphing() else read_lengths(lengths, input, batch_first)
    xs = Ragged.from_padded(input, lengths, batch_first=batch_first)

    def restore(ys: Tensor) -> Tensor:
        return xs.with_flat_values(ys).to_padded(batch_first=batch_first, total_length=steps)

    return xs, restore, True


def _equal_lengths(tokens: Tensor, batch: int, steps: int) -> Ragged:
    if is_graphing():
        return unchecked(tokens, traced.equal_offsets(batch, steps))
    return unchecked(tokens, torch.from_numpy(equal_offsets(batch, steps)))


def _like_dense(batch: int, steps: int, batch_first: bool, ys: Tensor) -> Tensor:
    output = ys.view(batch, steps, *ys.shape[1:])
    # Contiguous as torch's is, because callers `view` it.
    return output if batch_first else output.transpose(0, 1).contiguous()


def _like_jagged(nested: Any, xs: Ragged, ys: Tensor) -> Tensor:
    """torch adds two nested tensors only if they hold the very same offsets and lengths."""
    offsets, stored = nested.offsets(), len(nested.values())
    lengths = read_integers(xs.lengths, "lengths")
    if nested.lengths() is not None or stored != len(ys):
        rows = spans(read_integers(offsets, "offsets")[:-1], lengths)
        if np.bincount(rows).max(initial=0) > 1:
            raise SequenceError(
                "The sequences of this nested tensor overlap, so their outputs cannot share its "
                "offsets. Call contiguous() on it first."
            )
        places = torch.from_numpy(rows).to(ys.device)
        ys = ys.new_zeros(stored, *ys.shape[1:]).index_copy(0, places, ys)
    longest = int(lengths.max(initial=0))
    shortest = int(lengths.min(initial=longest))
    return torch.nested.nested_tensor_from_jagged(
        ys, offsets, nested.lengths(), min_seqlen=shortest, max_seqlen=longest
    )
