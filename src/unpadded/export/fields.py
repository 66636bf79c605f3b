"""Checks of the values in a stored program, none of which is trusted."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

T = TypeVar("T")

MAX_SIZE = 2**31
_NAMES = "float32 float64 bfloat16 bool uint8 int8 int16 int32 int64"
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split()}
_CARRIED = ("float16", "complex64", "complex128")


def require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def typed(value: Any, cls: type[T]) -> T:
    if type(value) is not cls:
        raise ValueError(f"it has a {type(value).__name__} in place of a {cls.__name__}")
    return value


def integer(value: Any, least: int = 0, most: int = MAX_SIZE) -> int:
    if not least <= typed(value, int) <= most:
        raise ValueError(f"it has {value} in place of a number from {least} to {most}")
    return int(value)


def items(value: Any, most: int) -> list[Any]:
    if len(typed(value, list)) > most:
        raise ValueError(f"it has a list of {len(value)}, where the limit is {most}")
    return list(value)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: Any) -> torch.dtype:
    require(typed(name, str) in _DTYPES, f"it names an unknown dtype, {name!r:.40}")
    return _DTYPES[name]


def leaf_dtype_named(name: Any) -> torch.dtype:
    """An argument or a result may also have a dtype that one of the others carries."""
    return trusted_dtype(name) if typed(name, str) in _CARRIED else dtype_named(name)


def trusted_dtype(name: str) -> torch.dtype:
    """An exported graph may hold any, and a step's file only those that native code has."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype
