"""Paddle's nine dtypes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch

DType: TypeAlias = str | type | np.dtype[Any] | torch.dtype

# With the numbers that Paddle's files give them.
CODES = {"bool": 0, "float16": 4, "float32": 5, "float64": 6}
CODES |= {"int8": 21, "int16": 1, "int32": 2, "int64": 3, "uint8": 20}
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in CODES}


def as_dtype(given: DType) -> torch.dtype:
    name = name_of(given) if isinstance(given, torch.dtype) else np.dtype(given).name
    if name not in _DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(_DTYPES)}, but is {given!r}.")
    return _DTYPES[name]


def name_of(dtype: torch.dtype) -> str:
    """The name that Paddle and NumPy share."""
    return str(dtype).removeprefix("torch.")
