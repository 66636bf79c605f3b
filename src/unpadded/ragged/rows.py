"""Indexing the rows of a tensor of any dtype."""

import torch
from torch import Tensor

from unpadded.ragged.offsets import IndexArray

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def indexable(tensor: Tensor) -> Tensor:
    """`tensor`, or a signed view of it: token ids are often uint16, which torch cannot index."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def take_rows(tensor: Tensor, rows: IndexArray | Tensor) -> Tensor:
    """`tensor[rows]`, by the kernel that is fastest forward and backward."""
    index = rows if isinstance(rows, Tensor) else torch.from_numpy(rows)
    taken = indexable(tensor).index_select(0, index.to(tensor.device))
    return taken.view(tensor.dtype) if tensor.dtype in _SIGNED else taken
