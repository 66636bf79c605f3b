"""Moving tokens between the flat layout and a `PackedSequence`.

A pack ranks its sequences longest first, and stores step 0 of each, then step 1, and so on.
`batch_sizes` counts the rows of each step, and `sorted_indices` says which sequence has each rank.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from unpadded._cached import cached
from unpadded.errors import SequenceError
from unpadded.ragged.integers import are_inverses, first_rise, invert, total, view_integers
from unpadded.ragged.offsets import IndexArray, offsets_from_lengths
from unpadded.ragged.rows import take_rows


@dataclass(eq=False)
class PackedLayout:
    """Where every token lies in a pack. `read_layout` and `plan_layout` make one.

    >>> packed = pack(torch.tensor([7, 1, 2]), np.array([0, 1, 3]))
    >>> layout = read_layout(packed)
    >>> tokens = layout.flatten(packed.data)
    >>> tokens, layout.offsets
    (tensor([7, 1, 2]), array([0, 1, 3]))
    >>> layout.pack(tokens * 10).data
    tensor([10, 70, 20])
    """

    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None
    # The three above as checked arrays. Without index tensors, the last two count up from 0.
    step_sizes: IndexArray
    order: IndexArray
    ranks: IndexArray

    @cached
    def lengths(self) -> IndexArray:
        """The length of each sequence, in the caller's order."""
        return _count_above(self.step_sizes, self.ranks)

    @cached
    def offsets(self) -> IndexArray:
        """The offsets of the flat tokens, in the caller's order."""
        return offsets_from_lengths(self.lengths)

    def flatten(self, data: Tensor) -> Tensor:
        """The rows of a pack as flat tokens, one sequence after another."""
        rows = _positions_in_runs(self.lengths)
        rows = (self.step_sizes.cumsum() - self.step_sizes).take(rows)
        rows += self.ranks.repeat(self.lengths)
        return _take_all(data, rows)

    def pack(self, tokens: Tensor) -> PackedSequence:
        """Flat tokens, of any dtype and feature shape, as a pack with this layout's own tensors."""
        return self.wrap(_take_all(tokens, self.locate(self.offsets[:-1], 1)))

    def wrap(self, data: Tensor) -> PackedSequence:
        """A pack of rows that are in its order already."""
        return PackedSequence(data, self.batch_sizes, self.sorted_indices, self.unsorted_indices)

    def locate(self, starts: IndexArray, stride: int) -> IndexArray:
        """`starts[sequence] + step * stride`, for each row of the pack."""
        places = starts.take(self.order).take(_positions_in_runs(self.step_sizes))
        places += (np.arange(len(self.step_sizes)) * stride).repeat(self.step_sizes)
        return places


def pack(tokens: Tensor, offsets: IndexArray) -> PackedSequence:
    """What `pack_sequence(..., enforce_sorted=False)` gives for the sequences at `offsets`."""
    lengths = np.diff(offsets)
    check_packable(lengths, enforce_sorted=False)
    return plan_layout(lengths, tokens.device, enforce_sorted=False).pack(tokens)


def unpack(packed: PackedSequence) -> tuple[Tensor, IndexArray]:
    """The flat tokens of a pack and their offsets, in the caller's order."""
    layout = read_layout(packed)
    return layout.flatten(packed.data), layout.offsets


def check_packable(lengths: IndexArray, enforce_sorted: bool) -> None:
    """Raises, in torch's own key phrases, unless a pack can hold sequences of these lengths."""
    if len(lengths) == 0:
        raise SequenceError("Cannot pack empty tensors: the batch has no sequences.")
    if lengths[lengths.argmin()] <= 0:
        at = np.argmax(lengths <= 0)
        raise SequenceError(
            "Length of all samples has to be greater than 0, but found an element in 'lengths' "
            f"that is <= 0: sequence {at} has length {lengths[at]}. A PackedSequence cannot hold "
            "an empty sequence. Drop it, or use a Ragged."
        )
    if enforce_sorted and (at_rise := first_rise(lengths)):
        raise SequenceError(
            "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True, but "
            f"sequence {at_rise - 1} has length {lengths[at_rise - 1]} and sequence {at_rise} has "
            f"length {lengths[at_rise]}. You can pass `enforce_sorted=False` to pack them in any "
            "order."
        )


