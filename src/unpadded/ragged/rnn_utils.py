"""The utilities of `torch.nn.utils.rnn`: the same results, with every argument checked.

Tokens can move in two ways. One index over the real tokens, as in a `Ragged`, suits many
sequences, wide tokens and any backward pass. torch's kernels copy whole blocks, which no index
beats on small batches or on a few long, narrow sequences. `_index_pays` chooses from the sizes.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from math import prod
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from unpadded.errors import SequenceError
from unpadded.ragged.integers import count_distinct, invert, total, view_integers
from unpadded.ragged.offsets import IndexArray, Integers, offsets_from_lengths
from unpadded.ragged.packing import PackedLayout, check_packable, plan_layout, read_layout
from unpadded.ragged.padding import Side, check_side, pad
from unpadded.ragged.rnn_arguments import read_lengths, read_padding_value, read_sequences
from unpadded.ragged.rows import indexable, take_rows

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]

# torch's functions as they are now, since a program may go on to put these in their place.
_ORIGINALS = {name: getattr(rnn, name) for name in __all__}
_pad_blocks, _pack_blocks = rnn.pad_sequence, rnn.pack_padded_sequence
_pad_packed_blocks = rnn.pad_packed_sequence

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _traceable(utility: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps tracers out of a utility, since it reads its lengths as NumPy values.

    `torch.jit.trace` would record them as constants, so it gets torch's own utility.
    """
    original = _ORIGINALS[utility.__name__]
    is_tracing = cast(Any, torch.jit).is_tracing  # public, but missing from torch.jit.__all__

    @wraps(utility)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        chosen = original if is_tracing() else utility
        if torch.compiler.is_compiling():  # not as a decorator, which would import the compiler
            chosen = torch.compiler.disable(utility)
        return chosen(*args, **kwargs)

    return call


@_traceable
def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Pads sequences of shape `[steps, ...]` into one `[steps, batch, ...]` tensor.

    >>> pad_sequence([torch.tensor([1, 2]), torch.tensor([3])], batch_first=True).tolist()
    [[1, 2], [3, 0]]
    """
    check_side(padding_side)
    sequences, lengths = read_sequences(sequences)
    first, batch, tokens = sequences[0], len(lengths), sum(lengths)
    value = read_padding_value(padding_value, first.dtype)
    calls, rows = _padding_work(batch, batch * max(lengths), _trains(first))
    rows -= 8 * tokens  # concatenating and then scattering costs about eight plain copies
    if _beyond_double(value) or _index_pays(tokens, _row_bytes(first, 1), calls, rows):
        offsets = offsets_from_lengths(np.array(lengths, np.int64))
        side = cast(Side, padding_side)
        return pad(_concatenate(sequences), [offsets], value, batch_first, None, side).contiguous()
    return _pad_blocks(list(sequences), batch_first, value, padding_side)


@_traceable
def unpad_sequence(
    padded_sequences: Tensor, lengths: Integers, batch_first: bool = False
) -> list[Tensor]:
    """A copy of each sequence of a padded tensor, without its padding.

    >>> unpad_sequence(torch.tensor([[1, 2], [3, 0]]), [2, 1], batch_first=True)
    [tensor([1, 2]), tensor([3])]
    """
    checked = read_lengths(lengths, padded_sequences, batch_first)
    if checked.min(initial=0) < 0:
        at = checked.argmin()
        raise SequenceError(f"lengths[{at}] is {checked[at]}. A length cannot be negative.")
    sequences = padded_sequences.unbind(0 if batch_first else 1)
    return [
        sequence[:length].clone(memory_format=torch.contiguous_format)
        for sequence, length in zip(sequences, checked.tolist(), strict=True)
    ]


@_traceable
def pack_sequence(sequences: Iterable[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs sequences of shape `[steps, ...]`, in memory that follows the real tokens.

    >>> pack_sequence([torch.tensor([1, 2]), torch.tensor([3])]).data
    tensor([1, 3, 2])
    """
    sequences, counts = read_sequences(sequences)
    lengths = np.array(counts, np.int64)
    first, steps = sequences[0], max(counts)
    if steps:  # or there is nothing to pack, which torch has other words for
        check_packable(lengths, enforce_sorted)
    _check_not_empty(first)
    cells = len(counts) * steps
    calls, rows = _padding_work(len(counts), cells, _trains(first))
    calls += steps if _trains(first) else 0  # torch's backward pass makes a call for each step
    if _index_pays(sum(counts), _row_bytes(first, 1), calls, rows + cells):
        return plan_layout(lengths, first.device, enforce_sorted).pack(_concatenate(sequences))
    padded = _pad_blocks(list(sequences))
    return _pack_blocks(padded, torch.from_numpy(lengths), False, enforce_sorted)


@_traceable
def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """A copy of each sequence of a pack, in the order that they had before packing.

    >>> unpack_sequence(pack_sequence([torch.tensor([1, 2]), torch.tensor([3])]))
    [tensor([1, 2]), tensor([3])]
    """
    layout = read_layout(packed_sequences)
    tokens = layout.flatten(packed_sequences.data)
    return list(cast(Any, torch.split_with_sizes_copy(tokens, layout.lengths.tolist())))


