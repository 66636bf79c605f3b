"""Reading NumPy arrays as tensors."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]


def from_array(array: Array) -> Tensor:
    """A tensor that shares the array's memory, or a copy where torch cannot."""
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"An array of dtype {array.dtype} cannot hold tokens. Use an array of numbers, or "
            "give Ragged.from_list a list with one such array for each sequence."
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            "A masked array would lose its mask. Use Ragged.from_mask(array.data, ~array.mask), "
            "or array.filled(value)."
        )
    strides_fit = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (strides_fit and array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
