"""Running a ragged batch through torch's own layer, which on CUDA is cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unpadded.ragged import Ragged, checked_offsets, packing

TorchForward = Callable[[Any, Any], tuple[Any, Any]]


def run_fused(
    forward: TorchForward, xs: Ragged, states: Sequence[Tensor], batch_first: bool
) -> tuple[Tensor, list[Tensor]]:
    """The flat output tokens and the last states of a batch that has at least one token."""
    lengths = np.diff(checked_offsets(xs))
    if lengths.all():
        return _run_occupied(forward, xs.flat_values, lengths, states, batch_first)
    # A pack cannot hold an empty sequence, so those go around it and keep their first state.
    rows = torch.from_numpy(np.flatnonzero(lengths)).to(xs.device)
    firsts = [state.index_select(1, rows) for state in states]
    ys, finals = _run_occupied(forward, xs.flat_values, lengths[lengths > 0], firsts, batch_first)
    pairs = zip(states, finals, strict=True)
    return ys, [state.to(final.dtype).index_copy(1, rows, final) for state, final in pairs]


def _run_occupied(
    forward: TorchForward,
    tokens: Tensor,
    lengths: NDArray[np.int64],
    states: Sequence[Tensor],
    batch_first: bool,
) -> tuple[Tensor, list[Tensor]]:
    is_pair = len(states) == 2
    # cuDNN refuses a state that is not contiguous.
    hx = tuple(state.contiguous() for state in states) if is_pair else states[0].contiguous()
    if are_equal(lengths):
        dense = tokens.unflatten(0, (len(lengths), -1))
        output, final = forward(dense if batch_first else dense.transpose(0, 1), hx)
        ys = (output if batch_first else output.transpose(0, 1)).flatten(0, 1)
    else:
        layout = packing.plan_layout(lengths, tokens.device, enforce_sorted=False)
        output, final = forward(layout.pack(tokens), hx)
        ys = layout.flatten(output.data)
    return ys, list(final) if is_pair else [final]


def are_equal(lengths: NDArray[np.int64]) -> bool:
    """If so they go unpacked: torch gives cuDNN's persistent kernel only dense input."""
    return bool((lengths == lengths[:1]).all())
