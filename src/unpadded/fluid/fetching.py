"""Fetched values, as the arrays that programs expect."""

from __future__ import annotations

from typing import Any

import numpy as np

from unpadded.fluid.values import Value
from unpadded.ragged import Ragged


class OneNumber(np.ndarray[Any, np.dtype[Any]]):
    """An array such as a loss of shape `[1]`, which converts to a number as it did in NumPy 1."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return convertible(np.asarray(array)) if array.ndim else array[()]


def to_numpy(name: str, value: Value) -> Any:
    if isinstance(value, Ragged):
        raise RuntimeError(
            f"{name} has a LoD, which an array cannot hold. Pass return_numpy=False, and call "
            "np.array on the LoDTensor that comes back."
        )
    return convertible(value.numpy(force=True))


def convertible(array: Any) -> Any:
    return array.view(OneNumber) if array.size == 1 else array
