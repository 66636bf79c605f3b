"""Reading a padded tensor by a mask of its real tokens."""

import numpy as np
import torch
from torch import Tensor

from unpadded._torch import assert_in_graph
from unpadded._tracing import is_graphing
from unpadded.ragged import traced
from unpadded.ragged.flat import Flat
from unpadded.ragged.offsets import copy_to_numpy, offsets_from_lengths
from unpadded.ragged.padding import batch_major


def unmask(padded: Tensor, mask: Tensor, batch_first: bool) -> Flat:
    """The tokens at which `mask` is true. Each axis of `mask` after the batch becomes a level."""
    mask = _as_bool(mask)
    padded_by_rows = batch_major(padded, mask.ndim - 1, batch_first)
    if padded.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"mask has shape {list(mask.shape)}, but padded has shape {list(padded.shape)}. "
            "The mask must have the padded tensor's leading axes, in the same order."
        )
    if mask.ndim == 2 and is_graphing():
        tokens, offsets = traced.unmask(padded_by_rows, mask if batch_first else mask.T)
        return Flat(tokens, (offsets,))
    real = copy_to_numpy((mask if batch_first else mask.transpose(0, 1)).cpu())
    where = tuple(torch.from_numpy(index).to(padded.device) for index in real.nonzero())
    flat = Flat(padded_by_rows[where])
    while real.ndim > 1:
        lengths = real.sum(-1, dtype=np.int64)
        # An inner sequence with no real token cannot be told from padding.
        real = lengths > 0
        flat = flat.under(offsets_from_lengths(lengths[real] if real.ndim > 1 else lengths))
    return flat


def _as_bool(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor or an array, not {type(mask).__name__}.")
    if mask.ndim < 2:
        raise ValueError(f"mask must have shape [batch, steps], but has shape {list(mask.shape)}.")
    # A float mask is often additive, with 0 at the real tokens: the opposite meaning.
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(f"mask has dtype {mask.dtype}. Give a bool mask, true at the real tokens.")
    fault = "mask holds integers other than 0 and 1. Compare it: `ids != padding`."
    if mask.dtype != torch.bool and is_graphing():
        assert_in_graph(((mask == 0) | (mask == 1)).all(), fault)
    elif mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError(fault)
    return mask.bool()