@_traceable
def pack_padded_sequence(
    input: Tensor, lengths: Integers, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs the real tokens of a `[steps, batch, ...]` tensor. `lengths` may be on any device.

    >>> pack_padded_sequence(torch.tensor([[1, 2], [3, 0]]), [2, 1], batch_first=True).data
    tensor([1, 3, 2])
    """
    _check_not_empty(input)
    checked = read_lengths(lengths, input, batch_first)
    check_packable(checked, enforce_sorted)
    batch, steps = len(checked), input.shape[1 if batch_first else 0]
    # torch copies the whole batch to sort it, and its backward pass makes a call for each step.
    calls = int(checked[checked.argmax()]) if _trains(input) else 0
    rows = 0 if enforce_sorted else batch * steps
    tokens = total(checked)
    if _index_pays(tokens, _row_bytes(input, 2), calls, rows) and input.is_contiguous():
        layout = plan_layout(checked, input.device, enforce_sorted)
        return layout.wrap(take_rows(input.flatten(0, 1), _cells(layout, steps, batch_first)))
    return _pack_blocks(input, torch.from_numpy(checked), batch_first, enforce_sorted)


@_traceable
def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A pack as a padded `[steps, batch, ...]` tensor, and the length of each sequence.

    >>> pad_packed_sequence(pack_sequence([torch.tensor([1, 2]), torch.tensor([3])]), True)
    (tensor([[1, 2],
            [3, 0]]), tensor([2, 1]))
    """
    layout, data = read_layout(sequence), sequence.data
    value = read_padding_value(padding_value, data.dtype)
    batch, longest, tokens = len(layout.order), len(layout.step_sizes), data.shape[0]
    steps = longest if total_length is None else total_length
    if steps < longest:
        raise SequenceError(
            "Expected total_length to be at least the length of the longest sequence in input, "
            f"but got total_length={total_length} and max sequence length being {longest}."
        )
    calls, rows = 0, 0
    if _trains(data):
        calls, rows = _padding_work(count_distinct(layout.step_sizes), batch * steps, trains=True)
    if sequence.unsorted_indices is not None:
        rows += 3 * batch * steps  # torch allocates, reads and writes a second tensor to unsort
    rows -= 4 * tokens  # scattering costs about four plain copies
    if _beyond_double(value) or _index_pays(tokens, _row_bytes(data, 1), calls, rows):
        padded = _pad_by_index(data, layout, steps, batch_first, value)
        return padded, torch.from_numpy(layout.lengths)
    return _pad_packed_blocks(sequence, batch_first, value, total_length)


@_traceable
def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The permutation that undoes this one, or `None` for `None`.

    >>> invert_permutation(torch.tensor([2, 0, 1]))
    tensor([1, 2, 0])
    """
    if permutation is None:
        return None
    inverse = invert(view_integers(permutation, "permutation"), "permutation")
    return torch.from_numpy(inverse).to(permutation.device)


def _concatenate(sequences: tuple[Tensor, ...]) -> Tensor:
    try:
        return torch.cat(sequences)
    except RuntimeError:  # torch's utilities copy to the first sequence's device; cat does not
        return torch.cat([sequence.to(sequences[0].device) for sequence in sequences])


def _pad_by_index(
    data: Tensor, layout: PackedLayout, steps: int, batch_first: bool, value: float
) -> Tensor:
    # torch's strides, which `view` depends on: batch-major only where it had to unsort.
    batch_major = batch_first and layout.unsorted_indices is not None
    batch = len(layout.order)
    padded = data.new_full((batch * steps, *data.shape[1:]), value)
    cells = torch.from_numpy(_cells(layout, steps, batch_major)).to(data.device)
    indexable(padded)[cells] = indexable(data)
    padded = padded.view(*((batch, steps) if batch_major else (steps, batch)), *data.shape[1:])
    return padded if batch_major == batch_first else padded.transpose(0, 1)


def _cells(layout: PackedLayout, steps: int, batch_first: bool) -> IndexArray:
    """Where each row of a pack lies in a padded tensor whose first two axes are flattened."""
    batch = len(layout.order)
    sequence_stride, step_stride = (steps, 1) if batch_first else (1, batch)
    return layout.locate(np.arange(batch) * sequence_stride, step_stride)


def _index_pays(tokens: int, row_bytes: int, calls: int, rows: int) -> bool:
    """Whether an index over `tokens` costs less than the kernel calls and row copies it saves.

    The constants are nanoseconds on one CPU core. `benchmarks/utilities.py` checks the outcome.
    """
    return 2000 * calls + rows * row_bytes / 10 > 100_000 + 20 * tokens


def _padding_work(block_count: int, cells: int, trains: bool) -> tuple[int, int]:
    """The calls and extra row copies that torch needs to write blocks into a padded tensor."""
    # Its backward pass copies the whole tensor once for each block.
    return (10 * block_count, block_count * cells) if trains else (block_count, 0)


def _row_bytes(tensor: Tensor, leading_axes: int) -> int:
    return prod(tensor.shape[leading_axes:]) * tensor.element_size()


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _beyond_double(value: float) -> bool:
    """torch's kernels take the padding value as a double, which rounds a large integer."""
    return abs(value) > 2**53 and isinstance(value, int)


def _check_not_empty(tensor: Tensor) -> None:
    if isinstance(tensor, Tensor) and tensor.numel() == 0:
        raise SequenceError(f"Cannot pack empty tensors, but got shape {list(tensor.shape)}.")