def plan_layout(lengths: IndexArray, device: torch.device, enforce_sorted: bool) -> PackedLayout:
    """The layout that torch gives to lengths which have passed `check_packable`."""
    order = ranks = np.arange(len(lengths))
    sorted_indices = unsorted_indices = None
    if not enforce_sorted:
        # torch's own sort, because it does not promise any particular order of ties.
        order = view_integers(torch.from_numpy(lengths).argsort(descending=True), "order")
        ranks[order] = ranks.copy()
        sorted_indices = torch.from_numpy(order).to(device)
        unsorted_indices = torch.from_numpy(ranks).to(device)
    sizes = len(lengths) - np.bincount(lengths)[:-1].cumsum()
    batch_sizes = torch.from_numpy(sizes)
    return PackedLayout(batch_sizes, sorted_indices, unsorted_indices, sizes, order, ranks)


def read_layout(packed: PackedSequence) -> PackedLayout:
    """The layout of a pack, after checking all that torch's constructor takes on trust."""
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"Expected a PackedSequence, not {type(packed).__name__}.")
    sizes = _read_batch_sizes(packed)
    order, ranks = _read_order(packed, int(sizes[0]))
    _, batch_sizes, sorted_indices, unsorted_indices = packed
    return PackedLayout(batch_sizes, sorted_indices, unsorted_indices, sizes, order, ranks)


def _read_batch_sizes(packed: PackedSequence) -> IndexArray:
    sizes = view_integers(packed.batch_sizes, "batch_sizes")
    if len(sizes) == 0:
        raise SequenceError(
            "batch_sizes is empty, but a PackedSequence has at least one step, so batch_sizes can "
            "not be empty."
        )
    if at := first_rise(sizes):
        raise SequenceError(
            f"batch_sizes must never increase, but batch_sizes[{at - 1}] is {sizes[at - 1]} and "
            f"batch_sizes[{at}] is {sizes[at]}. It counts the sequences still running at each "
            "step. To pack by lengths, use pack_sequence."
        )
    if sizes[-1] <= 0:
        raise SequenceError(f"batch_sizes must be positive, but the last one is {sizes[-1]}.")
    if not isinstance(packed.data, Tensor):
        raise TypeError(f"The data of a pack must be a tensor, not {type(packed.data).__name__}.")
    shape = packed.data.shape
    # The first size is the largest, and bounding it keeps the sum from wrapping around.
    if not shape or sizes[0] > shape[0] or total(sizes) != shape[0]:
        raise SequenceError(
            f"batch_sizes sum to {sum(sizes.tolist())}, but the pack's data has shape "
            f"{list(shape)}. It must have one row for each token."
        )
    return sizes


def _read_order(packed: PackedSequence, batch: int) -> tuple[IndexArray, IndexArray]:
    if packed.sorted_indices is None and packed.unsorted_indices is None:
        identity = np.arange(batch)
        return identity, identity
    if packed.sorted_indices is None or packed.unsorted_indices is None:
        raise SequenceError(
            "The pack has only one of sorted_indices and unsorted_indices. Give it both or neither."
        )
    order = view_integers(packed.sorted_indices, "sorted_indices")
    if len(order) != batch:
        raise SequenceError(
            f"sorted_indices has {len(order)} entries, but batch_sizes[0] says that the pack has "
            f"{batch} sequences."
        )
    ranks = view_integers(packed.unsorted_indices, "unsorted_indices")
    if not are_inverses(order, ranks):
        invert(order, "sorted_indices")  # the deeper fault, if there is one, is raised here
        raise SequenceError(
            "unsorted_indices is not the inverse of sorted_indices. "
            "Leave it out, and PackedSequence computes it."
        )
    return order, ranks


def _count_above(descending: IndexArray, limits: IndexArray) -> IndexArray:
    return len(descending) - descending[::-1].searchsorted(limits, side="right")


def _positions_in_runs(lengths: IndexArray) -> IndexArray:
    """`[0, 1, 2, 0, 1]` for lengths `[3, 2]`."""
    positions: IndexArray = (lengths - lengths.cumsum()).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


def _take_all(tensor: Tensor, rows: IndexArray) -> Tensor:
    if tensor.shape[:1] != rows.shape:
        raise SequenceError(
            f"This layout has {len(rows)} tokens, but was given shape {list(tensor.shape)}."
        )
    return take_rows(tensor, rows)
